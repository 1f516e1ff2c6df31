//! Jobs whose bytes go through a connection's pipe.
//!
//! Host memory is written to and read from the sockets in place. GPU memory is packed into pinned slots, and unpacked
//! from them, while other slots are on the wire.

use std::collections::VecDeque;
use std::ops::Range;
use std::slice;

use rustix::io::Errno;

use super::gpu::Launch;
use super::jobs::{Job, Work};
use super::{Engine, Peer};
use crate::error::Result;
use crate::mover::pipe::{Flow, MAX_SEGMENT, Pipe};
use crate::mover::slots::{SLOT_SIZE, Slots};
use crate::sys::process::MAX_RANGES;
use crate::sys::socket::Socket;
use crate::{Error, ErrorKind};

/// A pipe gets this many system calls each way before anything else has its turn.
const CALLS_PER_TURN: usize = 2;

/// What a segment is in.
#[derive(Clone, Copy)]
enum Vessel {
    /// The buffer of this job.
    Host(u64),
    /// The oldest slot that is packed, or the one that is being filled.
    Slot,
    Nothing,
}

/// A slot, and what is in it.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub(super) job: u64,
    peer: Peer,
    slot: u64,
    length: u64,
    packs: bool,
}

pub(super) struct Piping {
    pub(super) pipe: Pipe,
    /// The jobs that have bytes left to send, oldest first: from the host, and from a GPU.
    senders: VecDeque<u64>,
    packers: VecDeque<u64>,
    /// Each with its job's label.
    packed: VecDeque<(Load, (u64, bool))>,
    /// How much of the oldest has gone into segments.
    dealt: u64,
    /// It is unpacked once it has enough.
    filling: Option<Load>,
    writing: Option<Vessel>,
    reading: Option<Vessel>,
    /// Whether the last segment written came from a slot, so that neither kind of job starves the other.
    wrote_a_slot: bool,
    /// Those for unpacking, and those for packing.
    slots: [Slots; 2],
    /// The highest number that an `Assist` of the peer's has had. A segment may overtake its own.
    pub(super) last_assist: u64,
    /// A lane's end can overtake the link's last messages, so it ends the connection only once a job needs the pipe.
    failure: Option<Error>,
}

impl Piping {
    pub(super) fn new(lanes: Vec<Socket>) -> Self {
        Self {
            pipe: Pipe::new(lanes),
            senders: VecDeque::new(),
            packers: VecDeque::new(),
            packed: VecDeque::new(),
            dealt: 0,
            filling: None,
            writing: None,
            reading: None,
            wrote_a_slot: false,
            slots: Default::default(),
            last_assist: 0,
            failure: None,
        }
    }

    pub(super) fn slots(&mut self, packs: bool) -> &mut Slots {
        &mut self.slots[usize::from(packs)]
    }

    /// Some bytes of a slot, as the CPU finds them.
    fn part_of(&mut self, load: Load, bytes: Range<u64>) -> Result<Vec<Range<u64>>> {
        let start = self.slots(load.packs).address_for(None)? + load.slot;
        Ok(std::iter::once(start + bytes.start..start + bytes.end).collect())
    }

    fn free_slot(&mut self, load: Load) {
        self.slots(load.packs).free.push(load.slot);
    }
}

fn broken(cause: Errno) -> Error {
    let cause = std::io::Error::from(cause);
    Error::new(ErrorKind::PeerLost, format!("the peer's process exited, or the network to it broke: {cause}"))
}

fn faulted() -> Error {
    Error::new(ErrorKind::BadPointer, "part of the buffer is unmapped or read-only")
}

impl Engine {
    pub(super) fn start_piping(&mut self, peer: Peer, job: u64, sends: bool, on_gpu: bool) {
        if let Some(piping) = self.connections[peer].piping.as_mut().filter(|_| sends) {
            if on_gpu { &mut piping.packers } else { &mut piping.senders }.push_back(job);
        }
        self.attention.left_over = true;
    }

    /// Says whether anything moved.
    pub(super) fn pump(&mut self, peer: Peer) -> bool {
        if let Some(error) = self.connections[peer].piping.as_ref().and_then(|piping| piping.failure.clone())
        {
            return self.on_pipe_failure(peer, error);
        }
        let mut busy = false;
        for step in [Self::pack_a_slot, Self::write_a_segment, Self::read_a_segment] {
            for _ in 0..CALLS_PER_TURN {
                match self.connections[peer].ending.is_none().then(|| step(self, peer)) {
                    Some(Ok(true)) => busy = true,
                    Some(Err(error)) => {
                        self.connections[peer]
                            .piping
                            .iter_mut()
                            .for_each(|piping| piping.failure = Some(error.clone()));
                        return self.on_pipe_failure(peer, error) | busy;
                    }
                    _ => break,
                }
            }
        }
        busy
    }

