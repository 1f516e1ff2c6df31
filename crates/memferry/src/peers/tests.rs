use std::time::Duration;

use memferry_testkit::wait_for;
use rustix::net::Shutdown;

use super::handshake::Sockets;
use super::{CloseStage, Peers};
use crate::cx::Cx;
use crate::cx::fixture::{new_cx, success};
use crate::device::fixture::on_simulated_gpu;
use crate::error::{Error, ErrorKind};
use crate::events::{Event, SWEEP_INTERVAL, Wakeup};
use crate::link::fixture::{FakePeer, shm_links, worker_info};
use crate::memory::fixture::TestBuffer;
use crate::protocol::frame::Frame;
use crate::protocol::handshake::{Features, WorkerInfo};

const TIMEOUT: Duration = Duration::from_secs(2);
const SWEEPS_PER_TIMEOUT: u128 = TIMEOUT.as_millis() / SWEEP_INTERVAL.as_millis();

struct Owner {
    peers: Peers,
    cx: Cx,
}

impl Owner {
    fn new(settings: &[(&str, &str)]) -> Self {
        let cx = new_cx(&[&[("transports", "shm,cuda_ipc")], settings].concat());
        Self { peers: Peers::new(Vec::new(), &cx).unwrap(), cx }
    }

    fn on_tcp() -> Self {
        let cx = new_cx(&[("transports", "tcp"), ("net_devices", "lo")]);
        Self { peers: Peers::new(crate::topology::interfaces(), &cx).unwrap(), cx }
    }

    fn connect(&mut self, info: WorkerInfo) -> FakePeer {
        let Self { peers, cx } = self;
        let ([local, remote], index) = (shm_links(), peers.add(Some(info.location.worker), cx));
        peers.attach(index, Sockets::Shm(local), info, cx).unwrap();
        assert!(matches!(self.events()[..], [Event::Connected(_)]));
        FakePeer::around(remote, self.cx.links[index].id)
    }

    fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.cx.events.pop()).collect()
    }

    fn sweep(&mut self, times: u128) {
        (0..times).for_each(|_| _ = self.peers.sweep(&mut self.cx));
    }

    fn reason(&self, peer: &FakePeer) -> Option<ErrorKind> {
        self.cx.links[peer.index].closing().map(Error::kind)
    }

    fn hear_goodbye(&mut self, peer: &mut FakePeer) {
        peer.link().link().unwrap().say_goodbye();
        self.peers.handle_wakeup(peer.index, &mut self.cx);
    }

    /// The peer's socket ends without a goodbye, as it does when its process dies.
    fn hear_hang_up(&mut self, peer: &mut FakePeer) {
        peer.link().shm().unwrap().socket.stop_sending();
        self.peers.handle_wakeup(peer.index, &mut self.cx);
    }

    /// Goes on with the handshakes, and returns whether they are over.
    fn shake_hands(&mut self) -> bool {
        self.peers.retry(&mut self.cx);
        let others = self.finish_blocking_calls();
        others.into_iter().for_each(|event| self.cx.events.push(event));
        self.peers.connectors.is_empty()
    }

    /// Waits for the blocking threads and handles their events, as the engine would. It returns the other events.
    fn finish_blocking_calls(&mut self) -> Vec<Event> {
        let (Self { peers, cx }, mut others) = (self, Vec::new());
        wait_for(|| {
            cx.events.collect_blocking_calls();
            while let Some(event) = cx.events.pop() {
                match event {
                    Event::LinkMemoryCreated => peers.handle_link_memory_created(cx),
                    Event::LinkPrepared(id) => peers.handle_link_prepared(id, cx),
                    Event::LinkFreed(id) => peers.handle_link_freed(id, cx),
                    other => others.push(other),
                }
            }
            (!cx.events.has_blocking_calls()).then_some(())
        });
        others
    }
}

fn has_heard_goodbye(peer: &mut FakePeer) -> bool {
    let link = peer.link().shm().unwrap();
    link.read_signals(|_, _| ());
    link.heard_goodbye()
}

