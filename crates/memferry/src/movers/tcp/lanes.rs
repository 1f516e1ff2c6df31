//! One connection's lanes as the worker sees them: taking them in, waking them, and closing them without losing a byte.
//!
//! The first is the *express* lane, which the thread that drives the worker serves, and which stays. The *bulk* lanes go
//! to the I/O threads if there are any, and are closed when they are no longer needed.
//!
//! A lane that is idle or dead is *retired*: each side stops writing to it, and sends a `LaneClosed` frame with its count of
//! bytes. The lane is closed once the other side's bytes have all been read. If some never come, the connection ends.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::io_threads::{IoThreads, LaneKey};
use super::lane::{Failure, Lane, LaneIo};
use super::outgoing::Class;
use super::shared::Shared;
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::events::JobId;
use crate::link::{ALTERED, ByteChannel, LaneNumber, NewLane, altered, lane_bit};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::Frame;

/// What a lane moves each way in one turn of the thread that drives the worker.
const WORKER_QUANTUM: usize = 1 << 20;
/// What all of a connection's lanes move in one rotation of the I/O threads, so that more lanes buy no larger share.
const THREADS_QUANTUM: usize = 8 << 20;
/// The most for one lane, since the worker has to wait for the end of a turn to take a job's memory back.
const MAX_THREAD_QUANTUM: usize = 2 << 20;
/// A lane takes no further segment while the kernel has this much of its data still to send. Whatever comes later, with
/// a higher priority or for a faster lane, is not stuck behind more than that.
const MAX_UNSENT: u32 = 1 << 20;

/// The worker's I/O threads, which exist while any lane needs them.
pub(super) struct Threads {
    running: Option<IoThreads>,
    /// Where they may run. They must not inherit the affinity of a polling thread that is bound to one core.
    cpus: Option<CpuSet>,
}

impl Default for Threads {
    fn default() -> Self {
        Self { running: None, cpus: sched_getaffinity(None).ok() }
    }
}

impl Threads {
    /// Starts the threads if need be. Returns `None` if the settings allow none, or none can be started.
    fn get(&mut self, cx: &Cx) -> Option<&IoThreads> {
        if self.running.is_none() && cx.settings.io_threads > 0 {
            let started = IoThreads::start(cx.settings.io_threads.into(), self.cpus);
            self.running =
                started.inspect_err(|error| log!(INFO, "TCP goes without I/O threads: {error}")).ok();
        }
        self.running.as_ref()
    }
}

struct Entry {
    number: LaneNumber,
    lane: Arc<Lane>,
    /// Our address on the interface that it takes.
    source: Option<IpAddr>,
    /// `None` if the thread that drives the worker serves it, and then `is_due` says that it needs a turn.
    key: Option<LaneKey>,
    is_due: bool,
    /// It is a bulk lane without a thread, whose socket took all that it was given in its last turn.
    sends_freely: bool,
    retirement: Option<Retirement>,
}

#[derive(Default)]
struct Retirement {
    /// False for a lane that died while idle, because the peer may simply be closing the connection.
    tells_peer_now: bool,
    has_told_peer: bool,
    peers_bytes: Option<u64>,
}

impl Entry {
    fn wake(&mut self, threads: &Threads) {
        match (self.key, &threads.running) {
            (Some(key), Some(threads)) => threads.wake(key),
            _ => self.is_due = true,
        }
    }

    fn retire(&mut self) -> &mut Retirement {
        self.retirement.get_or_insert_default()
    }
}

pub(super) struct Lanes {
    peer: PeerIndex,
    shared: Arc<Shared>,
    entries: Vec<Entry>,
    /// The index from which to look for the bulk lane whose turn is next.
    next_turn: usize,
}

/// Moving data.
impl Lanes {
    pub(super) fn new(peer: PeerIndex, shared: Arc<Shared>) -> Self {
        Self { peer, shared, entries: Vec::new(), next_turn: 0 }
    }

    /// How many lanes of each class take segments.
    pub(super) fn counts(&self) -> [usize; 2] {
        let usable = || self.entries.iter().filter(|entry| entry.retirement.is_none());
        [Class::Express, Class::Bulk].map(|class| usable().filter(|entry| entry.lane.class == class).count())
    }

    pub(super) fn adopt(&mut self, new: NewLane, threads: &mut Threads, cx: &mut Cx) -> Result<()> {
        let NewLane { number, channel, permit } = new;
        if self.entries.iter().any(|entry| entry.number == number) {
            return Err(Error::protocol("it gives two lanes one number"));
        }
        if let Some(timeout) = cx.settings.keepalive_timeout {
            channel
                .socket
                .keep_alive(timeout)
                .map_err(|cause| Error::system("turn keep-alives on", cause))?;
        }
        // If the option cannot be set, the kernel merely queues more of the lane's data.
        let _ = channel.socket.limit_unsent(MAX_UNSENT);
        let class = if self.counts()[Class::Express as usize] == 0 { Class::Express } else { Class::Bulk };
        let io_threads = (class == Class::Bulk).then(|| threads.get(cx)).flatten();
        if io_threads.is_none() {
            cx.links.watch_lane(self.peer, number, &channel.socket)?;
        }
        let source = channel.socket.local_address().ok().map(|address| address.ip());
        let lane = Arc::new(Lane::new(class, channel, permit, self.shared.clone()));
        lane.io.lock().iter_mut().for_each(|io| io.has_thread = io_threads.is_some());
        let key = io_threads.map(|threads| threads.add(lane.clone()));
        self.entries.push(Entry {
            number,
            lane,
            source,
            key,
            is_due: false,
            sends_freely: false,
            retirement: None,
        });
        self.recount(threads);
        self.entries.last_mut().into_iter().for_each(|entry| entry.wake(threads));
        Ok(())
    }

