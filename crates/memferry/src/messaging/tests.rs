mod receiving;
mod sending;

use memferry_testkit::wait_for;

use super::{MessageKind, Messaging, NewMessage};
use crate::cx::Cx;
use crate::cx::fixture::{connect, new_cx};
use crate::device::StreamEvent;
use crate::error::{Error, ErrorKind};
use crate::events::Event;
use crate::link::fixture::FakePeer;
use crate::memory::fixture::TestBuffer;
use crate::protocol::frame::Frame;
use crate::protocol::matching::Pattern;
use crate::protocol::placement::Distance;
use crate::requests::RequestKey;
use crate::transfers::Transfers;

/// `Messaging`, with the parts below it.
struct Owner {
    messaging: Messaging,
    transfers: Transfers,
    cx: Cx,
}

impl Owner {
    fn new(receive_budget: &str) -> Self {
        let cx = new_cx(&[("receive_budget", receive_budget), ("rendezvous_threshold", "2K")]);
        Self { messaging: Messaging::new(), transfers: Transfers::new(), cx }
    }

    /// The peer counts as a worker of this process, so its offers are fetched without its help.
    fn connect(&mut self) -> FakePeer {
        let peer = connect(&mut self.cx);
        self.cx.links[peer.index].placement.distance = Distance::Process;
        self.messaging.add_peer(peer.index, &mut self.cx);
        peer
    }

    /// Makes a call, and then hands out the events as the engine would.
    fn call<T>(&mut self, call: impl FnOnce(&mut Messaging, &mut Transfers, &mut Cx) -> T) -> T {
        let Self { messaging, transfers, cx } = self;
        let result = call(messaging, transfers, cx);
        while let Some(event) = cx.events.pop() {
            match event {
                Event::Sent(request, result) => cx.requests.finish(request, result),
                Event::JobDone(job, outcome) => transfers.handle_job_done(job, outcome, cx),
                Event::TransferDone(owner, outcome) => {
                    messaging.handle_transfer_done(owner, outcome.result, transfers, cx)
                }
                Event::StreamPassed(dependent, result) => {
                    messaging.handle_stream_passed(dependent, result, transfers, cx)
                }
                _ => panic!("an event that these tests do not cause"),
            }
        }
        result
    }

    fn try_feed(&mut self, peer: &FakePeer, frame: Frame) -> Result<(), ErrorKind> {
        self.call(|messaging, transfers, cx| messaging.handle_frame(peer.index, frame, transfers, cx))
            .map_err(|violation| violation.kind())
    }

    #[track_caller]
    fn feed(&mut self, peer: &FakePeer, frame: Frame) {
        self.try_feed(peer, frame).unwrap();
    }

    fn send(&mut self, peer: &FakePeer, buffer: &TestBuffer, kind: MessageKind) -> RequestKey {
        self.send_after(peer, buffer, kind, None)
    }

    fn send_after(
        &mut self,
        peer: &FakePeer,
        buffer: &TestBuffer,
        kind: MessageKind,
        after: Option<StreamEvent>,
    ) -> RequestKey {
        let message = NewMessage { local: buffer.for_request(), tag: 1, kind, after, priority: 0 };
        self.call(|messaging, _, cx| messaging.send(peer.index, message, cx))
    }

    /// Receives a message with this tag from any peer.
    fn receive(&mut self, buffer: &TestBuffer, tag: u64) -> RequestKey {
        let (local, pattern) = (buffer.for_request(), Pattern { tag, mask: u64::MAX, sender: 0 });
        self.call(|messaging, transfers, cx| match messaging.claim(pattern, cx) {
            Some(arrival) => messaging.receive(arrival, local, None, transfers, cx),
            None => messaging.post_receive(|| local, pattern, None, cx).unwrap(),
        })
    }

    fn is_pending(&self, request: RequestKey) -> bool {
        !self.cx.requests.is_finished(request)
    }

    fn wait_for_stream(&mut self) {
        wait_for(|| self.call(|_, _, cx| cx.dependencies.poll(&mut cx.events)).then_some(()));
    }

    fn fail_stream(&mut self) {
        let error = Error::new(ErrorKind::Cuda, "a kernel faulted");
        self.call(|_, _, cx| cx.dependencies.fail_all(&error, &mut cx.events));
    }

    fn begin_close(&mut self, peer: &FakePeer) {
        let reason = Error::new(ErrorKind::Closed, "the test closed the connection");
        self.call(|messaging, transfers, cx| {
            cx.links.begin_closing(peer.index, reason.clone(), &mut cx.events);
            messaging.close_peer(peer.index, &reason, transfers, cx);
        });
    }

    /// Takes a connection through its whole close.
    fn remove(&mut self, peer: &FakePeer) {
        self.begin_close(peer);
        self.call(|messaging, transfers, cx| {
            cx.links.end_input(peer.index);
            messaging.end_input(peer.index, transfers, cx);
            messaging.remove_peer(peer.index, transfers, cx);
            cx.links.remove(peer.index, &mut cx.events);
        });
    }
}
