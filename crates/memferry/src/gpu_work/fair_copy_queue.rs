//! Shares one stream of GPU copies between peers.
//!
//! A stream runs its copies in order, so it is given only enough of them to stay busy. The others wait here for their turn.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::device::{BusDirection, CopyList, CopyQueue, Span};
use crate::error::{Error, Result};
use crate::events::Launcher;
use crate::protocol::fair_queue::{FairQueue, Flow};

/// The bytes that keep a stream busy for about half a millisecond: for copies across the bus, and for those among GPUs.
const BUS_WINDOW: u64 = 32 << 20;
const DEVICE_WINDOW: u64 = 1 << 30;
/// With a second list behind the running one, the GPU does not idle while the first one's end is being noticed.
const MIN_LISTS: usize = 2;
/// The most lists in one window. However short a list is, it is charged that share, because launching takes time.
const MAX_LISTS: u64 = 64;

pub(super) struct FairCopyQueue {
    /// The number in each token is what its list was charged against the window, or 0 for a held span.
    pub(super) stream: CopyQueue<(Launcher, u64)>,
    window: u64,
    /// The lists in the stream, and their bytes.
    lists: usize,
    bytes: u64,
    turns: FairQueue,
    waiting: FxHashMap<u64, (Arc<CopyList>, Launcher)>,
    last_number: u64,
}

impl FairCopyQueue {
    pub(super) fn new(stream: CopyQueue<(Launcher, u64)>, bus_direction: Option<BusDirection>) -> Self {
        let window = if bus_direction.is_some() { BUS_WINDOW } else { DEVICE_WINDOW };
        let (turns, waiting) = Default::default();
        Self { stream, window, lists: 0, bytes: 0, turns, waiting, last_number: 0 }
    }

    /// # Safety
    ///
    /// The list's ranges must stay valid until `poll` returns the launcher.
    pub(super) unsafe fn submit(&mut self, list: Arc<CopyList>, flow: Flow, launcher: Launcher) {
        if self.has_room() {
            // SAFETY: the caller vouches for the ranges.
            return unsafe { self.start(list, launcher) };
        }
        self.last_number += 1;
        self.turns.push(self.last_number, flow);
        self.waiting.insert(self.last_number, (list, launcher));
    }

    /// Queues a short copy that shares a launch with others. It takes no turn, since the GPU copies such spans faster
    /// than they can be prepared.
    ///
    /// # Safety
    ///
    /// As for `submit`.
    pub(super) unsafe fn hold(&mut self, span: Span, launcher: Launcher) {
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.stream.hold(span, (launcher, 0)) };
    }

    /// The next copy that has finished. The room that it leaves goes to the lists whose turn it is.
    pub(super) fn poll(&mut self) -> Option<(Launcher, Result<()>)> {
        let ((launcher, bytes), result) = self.stream.poll()?;
        self.lists -= usize::from(bytes > 0);
        self.bytes -= bytes;
        while self.has_room()
            && let Some(number) = self.turns.pop(|number| charge_for(&self.waiting[&number].0, self.window))
            && let Some((list, launcher)) = self.waiting.remove(&number)
        {
            // SAFETY: the caller of `submit` vouches for the ranges.
            unsafe { self.start(list, launcher) };
        }
        Some((launcher, result.map_err(Error::cuda)))
    }

    fn has_room(&self) -> bool {
        self.lists < MIN_LISTS || self.bytes < self.window
    }

    /// # Safety
    ///
    /// As for `submit`.
    unsafe fn start(&mut self, list: Arc<CopyList>, launcher: Launcher) {
        let bytes = charge_for(&list, self.window);
        self.lists += 1;
        self.bytes += bytes;
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.stream.submit(list, (launcher, bytes)) };
    }
}

fn charge_for(list: &CopyList, window: u64) -> u64 {
    list.approximate_bytes().max(window / MAX_LISTS)
}