#[test]
fn a_close_is_over_only_when_both_sides_have_said_goodbye() {
    for peer_is_first in [false, true] {
        let mut owner = Owner::new(&[]);
        let mut peer = owner.connect(worker_info());
        let close = owner.peers.close(peer.id, &mut owner.cx);
        assert!(matches!(owner.events()[..], [Event::Closing(_), Event::CloseMayAdvance(_)]));
        owner.peers.enter_close_stage(peer.index, CloseStage::Unmapping, &mut owner.cx);
        assert!(!has_heard_goodbye(&mut peer), "a goodbye promises that nothing is mapped");

        for is_peers_turn in [peer_is_first, !peer_is_first] {
            assert!(!owner.peers.is_close_over(peer.index, &mut owner.cx));
            match is_peers_turn {
                true => owner.hear_goodbye(&mut peer),
                false => owner.peers.enter_close_stage(peer.index, CloseStage::SaidGoodbye, &mut owner.cx),
            }
        }
        assert!(has_heard_goodbye(&mut peer) && owner.peers.is_close_over(peer.index, &mut owner.cx));
        assert!(!owner.cx.requests.is_finished(close), "the other modules have yet to finish");
        owner.peers.remove(peer.index, &mut owner.cx);
        assert!(!owner.cx.requests.is_finished(close), "the link has yet to be unmapped");
        owner.finish_blocking_calls();
        success(&mut owner.cx, close);
    }
}

#[test]
fn a_departure_is_reported_at_once_but_a_close_waits_until_the_link_is_freed() {
    let mut owner = Owner::new(&[]);
    let mut peer = owner.connect(worker_info());
    owner.hear_hang_up(&mut peer);
    owner.peers.remove(peer.index, &mut owner.cx);
    assert!(owner.peers.take_changes().iter().any(|(id, reason)| *id == peer.id && reason.is_some()));

    let close = owner.peers.close(peer.id, &mut owner.cx);
    assert!(!owner.cx.requests.is_finished(close), "the link has yet to be unmapped");
    owner.finish_blocking_calls();
    success(&mut owner.cx, close);
}

#[test]
fn no_time_proves_that_a_closing_peer_has_detached() {
    let mut owner = Owner::new(&[("answer_timeout", "2s")]);
    let peer = owner.connect(worker_info());
    owner.peers.close(peer.id, &mut owner.cx);
    owner.peers.enter_close_stage(peer.index, CloseStage::SaidGoodbye, &mut owner.cx);
    owner.cx.advance_clock(Duration::from_secs(3600));
    owner.sweep(2 * SWEEPS_PER_TIMEOUT);
    owner.peers.retry(&mut owner.cx);
    assert!(!owner.peers.is_close_over(peer.index, &mut owner.cx));
}

#[test]
fn a_connection_begins_to_close_once_and_keeps_its_first_reason() {
    let mut owner = Owner::new(&[]);
    let mut peer = owner.connect(worker_info());
    owner.hear_hang_up(&mut peer);
    let closes = [(); 2].map(|()| owner.peers.close(peer.id, &mut owner.cx));
    assert_eq!(owner.events().iter().filter(|event| matches!(event, Event::Closing(_))).count(), 1);

    owner.peers.remove(peer.index, &mut owner.cx);
    owner.finish_blocking_calls();
    let late = owner.peers.close(peer.id, &mut owner.cx);
    closes.into_iter().chain([late]).for_each(|close| _ = success(&mut owner.cx, close));
    let changes = owner.peers.take_changes().into_iter().map(|(id, left)| (id, left.map(|why| why.kind())));
    assert_eq!(changes.collect::<Vec<_>>(), [(peer.id, None), (peer.id, Some(ErrorKind::PeerLost))]);
}

#[test]
fn a_goodbye_is_a_close_and_a_bare_hang_up_is_a_death() {
    let mut owner = Owner::new(&[]);
    let [mut polite, mut dead] = [(); 2].map(|()| owner.connect(worker_info()));
    owner.hear_goodbye(&mut polite);
    assert_eq!((owner.reason(&polite), owner.reason(&dead)), (Some(ErrorKind::Closed), None));
    owner.hear_hang_up(&mut dead);
    assert_eq!(owner.reason(&dead), Some(ErrorKind::PeerLost));
    assert!(owner.peers.is_peer_detached(polite.index) && owner.peers.is_peer_detached(dead.index));
}

