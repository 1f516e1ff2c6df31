//! One of a rail's queue pairs, on which chains of reads and writes are posted.

use std::collections::VecDeque;

use super::nics::OpenPort;
use crate::error::Result;
use crate::nic::{Access, Destination, Operation, QueuePair, Scratch, Work};
use crate::protocol::rails::{PairId, PortInfo};
use crate::sys::blocking::MayBlock;
use crate::sys::copy::copy;

const DEPTH: u32 = 512;
/// The most work requests and bytes in a chain, which is posted with one call and has one completion.
const CHAIN_LENGTH: u32 = 32;
pub(super) const CHAIN_BYTES: u64 = 512 << 10;
/// The most bytes in flight on a queue pair: enough to fill a fast network, and a bound on what a cancellation waits for.
const BYTES_IN_FLIGHT: u64 = 4 << 20;
/// Up to this size, copying through a bounce buffer is quicker than registering the application's memory.
pub(super) const BOUNCE_SIZE: u64 = 2 << 10;
const BOUNCES: u64 = 31;
/// A probe has the size of the largest MTU, so that it fails where a switch drops full-size packets.
const PROBE_SIZE: u32 = 4096;
/// The id of the only receive, which takes the peer's probe.
const PEERS_PROBE: u64 = u64::MAX;

pub(super) struct BulkPair {
    pub(super) id: PairId,
    /// Declared before the scratch memory, so that it is dropped first.
    pair: Box<dyn QueuePair>,
    /// The bounce buffers, followed by the target of the read-backs, whose bytes are ignored.
    scratch: Scratch,
    free_bounces: Vec<u64>,
    chains: VecDeque<Chain>,
    /// How many more work requests may be posted.
    room: u32,
    pub(super) bytes_in_flight: u64,
    pub(super) chain_length: u32,
    pub(super) max_message: u64,
}

struct Chain {
    job: u64,
    length: u32,
    bytes: u64,
    /// The bounce buffer's address and, for a get, the address to copy its bytes to.
    bounce: Option<(u64, Option<u64>)>,
}

impl BulkPair {
    pub(super) fn new(id: PairId, ours: &OpenPort, theirs: &PortInfo, may_block: &MayBlock) -> Result<Self> {
        let (domain, depth) = (ours.nic.nic.domain(), DEPTH.min(ours.limits.max_depth));
        let scratch = Scratch::new(&*domain, (BOUNCES + 1) * BOUNCE_SIZE, Access::LOCAL, may_block)?;
        let mut pair = domain.create_queue_pair(&ours.port, depth, 1, may_block)?;
        // SAFETY: the bounce buffers are used only once the peer's probe has arrived.
        unsafe { pair.post_receive(PEERS_PROBE, scratch.address(), PROBE_SIZE, scratch.key()) }?;
        Ok(Self {
            id,
            pair,
            free_bounces: (0..BOUNCES).map(|index| scratch.address() + index * BOUNCE_SIZE).collect(),
            scratch,
            chains: VecDeque::new(),
            room: depth,
            bytes_in_flight: 0,
            chain_length: CHAIN_LENGTH.min(depth / 2),
            max_message: u64::from(ours.limits.max_message.min(theirs.max_message)).max(BOUNCE_SIZE),
        })
    }

    pub(super) fn number(&self) -> u32 {
        self.pair.number()
    }

    pub(super) fn connect(&mut self, to: &Destination, may_block: &MayBlock) -> Result<()> {
        self.pair.connect(to, may_block)
    }

    /// Sends a probe. Its completion shows that the rail carries packets.
    pub(super) fn probe(&mut self) -> Result<()> {
        let (address, key) = (self.scratch.address() + u64::from(PROBE_SIZE), self.scratch.key());
        let probe = Work { operation: Operation::Send(0), address, length: PROBE_SIZE, key };
        // SAFETY: the bytes are ours.
        unsafe { self.post_chain(Chain { job: 0, length: 1, bytes: 0, bounce: None }, &[probe]) }
    }

    /// Whether the longest chain fits, with its read-back.
    pub(super) fn has_room(&self, bounces: bool) -> bool {
        self.room > self.chain_length
            && self.bytes_in_flight + CHAIN_BYTES <= BYTES_IN_FLIGHT
            && !(bounces && self.free_bounces.is_empty())
    }

    /// Posts a job's reads or writes, and behind them a read of the remote byte with this address and key, if any. If the
    /// job `bounces`, it has one work request, of host memory, whose key is ignored.
    ///
    /// # Safety
    ///
    /// The local bytes must be held and registered until `poll` has returned the job, or the queue pair is dropped.
    pub(super) unsafe fn post(
        &mut self,
        job: u64,
        mut works: Vec<Work>,
        bounces: bool,
        read_back: Option<(u64, u32)>,
    ) -> Result<()> {
        let bytes = works.iter().map(|work| u64::from(work.length)).sum();
        let bounce = bounces.then(|| self.free_bounces.pop()).flatten().map(|bounce| {
            let local = std::mem::replace(&mut works[0].address, bounce);
            works[0].key = self.scratch.key();
            let is_get = matches!(works[0].operation, Operation::Read(..));
            if !is_get {
                // SAFETY: the caller holds the bytes, which are in host memory and fit.
                unsafe { copy(local as *const u8, bounce as *mut u8, bytes as usize) };
            }
            (bounce, is_get.then_some(local))
        });
        works.extend(read_back.map(|(remote, key)| Work {
            operation: Operation::Read(remote, key),
            address: self.scratch.address() + BOUNCES * BOUNCE_SIZE,
            length: 1,
            key: self.scratch.key(),
        }));
        // SAFETY: the caller vouches for the job's bytes, and the rest are ours.
        unsafe { self.post_chain(Chain { job, length: works.len() as u32, bytes, bounce }, &works) }
    }

    /// # Safety
    ///
    /// As for `post`.
    unsafe fn post_chain(&mut self, chain: Chain, works: &[Work]) -> Result<()> {
        let job = chain.job;
        self.room -= chain.length;
        self.bytes_in_flight += chain.bytes;
        self.chains.push_back(chain);
        // SAFETY: the caller vouches for the bytes.
        unsafe { self.pair.post(job, works) }
    }

    /// Retires the oldest chain if it has completed, and returns its job.
    pub(super) fn poll(&mut self) -> Result<Option<u64>> {
        match (!self.chains.is_empty()).then(|| self.pair.poll()).transpose()?.flatten() {
            None => return Ok(None),
            Some(completion) if completion.id == PEERS_PROBE => return self.poll(),
            Some(_) => {}
        }
        let Some(Chain { job, length, bytes, bounce }) = self.chains.pop_front() else { return Ok(None) };
        self.room += length;
        self.bytes_in_flight -= bytes;
        if let Some((bounce, Some(to))) = bounce {
            // SAFETY: the job holds its buffer until this returns, and the NIC has finished with the bounce buffer.
            unsafe { copy(bounce as *const u8, to as *mut u8, bytes as usize) };
        }
        self.free_bounces.extend(bounce.map(|(bounce, _)| bounce));
        Ok(Some(job))
    }

    /// The job of each chain that has not been retired.
    pub(super) fn jobs(&self) -> impl Iterator<Item = u64> {
        self.chains.iter().map(|chain| chain.job)
    }

    pub(super) fn arm(&mut self) -> Result<()> {
        if self.chains.is_empty() { Ok(()) } else { self.pair.arm() }
    }
}