    /// Says whether it ends the connection.
    fn on_pipe_failure(&mut self, peer: Peer, error: Error) -> bool {
        if self.connections[peer].ending.is_some() {
            return false;
        } else if error.kind() == ErrorKind::Protocol {
            self.break_off(peer, error);
            return true;
        } else if self.jobs_of(peer).is_empty() {
            return false;
        }
        // The link may know better why.
        self.read_link_now(peer);
        self.notice_hang_up(peer);
        self.end(peer, error);
        true
    }

    fn pack_a_slot(&mut self, peer: Peer) -> Result<bool> {
        let Some(piping) = &mut self.connections[peer].piping else { return Ok(false) };
        while let Some(&job) = piping.packers.front() {
            let Some(Work::Piped { stager, .. }) = self.jobs.get(&job).map(|job| &job.work) else {
                piping.packers.pop_front();
                continue;
            };
            let Some(slot) = piping.slots(true).free.pop() else { break };
            self.launch_load(Load { job, peer, slot, length: stager.next_length(SLOT_SIZE), packs: true });
            return Ok(true);
        }
        Ok(false)
    }

    fn launch_load(&mut self, load: Load) {
        let Some(&Job { work: Work::Piped { slots, .. }, .. }) = self.jobs.get(&load.job) else {
            return self.on_loaded(load, false);
        };
        let bytes = slots + load.slot..slots + load.slot + load.length;
        // SAFETY: the job keeps the connection and so its slots, and the callers checked the length.
        unsafe { self.advance_stager(load.job, slice::from_ref(&bytes), Launch::Pipe(load)) };
    }

    pub(super) fn on_loaded(&mut self, load: Load, succeeded: bool) {
        let label = self.label_for_peer(load.job).filter(|_| succeeded && load.packs);
        if let Some(piping) = &mut self.connections[load.peer].piping {
            match label {
                Some(label) => piping.packed.push_back((load, label)),
                None => piping.free_slot(load),
            }
            self.attention.left_over = true;
        }
    }

    /// Says whether there was a segment to begin.
    fn begin_writing(&mut self, peer: Peer) -> Result<bool> {
        let Some(piping) = &mut self.connections[peer].piping else { return Ok(false) };
        let is_over =
            |job: &mut u64| !matches!(self.jobs.get(job), Some(Job { work: Work::Piped { .. }, .. }));
        while piping.senders.pop_front_if(is_over).is_some() {}

        let hosts_turn = piping.wrote_a_slot && !piping.senders.is_empty();
        if let Some(&(load, label)) = piping.packed.front().filter(|_| !hosts_turn) {
            let end = load.length.min(piping.dealt + MAX_SEGMENT);
            let ranges = piping.part_of(load, piping.dealt..end)?;
            piping.pipe.begin_writing(label, ranges);
            (piping.dealt, piping.writing, piping.wrote_a_slot) = (end, Some(Vessel::Slot), true);
        } else if let Some(&id) = piping.senders.front()
            && let Some(job) = self.jobs.get_mut(&id)
            && let label = job.label(id)
            && let Work::Piped { stager, .. } = &mut job.work
        {
            piping.pipe.begin_writing(label, stager.next_ranges(MAX_SEGMENT, MAX_RANGES - 1));
            (piping.writing, piping.wrote_a_slot) = (Some(Vessel::Host(id)), false);
            if stager.left == 0 {
                job.work = Work::Done;
            }
            // The peer was promised these bytes, so they are sent even if the job is stopped.
            job.in_pipe = true;
        }
        Ok(piping.writing.is_some())
    }

    fn write_a_segment(&mut self, peer: Peer) -> Result<bool> {
        let is_writing =
            self.connections[peer].piping.as_ref().is_some_and(|piping| piping.writing.is_some());
        if !is_writing && !self.begin_writing(peer)? {
            return Ok(false);
        }
        let Some(piping) = &mut self.connections[peer].piping else { return Ok(false) };
        // SAFETY: a job does not end while it is in the pipe, and the slots are the connection's.
        match (unsafe { piping.pipe.write() }.map_err(broken)?, piping.writing) {
            (Flow::Blocked, _) => return Ok(false),
            (Flow::Faulted, Some(Vessel::Host(job))) => self.stop_job(job, faulted()),
            (Flow::Finished, _) => self.leave_pipe(peer),
            _ => {}
        }
        Ok(true)
    }

