//! Describing our buffers to a peer and reading its descriptions, which for a shared buffer means lending
//! its descriptor once, and mapping it until it is recalled.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::link::{Link, Medium};
use crate::memory::mapped::Mapped;
use crate::memory::shared::Segment;
use crate::memory::{Local, Remote};
use crate::protocol::frame::{Exposure, Frame, GpuReach, Reach};
use crate::protocol::placement::Handles;
use crate::protocol::recent::Recent;
use crate::protocol::select::Class;
use crate::protocol::signal::Signal;
use crate::sys::memfd::{self, Mapping};

#[derive(Default)]
pub(super) struct Loans {
    /// The loan under which the peer has each of our segments.
    lent: FxHashMap<u64, u64>,
    borrowed: FxHashMap<u64, Arc<Mapped>>,
    told: Recent,
    pub(super) heard: Recent,
    /// Descriptors that wait for room on the socket. No frame leaves before them, since it may name them.
    pub(super) unsent: VecDeque<(Signal, Arc<OwnedFd>)>,
}

impl Loans {
    pub(super) fn borrow(&mut self, loan: u64, file: Option<OwnedFd>) {
        let file = file.ok_or_else(|| Error::system("receive a descriptor", Errno::MFILE));
        match file.and_then(|file| Mapping::new(&file, 0, memfd::sealed_size(&file)?)) {
            Ok(mapping) => drop(self.borrowed.insert(loan, Arc::new(Mapped::new(mapping.not_inherited())))),
            Err(error) => log!(WARN, "a peer's shared buffer will move like heap memory: {error}"),
        }
    }

    pub(super) fn drop_borrowed(&mut self) {
        self.borrowed.clear();
    }
}

impl Engine {
    pub(super) fn expose(&mut self, peer: Peer, local: &Local) -> Exposure {
        let placement = self.connections[peer].placement;
        let reach = if let Class::Gpu(mut class) = local.class(&placement) {
            let is_open = placement.bars_cuda_ipc([class.membership; 2]).is_none();
            let by_fabric = placement.shares_by_fabric(class.handles).ok().filter(|_| is_open);
            let export = by_fabric.and_then(|by_fabric| local.export(by_fabric));
            if by_fabric.is_some() && export.is_none() {
                class.handles = Handles::default();
            }
            self.connections[peer].may_use_our_gpu |= export.is_some();
            Reach::Gpu(Arc::new(GpuReach { class, export }))
        } else if let Some(segment) = local.segment().filter(|_| !placement.over_tcp) {
            Reach::Shared { loan: self.lend(peer, segment), offset: local.address - segment.address() }
        } else {
            Reach::Heap
        };
        Exposure { address: local.address, length: local.length, reach }
    }

    /// For a frame that is the next to leave, and whose receiver shows the exposure to `Loans::heard`.
    pub(super) fn expose_briefly(&mut self, peer: Peer, local: &Local) -> Exposure {
        if let Some(name) =
            local.only_extent().filter(|&name| self.connections[peer].loans.told.get(name).is_some())
        {
            return Exposure { address: local.address, length: local.length, reach: Reach::GpuAgain(name) };
        }
        let mut exposure = self.expose(peer, local);
        self.connections[peer].loans.told.note(&mut exposure.reach);
        exposure
    }

    fn lend(&mut self, peer: Peer, segment: &Segment) -> u64 {
        if let Some(&loan) = self.connections[peer].loans.lent.get(&segment.id) {
            return loan;
        }
        let loan = self.fresh_id();
        self.pass(peer, Signal::Loan(loan), segment.file.clone());
        self.connections[peer].loans.lent.insert(segment.id, loan);
        segment.recall_when_freed(&self.recalls);
        loan
    }

    /// The descriptor is on the socket before the next frame is in the ring.
    pub(super) fn pass(&mut self, peer: Peer, signal: Signal, descriptor: Arc<OwnedFd>) {
        self.connections[peer].loans.unsent.push_back((signal, descriptor));
    }

    /// Says whether all have left.
    pub(super) fn flush_descriptors(&mut self, peer: Peer) -> bool {
        let connection = &mut self.connections[peer];
        while let (Some(Link { medium: Medium::Shm(link), .. }), Some((signal, descriptor))) =
            (&connection.link, connection.loans.unsent.front())
        {
            // Any other error is the peer's death, which is reported as such.
            if let Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::NOBUFS | Errno::NOMEM) =
                link.signal(signal, Some(descriptor.as_fd()))
            {
                self.has_timers = true;
                return false;
            }
            connection.loans.unsent.pop_front();
        }
        true
    }

    pub(super) fn resolve(&mut self, peer: Peer, exposure: Exposure) -> Result<Remote> {
        Remote::new(exposure, |loan| {
            self.catch_up_with(peer, loan);
            self.connections[peer].loans.borrowed.get(&loan).cloned()
        })
    }

    fn catch_up_with(&mut self, peer: Peer, loan: u64) {
        if !self.connections[peer].loans.borrowed.contains_key(&loan) {
            self.catch_up_with_socket(peer);
        }
    }

    /// A descriptor is on the socket before any frame names it, but the service thread may not have read it yet.
    pub(super) fn catch_up_with_socket(&mut self, peer: Peer) {
        self.drain_socket(peer);
        // That may have swallowed a doorbell.
        self.attention.left_over = true;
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
            for peer in self.linked() {
                self.recall(peer, segment);
            }
        }
    }
}
