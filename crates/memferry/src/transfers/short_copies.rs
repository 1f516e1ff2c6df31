//! Copies by our GPU that need no transfer and no job, because they have one step and cannot be cancelled.
//!
//! A transfer and its job cost several times what a short copy does once that shares a launch.

use slab::Slab;

use crate::cx::Cx;
use crate::device::{CopyList, Gpu, Span};
use crate::error::Result;
use crate::events::{Event, Launcher, TransferOutcome, TransferOwner};
use crate::memory::imports::{Import, Wanted};
use crate::memory::{Local, Remote};
use crate::path::Path;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::fair_queue::Flow;
use crate::protocol::select::PathKind;

/// A message that the GPU is copying from the sender's memory.
struct Fetch {
    peer: PeerIndex,
    owner: TransferOwner,
    length: u64,
    import: Import,
}

#[derive(Default)]
pub(super) struct ShortCopies {
    fetches: Slab<Fetch>,
    /// How many of those are from each peer.
    fetch_counts: PeerTable<u32>,
    /// The inline payloads that are on their way to a GPU.
    uploads: Slab<(TransferOwner, Vec<u8>)>,
}

fn report(owner: TransferOwner, result: Result<Option<PathKind>>, cx: &mut Cx) {
    cx.events.push(Event::TransferDone(owner, TransferOutcome::of(result)));
}

impl ShortCopies {
    /// Starts to fetch a message by CUDA IPC. Returns false if the message is long, or needs more than a launch, such
    /// as a new mapping.
    pub(super) fn try_fetch(
        &mut self,
        peer: PeerIndex,
        owner: TransferOwner,
        local: &Local,
        remote: &Remote,
        cx: &mut Cx,
    ) -> bool {
        let (link, length) = (&mut cx.links[peer], remote.length);
        let span = Span { source: 0, destination: local.address, length };
        let exported = remote.exported().filter(|exported| exported.extents.len() == 1 && span.is_short());
        let Some((exported, gpu)) = exported.zip(local.gpu()) else { return false };
        let import = Wanted { exporter: link.incarnation(), exported, index: 0, gpu }.find();
        let Some(import) = import.filter(Import::may_stay_open) else { return false };
        if let Some(access) = link.access() {
            access.begin();
            if !access.may_access() {
                access.end();
                return false;
            }
        }
        let span = Span { source: import.translate(remote.address), ..span };
        self.fetch_counts[peer] += 1;
        let launcher = Launcher::ShortFetch(self.fetches.insert(Fetch { peer, owner, length, import }));
        // SAFETY: the receive holds our buffer and the fetch the mapping, and the connection's close waits for it.
        unsafe { cx.copy_queues.launch_with_others(gpu, span, launcher) };
        true
    }

    pub(super) fn finish_fetch(&mut self, key: usize, result: Result<()>, cx: &mut Cx) {
        let Fetch { peer, owner, length, import } = self.fetches.remove(key);
        drop(import);
        self.fetch_counts[peer] -= 1;
        let link = &mut cx.links[peer];
        if let Some(access) = link.access() {
            access.end();
        }
        let result = match link.closing() {
            Some(error) => {
                cx.events.push(Event::CloseMayAdvance(peer));
                Err(error.clone())
            }
            None => result.inspect(|()| link.counted.own.count(Path::CudaIpc, false, length)),
        };
        report(owner, result.map(|()| Some(PathKind::CudaIpc)), cx);
    }

    pub(super) fn has_fetches(&self, peer: PeerIndex) -> bool {
        self.fetch_counts[peer] > 0
    }

    /// # Safety
    ///
    /// The destination must have room for the payload, and be held until `Event::TransferDone`.
    pub(super) unsafe fn upload(
        &mut self,
        owner: TransferOwner,
        payload: Vec<u8>,
        (gpu, to): (Gpu, u64),
        cx: &mut Cx,
    ) {
        let mut list = CopyList::default();
        list.push_span(payload.as_ptr() as u64, to, payload.len() as u64);
        // The sender may have left, so all uploads share one turn.
        let flow = Flow { peer: PeerIndex::MAX, priority: 0, bytes: payload.len() as u64 };
        let launcher = Launcher::Upload(self.uploads.insert((owner, payload)));
        // SAFETY: the payload is kept until the launch is over, and the caller vouches for the destination.
        unsafe { cx.copy_queues.launch(gpu, list, flow, launcher, &mut cx.events) };
    }

    pub(super) fn finish_upload(&mut self, key: usize, result: Result<()>, cx: &mut Cx) {
        let (owner, _payload) = self.uploads.remove(key);
        report(owner, result.map(|()| None), cx);
    }
}
