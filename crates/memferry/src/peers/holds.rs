//! Closing a connection once neither side's application needs it.
//!
//! Two workers share the one connection that their addresses lead to, so neither may close it just because it is done.
//! Connecting takes a *hold* on it. A side that lets go sends `Unneeded`, and the other closes unless it has a hold too.

use rustc_hash::{FxHashMap, FxHashSet};

use super::Peers;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::Frame;
use crate::requests::{Kind, Report, RequestKey};

#[derive(Default)]
pub(super) struct Holds {
    held: FxHashSet<PeerIndex>,
    /// The requests of `release_hold` whose answer has not come.
    unanswered: FxHashMap<PeerIndex, Vec<RequestKey>>,
}

impl Holds {
    pub(super) fn hold(&mut self, peer: PeerIndex) {
        self.held.insert(peer);
    }

    pub(super) fn is_held(&self, peer: PeerIndex) -> bool {
        self.held.contains(&peer)
    }

    /// The connection has begun to close, which answers a `release_hold` as well.
    pub(super) fn close_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.held.remove(&peer);
        self.answer(peer, cx);
    }

    fn answer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        for request in self.unanswered.remove(&peer).unwrap_or_default() {
            cx.requests.finish(request, Ok(Report::EMPTY));
        }
    }
}

impl Peers {
    /// Gives up our hold. The request finishes once it is known whether the connection stays.
    pub(crate) fn release_hold(&mut self, peer: PeerIndex, cx: &mut Cx) -> RequestKey {
        let request = cx.requests.insert(Kind::Other);
        self.holds.held.remove(&peer);
        self.holds.unanswered.entry(peer).or_default().push(request);
        cx.post(peer, &Frame::Unneeded);
        request
    }

    /// Takes a `Frame::Unneeded`. Unread bytes keep the connection, because a later one would not lead to them.
    pub(crate) fn handle_unneeded(&mut self, peer: PeerIndex, has_unread_bytes: bool, cx: &mut Cx) {
        if has_unread_bytes || self.holds.is_held(peer) {
            cx.post(peer, &Frame::Kept);
        } else {
            self.begin_close(peer, Error::new(ErrorKind::Closed, "neither side needed the connection"), cx);
        }
    }

    /// Takes a `Frame::Kept`.
    pub(crate) fn handle_kept(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.holds.answer(peer, cx);
    }
}
