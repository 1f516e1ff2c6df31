//! The byte streams from every peer. They outlast their connections, until they have been read.

use rustc_hash::FxHashMap;

use super::byte_stream::ByteStream;
use crate::error::{Error, Result};
use crate::peer_id::{ByteStreamId, PeerId};

/// The most streams on which one peer may have unread bytes.
const MAX_STREAMS: usize = 1 << 16;

#[derive(Default)]
struct FromPeer {
    streams: FxHashMap<u32, ByteStream>,
    /// The sum of [`ByteStream::held`] over the streams.
    held: u64,
}

#[derive(Default)]
pub(super) struct ByteStreams(FxHashMap<PeerId, FromPeer>);

impl ByteStreams {
    pub(super) fn get(&self, id: ByteStreamId) -> Option<&ByteStream> {
        self.0.get(&id.sender)?.streams.get(&id.number)
    }

    pub(super) fn senders(&self) -> Vec<PeerId> {
        self.0.keys().copied().collect()
    }

    /// The streams from a peer that are in use. Number 0 always counts as such.
    pub(super) fn of(&self, sender: PeerId) -> Vec<ByteStreamId> {
        let others = self.0.get(&sender).into_iter().flat_map(|peer| peer.streams.keys().copied());
        let numbers = [0].into_iter().chain(others.filter(|&number| number != 0));
        numbers.map(|number| ByteStreamId { sender, number }).collect()
    }

    pub(super) fn with_offers(&self) -> Vec<ByteStreamId> {
        let streams = self.0.values().flat_map(|peer| peer.streams.values());
        streams.filter(|stream| stream.has_unfetched_offers()).map(|stream| stream.id).collect()
    }

    /// Fails if a write to this stream would give its peer too many.
    pub(super) fn admit(&self, id: ByteStreamId) -> Result<()> {
        match self.0.get(&id.sender) {
            Some(FromPeer { streams, .. })
                if streams.len() >= MAX_STREAMS && !streams.contains_key(&id.number) =>
            {
                Err(Error::protocol("it writes to too many byte streams"))
            }
            _ => Ok(()),
        }
    }

    /// Changes a stream, which is added if it is new.
    pub(super) fn change<T>(&mut self, id: ByteStreamId, change: impl FnOnce(&mut ByteStream) -> T) -> T {
        let FromPeer { streams, held } = self.0.entry(id.sender).or_default();
        let stream = streams.entry(id.number).or_insert_with(|| ByteStream::new(id));
        stream.held_elsewhere = *held - stream.held();
        let result = change(stream);
        *held = stream.held_elsewhere + stream.held();
        result
    }

    /// Forgets a stream that has no bytes and no reads. While its sender is connected, a stream stays if it is that
    /// sender's only one, or if it was cut and so must go on failing.
    pub(super) fn prune(&mut self, id: ByteStreamId, has_sender_left: impl FnOnce() -> bool) {
        let Some(FromPeer { streams, .. }) = self.0.get_mut(&id.sender) else { return };
        let Some(stream) = streams.get(&id.number).filter(|stream| stream.is_drained()) else { return };
        if (streams.len() > 1 && !stream.is_cut()) || has_sender_left() {
            streams.remove(&id.number);
        }
        if streams.is_empty() {
            self.0.remove(&id.sender);
        }
    }
}
