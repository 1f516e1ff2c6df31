//! Getting a message's payload into the receive that it matched.
//!
//! A message that follows a CUDA stream is announced and matched at once, which keeps messages in order. Only its bytes
//! wait: for the sender's stream to fill its buffer, and for the receiver's to finish with the other.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Arrival, Payload, settle};
use crate::cx::Cx;
use crate::device::StreamEvent;
use crate::error::{Error, Result};
use crate::events::{Dependent, TransferOwner};
use crate::memory::Local;
use crate::path::Path;
use crate::peer_id::PeerId;
use crate::protocol::matching::Named;
use crate::requests::{Report, RequestKey};
use crate::transfers::Transfers;

/// A receive that the application has posted.
pub(super) struct Posted {
    pub(super) request: RequestKey,
    pub(super) local: Local,
    /// The number of its stream dependency, or 0 if it has none.
    pub(super) dependency: u64,
}

impl Posted {
    pub(super) fn name_of(request: RequestKey) -> (u64, u64) {
        (0, request as u64)
    }
}

impl Named for Posted {
    fn name(&self) -> Option<(u64, u64)> {
        Some(Self::name_of(self.request))
    }
}

/// A CUDA stream that has not finished its work.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stream {
    Ours { dependency: u64 },
    Theirs { from: PeerId, offer: u64 },
}

/// What waits for a stream.
enum Waiting {
    /// The stream's message or receive has not matched yet.
    Nothing,
    Delivery(Arrival, Posted),
    /// The stream has failed, and so will the delivery when it comes.
    Failure(Error),
}

#[derive(Default)]
pub(super) struct Deliveries {
    streams: FxHashMap<Stream, Waiting>,
    /// For each sender, the CUDA streams that concern it: its own, and those of ours for which one of its offers waits.
    by_sender: FxHashMap<PeerId, FxHashSet<Stream>>,
}

fn refuse(arrival: &Arrival, posted: &Posted, error: Error, cx: &mut Cx) {
    settle(arrival.peer, arrival.payload.offer(), Err(&error), cx);
    cx.requests.finish(posted.request, Err(error));
}

impl Deliveries {
    /// Makes a receive follow the application's CUDA stream, if there is one, and returns its `Posted::dependency`.
    #[inline(always)]
    pub(super) fn add_dependency(
        &mut self,
        request: RequestKey,
        after: Option<StreamEvent>,
        cx: &mut Cx,
    ) -> u64 {
        let Some(event) = after else { return 0 };
        self.follow_stream(request, event, cx)
    }

    fn follow_stream(&mut self, request: RequestKey, event: StreamEvent, cx: &mut Cx) -> u64 {
        let dependency = cx.fresh_id();
        self.streams.insert(Stream::Ours { dependency }, Waiting::Nothing);
        cx.dependencies.add(event, Dependent::Receive { request, dependency });
        dependency
    }

    /// The offer must not be fetched before its sender says that it is ready.
    pub(super) fn expect_ready(&mut self, from: PeerId, offer: u64) {
        self.streams.entry(Stream::Theirs { from, offer }).or_insert(Waiting::Nothing);
        self.by_sender.entry(from).or_default().insert(Stream::Theirs { from, offer });
    }

    /// The offer will never be fetched, and its sender may never say that it is ready.
    pub(super) fn forget_offer(&mut self, from: PeerId, offer: u64) {
        let stream = Stream::Theirs { from, offer };
        // A delivery can be waiting only if the peer has used the number twice. Its receive must still finish.
        if !matches!(self.streams.get(&stream), Some(Waiting::Delivery(..))) {
            self.remove(stream);
        }
    }

    fn remove(&mut self, stream: Stream) -> Option<Waiting> {
        let waiting = self.streams.remove(&stream)?;
        let sender = match (stream, &waiting) {
            (Stream::Theirs { from, .. }, _) => Some(from),
            (_, Waiting::Delivery(arrival, _)) => Some(arrival.peer),
            _ => None,
        };
        if let Some(streams) = sender.and_then(|sender| self.by_sender.get_mut(&sender)) {
            streams.remove(&stream);
        }
        Some(waiting)
    }