    /// Updates the lanes' quanta and the counts in `Outgoing`, after lanes were added or retired.
    fn recount(&mut self, threads: &Threads) {
        let counts = self.counts();
        let share = (THREADS_QUANTUM / counts[Class::Bulk as usize].max(1)).min(MAX_THREAD_QUANTUM);
        for entry in &self.entries {
            entry.lane.quantum.store(if entry.key.is_some() { share } else { WORKER_QUANTUM }, Relaxed);
        }
        self.shared.lock().outgoing.set_lanes(counts);
        self.wake_senders(threads);
    }

    /// Wakes as many lanes as have segments to take. The oldest come first, so that a light load keeps few busy.
    pub(super) fn wake_senders(&mut self, threads: &Threads) {
        let mut demand = self.shared.lock().outgoing.demand();
        for entry in self.entries.iter_mut().filter(|entry| entry.retirement.is_none()) {
            let demand = &mut demand[entry.lane.class as usize];
            if *demand > 0 && entry.lane.awaits_segments.swap(false, Relaxed) {
                *demand -= 1;
                entry.wake(threads);
            }
        }
    }

    /// Wakes the lanes that had nowhere to put a segment. Call after a change under the shared lock.
    pub(super) fn wake_receivers(&mut self, threads: &Threads) {
        for entry in &mut self.entries {
            if entry.lane.awaits_destination.load(Relaxed)
                && entry.lane.awaits_destination.swap(false, Relaxed)
            {
                entry.wake(threads);
            }
        }
    }

    #[inline]
    pub(super) fn is_any_due(&self) -> bool {
        self.entries.iter().any(|entry| entry.is_due)
    }

    /// Serves the lanes that have no I/O thread: the express lane, and one bulk lane. `ready` has the bits of those that
    /// the poller has reported. Returns whether anything moved.
    pub(super) fn take_turns(&mut self, ready: u32, threads: &Threads) -> bool {
        let (count, mut has_moved, mut has_moved_bulk) = (self.entries.len(), false, false);
        for index in (self.next_turn..self.next_turn + count).map(|index| index % count) {
            let entry = &mut self.entries[index];
            let is_bulk = entry.lane.class == Class::Bulk;
            entry.is_due |= entry.key.is_none() && ready & lane_bit(entry.number) != 0;
            if entry.is_due && !(is_bulk && has_moved_bulk) && self.take_turn(index, threads) {
                has_moved = true;
                if is_bulk {
                    (has_moved_bulk, self.next_turn) = (true, index + 1);
                }
            }
        }
        has_moved
    }

    /// Returns whether the lane moved anything.
    fn take_turn(&mut self, index: usize, threads: &Threads) -> bool {
        // One thread is faster on one socket than on several, so a lane helps only while the earlier ones on its
        // interface are full.
        let (is_bulk, source) = (self.entries[index].lane.class == Class::Bulk, self.entries[index].source);
        let has_room = |earlier: &Entry| earlier.sends_freely && earlier.source == source;
        let takes_segments = !is_bulk || !self.entries[..index].iter().any(has_room);
        let entry = &mut self.entries[index];
        let turn = entry.lane.io.lock().as_mut().map(|io| io.take_turn(&entry.lane, takes_segments));
        let turn = turn.unwrap_or_default();
        entry.is_due = turn.has_more;
        if std::mem::replace(&mut entry.sends_freely, is_bulk && turn.sends_freely) && !turn.sends_freely {
            self.wake_senders(threads);
        }
        turn.has_moved
    }

    /// Makes every lane let go of a job that receives. It waits for the turns that I/O threads are taking.
    pub(super) fn abandon(&self, job: JobId) {
        self.for_each_io(|io| io.abandon(job));
    }

    pub(super) fn stop(&self) {
        self.for_each_io(LaneIo::stop);
    }

    pub(super) fn for_each_io(&self, mut visit: impl FnMut(&mut LaneIo)) {
        self.entries.iter().for_each(|entry| entry.lane.io.lock().iter_mut().for_each(&mut visit));
    }
}

/// Retiring and closing. An error means that the connection cannot go on.
impl Lanes {
    /// Whether there is more than the express lane, or that is retiring.
    pub(super) fn has_lanes_to_close(&self) -> bool {
        self.entries.len() > self.counts()[Class::Express as usize]
    }

