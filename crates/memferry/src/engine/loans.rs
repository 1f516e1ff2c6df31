//! Describing our buffers to a peer and reading its descriptions, which for a shared buffer means lending
//! its descriptor once, and mapping it until it is recalled.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::memory::mapped::Mapped;
use crate::memory::shared::Segment;
use crate::memory::{Local, Remote};
use crate::protocol::frame::{Exposure, Frame, Reach};
use crate::protocol::signal::Signal;
use crate::sys::memfd::{self, Mapping};

#[derive(Default)]
pub(super) struct Loans {
    /// The loan under which the peer has each of our segments.
    lent: FxHashMap<u64, u64>,
    borrowed: FxHashMap<u64, Arc<Mapped>>,
}

impl Loans {
    pub(super) fn borrow(&mut self, loan: u64, file: Option<OwnedFd>) {
        let file = file.ok_or_else(|| Error::system("receive a descriptor", rustix::io::Errno::MFILE));
        match file.and_then(|file| Mapping::new(&file, 0, memfd::sealed_size(&file)?)) {
            Ok(mapping) => drop(self.borrowed.insert(loan, Arc::new(Mapped::new(mapping)))),
            Err(error) => tracing::warn!(%error, "a peer's shared buffer will move like heap memory"),
        }
    }

    pub(super) fn drop_borrowed(&mut self) {
        self.borrowed.clear();
    }
}

impl Engine {
    pub(super) fn expose(&mut self, peer: Peer, local: &Local) -> Exposure {
        let reach = if let Some(context) = local.context() {
            let export = local.export();
            self.connections[peer].may_use_our_gpu |= export.is_some();
            Reach::Gpu { context: context.id(), export }
        } else if let Some(segment) = local.segment()
            && let Some(loan) = self.lend(peer, segment)
        {
            Reach::Shared { loan, offset: local.address - segment.address() }
        } else {
            Reach::Heap
        };
        Exposure { address: local.address, length: local.length, reach }
    }

    fn lend(&mut self, peer: Peer, segment: &Segment) -> Option<u64> {
        if let Some(&loan) = self.connections[peer].loans.lent.get(&segment.id) {
            return Some(loan);
        }
        let (loan, connection) = (self.fresh_id(), &mut self.connections[peer]);
        if let Err(error) = connection.link.as_ref()?.signal(&Signal::Loan(loan), Some(segment.file.as_fd()))
        {
            // A broken pipe is the peer's death, which is reported as such.
            if error != rustix::io::Errno::PIPE {
                tracing::warn!(%error, "a shared buffer will move like heap memory: too many are being passed at once");
            }
            return None;
        }
        connection.loans.lent.insert(segment.id, loan);
        segment.recall_when_freed(&self.recalls);
        Some(loan)
    }

    pub(super) fn resolve(&mut self, peer: Peer, exposure: Exposure) -> Result<Arc<Remote>> {
        Remote::new(exposure, |loan| {
            self.catch_up_with(peer, loan);
            self.connections[peer].loans.borrowed.get(&loan).cloned()
        })
        .map(Arc::new)
    }

    /// A loan is on the socket before any frame names it, but the service thread may not have read it yet.
    fn catch_up_with(&mut self, peer: Peer, loan: u64) {
        if !self.connections[peer].loans.borrowed.contains_key(&loan) {
            self.drain_socket(peer);
            // That may have swallowed a doorbell.
            self.attention.left_over = true;
        }
    }

    /// Frames that named the loan are ahead of this one, and whatever they started holds the mapping itself.
    pub(super) fn recall(&mut self, peer: Peer, segment: u64) {
        if let Some(loan) = self.connections[peer].loans.lent.remove(&segment) {
            self.post(peer, &Frame::Forget { loan });
        }
    }

    pub(super) fn on_forget(&mut self, peer: Peer, loan: u64) {
        self.catch_up_with(peer, loan);
        self.connections[peer].loans.borrowed.remove(&loan);
    }

    pub(super) fn on_alarm(&mut self) {
        self.recalls.alarm.clear();
        let freed = std::mem::take(&mut *self.recalls.segments.lock());
        for segment in freed {
            for peer in self.linked.clone() {
                self.recall(peer, segment);
            }
        }
    }
}