#[test]
fn a_dying_peer_that_has_our_gpu_memory_is_given_time_for_its_kernels_to_stop() {
    on_simulated_gpu(|gpu| {
        let (mut owner, buffer) = (Owner::new(&[]), TestBuffer::on_gpu(gpu, &[0; 8]));
        let mut peer = owner.connect(worker_info());
        owner.cx.describe(peer.index, &buffer.local);
        owner.hear_hang_up(&mut peer);
        assert!(!owner.peers.is_peer_detached(peer.index) && owner.cx.events.is_requested(Wakeup::Retry));
        owner.cx.advance_clock(Duration::from_secs(3));
        owner.peers.retry(&mut owner.cx);
        assert!(owner.peers.is_peer_detached(peer.index));
    });
}

#[test]
fn a_close_keeps_the_peer_from_beginning_another_access() {
    let mut owner = Owner::new(&[]);
    let mut peer = owner.connect(worker_info());
    owner.peers.close(peer.id, &mut owner.cx);
    assert_eq!(owner.peers.closes_awaiting_idle_peers(), [peer.index]);
    let access = peer.link().access().unwrap();
    access.begin();
    assert!(!access.may_access());
}

#[test]
fn a_close_that_only_waits_is_not_due() {
    let mut owner = Owner::new(&[]);
    let [open, closing] = [(); 2].map(|()| owner.connect(worker_info()));
    owner.peers.close(closing.id, &mut owner.cx);
    owner.peers.mark_close_due(open.index);
    owner.peers.mark_close_due(closing.index);
    assert_eq!(owner.peers.take_due_closes(), [closing.index]);
    owner.sweep(1);
    assert!(!owner.peers.has_due_closes());
}

#[test]
fn a_peer_that_broke_the_protocol_is_not_read_but_may_still_touch_our_memory() {
    let mut owner = Owner::new(&[]);
    let peer = owner.connect(worker_info());
    owner.peers.abort(peer.index, Error::protocol("on purpose"), &mut owner.cx);
    assert!(matches!(owner.events().last(), Some(Event::InputEnded(_))));
    assert!(!owner.cx.links[peer.index].is_read() && !owner.peers.is_peer_detached(peer.index));
}

#[test]
fn only_a_peer_with_an_answer_timeout_gets_heartbeats() {
    let mut owner = Owner::new(&[]);
    let mut patient = owner.connect(worker_info());
    assert!(!owner.peers.sweep(&mut owner.cx), "an idle worker must come to rest");
    let mut anxious =
        owner.connect(WorkerInfo { answer_timeout: Some(TIMEOUT.as_millis() as u32), ..worker_info() });
    owner.sweep(SWEEPS_PER_TIMEOUT);
    let frames = anxious.frames();
    assert!(frames.len() == 5 && frames.iter().all(|frame| matches!(frame, Frame::Heartbeat)));
    assert!(patient.frames().is_empty());
    assert_eq!(owner.reason(&anxious), None, "its timeout is not ours");
}

#[test]
fn a_peer_is_lost_after_a_whole_answer_timeout_of_silence() {
    let mut owner = Owner::new(&[("answer_timeout", "2s")]);
    let peer = owner.connect(worker_info());
    for _ in 0..3 {
        owner.cx.links[peer.index].was_heard = true;
        owner.sweep(SWEEPS_PER_TIMEOUT);
    }
    assert_eq!(owner.reason(&peer), None);
    owner.sweep(1);
    assert_eq!(owner.reason(&peer), Some(ErrorKind::PeerLost));
    assert!(!owner.peers.is_peer_detached(peer.index), "it may only be stopped");
}

#[test]
fn a_worker_that_was_itself_stopped_does_not_blame_its_peers() {
    let mut owner = Owner::new(&[("answer_timeout", "2s")]);
    let peer = owner.connect(worker_info());
    owner.cx.advance_clock(100 * TIMEOUT);
    owner.sweep(1);
    assert_eq!(owner.reason(&peer), None);
}

#[test]
fn a_call_that_nobody_answers_fails_at_the_connect_timeout() {
    let (mut caller, silent) = (Owner::new(&[("connect_timeout", "1000s")]), Owner::new(&[]));
    let id = caller.peers.connect(silent.peers.address(), &mut caller.cx).unwrap();
    caller.cx.advance_clock(Duration::from_secs(900));
    caller.sweep(1);
    assert!(caller.cx.links.live(id).is_ok());
    caller.cx.advance_clock(Duration::from_secs(101));
    caller.sweep(1);
    assert_eq!(caller.cx.links.live(id).unwrap_err().kind(), ErrorKind::Unreachable);
    assert!(caller.peers.is_peer_detached(id.index()), "it never had anything of ours");
}