    /// Retires the lanes that have failed while idle. Any other failure of a lane is returned.
    pub(super) fn retire_failed(&mut self, threads: &mut Threads, cx: &mut Cx) -> Result<()> {
        for entry in &mut self.entries {
            let guard = entry.lane.io.lock();
            let Some((io, failure)) = guard.as_ref().and_then(|io| Some((io, io.failure.clone()?))) else {
                continue;
            };
            if let (Failure::Socket(Errno::TIMEDOUT), Some(timeout)) =
                (&failure, cx.settings.keepalive_timeout)
            {
                cx.links[self.peer].tcp().into_iter().for_each(|link| link.handle_silent_lane(timeout));
                cx.links.activate(self.peer, &mut cx.events);
            }
            match failure {
                Failure::Fatal(error) => return Err(error),
                Failure::Socket(ALTERED) => return Err(altered()),
                Failure::Socket(cause) if io.is_writing() || io.is_reading() => return Err(broken(cause)),
                Failure::Socket(_) => drop(guard),
            }
            entry.retire();
        }
        self.advance_retirements(threads, cx)
    }

    /// Retires the bulk lanes, and tells the peer of any lane that has died.
    pub(super) fn retire_unneeded(&mut self) {
        for entry in &mut self.entries {
            if entry.lane.class == Class::Bulk || entry.retirement.is_some() {
                entry.retire().tells_peer_now = true;
            }
        }
    }

    /// Takes a `Frame::LaneClosed`.
    pub(super) fn handle_closed(
        &mut self,
        number: LaneNumber,
        sent: u64,
        is_answer: bool,
        cx: &mut Cx,
    ) -> Result<()> {
        match self.entries.iter_mut().find(|entry| entry.number == number) {
            Some(entry) => entry.retire().peers_bytes = Some(sent),
            // The lane failed before we had taken it in.
            None if sent > 0 => return Err(broken(Errno::CONNRESET)),
            None if is_answer => {}
            None => cx.post(self.peer, &Frame::LaneClosed { lane: number, sent: 0, is_answer: true }),
        }
        Ok(())
    }

    pub(super) fn advance_retirements(&mut self, threads: &mut Threads, cx: &mut Cx) -> Result<()> {
        if self.entries.iter().all(|entry| entry.retirement.is_none()) {
            return Ok(());
        }
        for index in (0..self.entries.len()).rev() {
            if self.advance_retirement(index, cx)? {
                self.close(index, threads);
            }
        }
        self.recount(threads);
        Ok(())
    }

    /// Returns whether the lane may be closed.
    fn advance_retirement(&mut self, index: usize, cx: &mut Cx) -> Result<bool> {
        let Entry { number, lane, retirement: Some(retirement), .. } = &mut self.entries[index] else {
            return Ok(false);
        };
        let mut guard = lane.io.lock();
        let Some(io) = guard.as_mut() else { return Ok(true) };
        io.is_retiring = true;
        let is_answer = retirement.peers_bytes.is_some();
        let tells_peer_now = retirement.tells_peer_now || is_answer || cx.links[self.peer].has_jobs();
        if tells_peer_now && !retirement.has_told_peer && !io.is_writing() {
            retirement.has_told_peer = true;
            cx.post(self.peer, &Frame::LaneClosed { lane: *number, sent: io.bytes_sent, is_answer });
        }
        match (retirement.peers_bytes, &io.failure) {
            (Some(bytes), _) if io.bytes_received >= bytes => {
                Ok(retirement.has_told_peer && !io.is_reading())
            }
            (Some(_), &Some(Failure::Socket(cause))) => Err(broken(cause)),
            _ => Ok(false),
        }
    }

    /// Fails the lanes whose data goes unanswered. Returns whether any still has data in flight.
    pub(super) fn check_silence(&mut self, cx: &Cx) -> bool {
        let Some(timeout) = cx.settings.keepalive_timeout else { return false };
        let mut is_in_flight = false;
        for entry in &self.entries {
            match entry.lane.io.try_lock().as_deref_mut() {
                // A thread is moving its data.
                None => is_in_flight = true,
                Some(Some(io)) if io.failure.is_none() && io.channel.undelivered() > 0 => {
                    is_in_flight = true;
                    if let Err(cause) = io.channel.check_silence(timeout, cx.now()) {
                        io.fail(cause.into());
                    }
                }
                Some(_) => {}
            }
        }
        is_in_flight
    }

    pub(super) fn close_all(&mut self, threads: &mut Threads) {
        (0..self.entries.len()).rev().for_each(|index| self.close(index, threads));
    }

    fn close(&mut self, index: usize, threads: &mut Threads) {
        let Entry { lane, key, .. } = self.entries.remove(index);
        let io = lane.io.lock().take();
        if let (Some(key), Some(io), Some(running)) = (key, &io, &threads.running) {
            running.remove(key, io);
            threads.running.take_if(|running| running.is_unused());
        }
    }
}

fn broken(cause: Errno) -> Error {
    let cause = std::io::Error::from(cause);
    Error::new(ErrorKind::PeerLost, format!("the peer's process exited, or the network to it broke: {cause}"))
}