    pub(super) fn deliver(
        &mut self,
        arrival: Arrival,
        posted: Posted,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let length = arrival.payload.length();
        cx.requests.assign(posted.request, arrival.peer);
        if length > posted.local.length {
            if let Some(offer) = arrival.payload.offer() {
                self.forget_offer(arrival.peer, offer);
            }
            // Only the receive fails. The send succeeds, as an inline one would have.
            settle(arrival.peer, arrival.payload.offer(), Ok(None), cx);
            return cx
                .requests
                .finish(posted.request, Err(Error::truncation(arrival.tag, length, posted.local.length)));
        }
        let Some((arrival, Posted { request, local, .. })) = self.pass_or_hold(arrival, posted, cx) else {
            return;
        };
        let report = Report::received(length, Path::Inline, arrival.peer, arrival.tag);
        match arrival.payload {
            Payload::Offered { offer, memory } => match cx.links.live(arrival.peer) {
                Ok(peer) => {
                    cx.requests.start_clock(request, "receive", length);
                    let owner = TransferOwner::Receive { request, report, offer: Some(offer) };
                    transfers.fetch(peer, owner, (offer, memory), local, cx);
                }
                Err(error) => cx.requests.finish(request, Err(error)),
            },
            Payload::Inline(bytes, path) if let Some(gpu) = local.gpu().filter(|_| length > 0) => {
                let owner =
                    TransferOwner::Receive { request, report: Report { path, ..report }, offer: None };
                // SAFETY: the pending receive holds at least that much.
                unsafe { transfers.upload(owner, bytes, (gpu, local.address), cx) };
            }
            Payload::Inline(bytes, path) => {
                // SAFETY: the pending receive holds at least that much, in host memory unless it is nothing.
                unsafe { bytes.as_ptr().copy_to_nonoverlapping(local.address as *mut u8, bytes.len()) };
                cx.requests.finish(request, Ok(Report { path, ..report }));
            }
            Payload::Lost { error, .. } => cx.requests.finish(request, Err(error)),
        }
    }

    /// Returns the message and its receive if no CUDA stream is in their way. Otherwise it keeps them until that stream
    /// has finished, or fails them if it has failed.
    fn pass_or_hold(&mut self, arrival: Arrival, posted: Posted, cx: &mut Cx) -> Option<(Arrival, Posted)> {
        if self.streams.is_empty() {
            return Some((arrival, posted));
        }
        let theirs = arrival.payload.offer().map(|offer| Stream::Theirs { from: arrival.peer, offer });
        for stream in theirs.into_iter().chain([Stream::Ours { dependency: posted.dependency }]) {
            let Entry::Occupied(mut waiting) = self.streams.entry(stream) else { continue };
            match waiting.get() {
                Waiting::Nothing => {
                    if theirs.is_some() && cx.links.live(arrival.peer).is_ok() {
                        self.by_sender.entry(arrival.peer).or_default().insert(stream);
                    }
                    waiting.insert(Waiting::Delivery(arrival, posted));
                }
                Waiting::Delivery(..) => {
                    refuse(&arrival, &posted, Error::protocol("it offers two messages under one number"), cx)
                }
                Waiting::Failure(error) => {
                    refuse(&arrival, &posted, error.clone(), cx);
                    self.remove(stream);
                }
            }
            return None;
        }
        Some((arrival, posted))
    }

    /// The sender's stream has filled an offer, or failed. Returns whether that is the offer of a message.
    pub(super) fn handle_ready(
        &mut self,
        from: PeerId,
        offer: u64,
        outcome: &Result<()>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> bool {
        self.handle_stream(Stream::Theirs { from, offer }, outcome.clone(), transfers, cx)
    }

    /// Our stream has finished with a receive's buffer, or failed.
    pub(super) fn handle_our_stream(
        &mut self,
        dependency: u64,
        outcome: Result<()>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        self.handle_stream(Stream::Ours { dependency }, outcome, transfers, cx);
    }

    /// Returns whether the stream was known.
    fn handle_stream(
        &mut self,
        stream: Stream,
        outcome: Result<()>,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) -> bool {
        if let (Some(waiting @ (Waiting::Nothing | Waiting::Failure(_))), Err(error)) =
            (self.streams.get_mut(&stream), &outcome)
        {
            *waiting = Waiting::Failure(error.clone());
            return true;
        }
        let Some(waiting) = self.remove(stream) else { return false };
        match (waiting, outcome) {
            (Waiting::Delivery(arrival, posted), Ok(())) => self.deliver(arrival, posted, transfers, cx),
            (Waiting::Delivery(arrival, posted), Err(error)) => refuse(&arrival, &posted, error, cx),
            _ => {}
        }
        true
    }

    /// Fails the deliveries whose bytes are with a peer that is leaving.
    pub(super) fn fail_offers_of(&mut self, sender: PeerId, error: &Error, cx: &mut Cx) {
        for stream in self.by_sender.remove(&sender).unwrap_or_default() {
            if let Some(Waiting::Delivery(_, posted)) = self.streams.remove(&stream) {
                cx.requests.finish(posted.request, Err(error.clone()));
            }
        }
    }
}