#[test]
fn two_workers_that_call_each_other_get_one_connection_until_it_closes() {
    let [mut first, mut second] = [(); 2].map(|()| Owner::new(&[]));
    let id = first.peers.connect(second.peers.address(), &mut first.cx).unwrap();
    second.peers.connect(first.peers.address(), &mut second.cx).unwrap();
    wait_for(|| (first.shake_hands() & second.shake_hands()).then_some(()));
    for owner in [&mut first, &mut second] {
        assert!(matches!(owner.events()[..], [Event::Connected(_)]) && owner.cx.links.len() == 1);
    }
    assert_eq!(first.peers.connect(second.peers.address(), &mut first.cx).unwrap(), id);
    first.peers.close(id, &mut first.cx);
    assert_ne!(first.peers.connect(second.peers.address(), &mut first.cx).unwrap(), id);
}

#[test]
fn a_caller_that_vanishes_after_its_welcome_is_unreachable_if_we_wanted_it_and_never_said_goodbye() {
    for (is_wanted, expected) in [(true, ErrorKind::Unreachable), (false, ErrorKind::Closed)] {
        let [mut caller, mut other] = [(); 2].map(|()| Owner::on_tcp());
        caller.peers.connect(other.peers.address(), &mut caller.cx).unwrap();
        wait_for(|| {
            caller.shake_hands();
            other.shake_hands();
            (other.cx.links.len() == 1).then_some(())
        });
        if is_wanted {
            other.peers.connect(caller.peers.address(), &mut other.cx).unwrap();
        }
        // The caller has not read its welcome. Its socket ends without a goodbye, as when its process dies.
        rustix::net::shutdown(&other.cx.links[0].tcp().unwrap().channel.socket, Shutdown::Read).unwrap();
        assert!(other.cx.links[0].link().unwrap().peek().unwrap().is_none());
        assert!(other.peers.check_tcp_hang_up(0, &mut other.cx));

        assert_eq!(other.cx.links[0].closing().map(Error::kind), Some(expected));
        assert!(!other.cx.links[0].heard_goodbye(), "a goodbye would let a pending flush succeed");
        assert!(other.peers.is_peer_detached(0));
    }
}

/// A caller and the other side of a TCP link, after the caller has asked for three lanes and had its answers.
fn after_calling_for_lanes(others_features: Features) -> [Owner; 2] {
    let [mut caller, mut other] = [(); 2].map(|()| Owner::on_tcp());
    other.peers.identity.info.features = others_features;
    let peer = caller.peers.connect(other.peers.address(), &mut caller.cx).unwrap().index();
    wait_for(|| (other.shake_hands() & caller.shake_hands()).then_some(()));

    caller.peers.open_lanes(peer, 3, &mut caller.cx);
    wait_for(|| (other.shake_hands() & !caller.peers.sweep(&mut caller.cx)).then_some(()));
    [caller, other]
}

fn lanes_of(owner: &mut Owner) -> Vec<u32> {
    owner.cx.links[0].tcp().unwrap().new_lanes.iter().map(|lane| lane.number).collect()
}

#[test]
fn lanes_are_added_only_for_a_peer_that_has_the_feature_whatever_others_it_has() {
    for (features, lanes) in [(Features(u64::MAX), 3), (Features(!Features::EXTRA_LANES.0), 1)] {
        let [mut caller, _other] = after_calling_for_lanes(features);
        assert_eq!(lanes_of(&mut caller).len(), lanes);
    }
}

#[test]
fn an_accepted_lane_is_used_only_once_its_caller_confirms_it_and_dropped_if_that_hangs_up() {
    let [mut caller, mut other] = after_calling_for_lanes(Features(u64::MAX));
    assert_eq!(lanes_of(&mut other), [0]);
    other.peers.handle_lane_opened(0, 2, &mut other.cx);
    assert_eq!(lanes_of(&mut other), [0, 2]);

    caller.cx.links[0].tcp().unwrap().new_lanes.retain(|lane| lane.number != 1);
    wait_for(|| (!other.peers.sweep(&mut other.cx)).then_some(()));
    assert_eq!(other.cx.links[0].tcp().unwrap().lane_count.get(), 2);
}