    /// The segment in hand has been written, or never will be.
    pub(super) fn leave_pipe(&mut self, peer: Peer) {
        let Some(piping) = &mut self.connections[peer].piping else { return };
        match piping.writing.take() {
            Some(Vessel::Host(job)) => {
                self.jobs.entry(job).and_modify(|job| job.in_pipe = false);
                self.settle_job(job);
            }
            Some(Vessel::Slot)
                if let Some((load, _)) =
                    piping.packed.pop_front_if(|(load, _)| load.length == piping.dealt) =>
            {
                piping.dealt = 0;
                piping.free_slot(load);
            }
            _ => {}
        }
    }

    /// Says whether there was a segment to begin, and somewhere to put it.
    fn begin_reading(&mut self, peer: Peer) -> Result<bool> {
        let Some(piping) = &mut self.connections[peer].piping else { return Ok(false) };
        let Some(header) = piping.pipe.header().map_err(broken)? else { return Ok(false) };
        let (label @ (number, from_initiator), length) = (header.label(), header.length());
        if from_initiator && number > piping.last_assist {
            return Ok(false);
        }
        let does_not_fit = || Err(Error::protocol("a segment does not fit its copy"));
        if !(1..=MAX_SEGMENT).contains(&length) {
            return does_not_fit();
        }
        let id = self.job_with_label(peer, label)?;
        let Some(piping) = &mut self.connections[peer].piping else { return Ok(false) };
        if let Some(load) =
            piping.filling.take_if(|load| Some(load.job) != id || load.length + length > SLOT_SIZE)
        {
            self.launch_load(load);
            return self.begin_reading(peer);
        }
        let filled = piping.filling.map_or(0, |load| load.length);
        let (vessel, ranges) = match id.and_then(|id| Some((id, self.jobs.get_mut(&id)?))) {
            Some((job, Job { work: Work::Piped { stager, .. }, leg, .. })) => match leg.context() {
                _ if stager.packs || filled + length > stager.left => return does_not_fit(),
                None => (Vessel::Host(job), Some(stager.next_ranges(length, usize::MAX))),
                Some(_) => {
                    let slot =
                        piping.filling.map(|load| load.slot).or_else(|| piping.slots(false).free.pop());
                    let Some(slot) = slot else { return Ok(false) };
                    let load = *piping.filling.insert(Load {
                        job,
                        peer,
                        slot,
                        length: filled + length,
                        packs: false,
                    });
                    (Vessel::Slot, Some(piping.part_of(load, filled..load.length)?))
                }
            },
            // The job was stopped while the segment was on its way.
            _ => (Vessel::Nothing, None),
        };
        piping.pipe.begin_reading(ranges);
        piping.reading = Some(vessel);
        Ok(true)
    }

    fn read_a_segment(&mut self, peer: Peer) -> Result<bool> {
        let is_reading =
            self.connections[peer].piping.as_ref().is_some_and(|piping| piping.reading.is_some());
        if !is_reading && !self.begin_reading(peer)? {
            return Ok(false);
        }
        let Some(piping) = &mut self.connections[peer].piping else { return Ok(false) };
        let work = |job| self.jobs.get(&job).map(|job| &job.work);
        if let Some(Vessel::Host(job)) = piping.reading
            && !matches!(work(job), Some(Work::Piped { .. }))
        {
            piping.pipe.drop_the_rest();
            piping.reading = Some(Vessel::Nothing);
        }
        // SAFETY: the job still runs and so holds its buffer, and the slots are the connection's.
        let flow = unsafe { piping.pipe.read() }.map_err(broken)?;
        let vessel = if flow == Flow::Finished { piping.reading.take() } else { piping.reading };
        match (flow, vessel) {
            (Flow::Blocked, _) => return Ok(false),
            (Flow::Faulted, Some(Vessel::Host(job))) => self.stop_job(job, faulted()),
            (Flow::Finished, Some(Vessel::Host(job))) => {
                if matches!(work(job), Some(Work::Piped { stager, .. }) if stager.left == 0) {
                    self.jobs.entry(job).and_modify(|job| job.work = Work::Done);
                    self.settle_job(job);
                }
            }
            (Flow::Finished, Some(Vessel::Slot)) => {
                let wants_more = |load: &Load| matches!(work(load.job), Some(Work::Piped { stager, .. }) if load.length < stager.next_length(SLOT_SIZE));
                if let Some(load) = piping.filling.take_if(|load| !wants_more(load)) {
                    self.launch_load(load);
                }
            }
            _ => {}
        }
        Ok(true)
    }
}
