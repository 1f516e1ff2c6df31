//! A NIC in memory, for tests. All of its queue pairs are on one network.
//!
//! It is as strict as a real one about keys, bounds, rights and the depth of queues. Work runs late: one chain of each
//! queue pair for each poll, unless somebody waits on the descriptor.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Access, Completion, Destination, Domain, Limits, Nic, Operation, QueuePair, Registration, Work};
use crate::error::{Error, ErrorKind, Result};
use crate::sys::blocking::MayBlock;
use crate::sys::poll::Flag;

struct Registered {
    domain: u32,
    range: Range<u64>,
    access: Access,
}

#[derive(Default)]
struct Pair {
    domain: u32,
    remote: Option<u32>,
    /// How many work requests, and how many receives, it has room for.
    depths: [usize; 2],
    chains: VecDeque<(u64, Vec<Work>)>,
    /// Each as its id, address, length and key.
    receives: VecDeque<(u64, u64, u32, u32)>,
    completions: VecDeque<Completion>,
    is_armed: bool,
    failure: Option<&'static str>,
}

#[derive(Default)]
struct State {
    /// Domains, keys and queue pairs are numbered from one counter.
    last_number: u32,
    registrations: BTreeMap<u32, Registered>,
    pairs: BTreeMap<u32, Pair>,
    is_held: bool,
    refuses_registrations: bool,
}

fn failed(cause: &str) -> Error {
    Error::new(ErrorKind::System, cause)
}

impl State {
    fn fresh_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    fn pair(&mut self, number: u32) -> &mut Pair {
        self.pairs.get_mut(&number).expect("a queue pair exists until it is dropped")
    }

    /// The bytes that a queue pair names, if its key covers them and has the right.
    fn reach(
        &self,
        pair: u32,
        (address, length, key): (u64, u32, u32),
        has_right: fn(Access) -> bool,
    ) -> Result<*mut u8, &'static str> {
        let allows = |Registered { domain, range, access }: &Registered| {
            let fits = range.start <= address && address.saturating_add(length.into()) <= range.end;
            fits && *domain == self.pairs[&pair].domain && has_right(*access)
        };
        let is_allowed = length == 0 || self.registrations.get(&key).is_some_and(allows);
        is_allowed.then_some(address as *mut u8).ok_or("a key does not allow the access")
    }

    fn execute(&mut self, pair: u32, work: Work) -> Result<(), &'static str> {
        let Work { operation, address, length, key } = work;
        let is_connected = |remote: &u32| self.pairs.get(remote).is_some_and(|it| it.remote == Some(pair));
        let remote = self.pairs[&pair].remote.filter(is_connected).ok_or("the other end does not answer")?;
        let (ours, is_writable) = ((address, length, key), |it: Access| it.local_write || it.remote_write);
        let (from, to) = match operation {
            Operation::Read(address, key) => (
                self.reach(remote, (address, length, key), |access| access.remote_read)?,
                self.reach(pair, ours, is_writable)?,
            ),
            Operation::Write(address, key) => (
                self.reach(pair, ours, |_| true)?,
                self.reach(remote, (address, length, key), |access| access.remote_write)?,
            ),
            Operation::Send(word) => {
                let receive =
                    self.pair(remote).receives.pop_front().filter(|&(_, _, room, _)| room >= length);
                let (id, address, _, key) = receive.ok_or("the other end has no room for the send")?;
                let ends = (
                    self.reach(pair, ours, |_| true)?,
                    self.reach(remote, (address, length, key), is_writable)?,
                );
                self.pair(remote).completions.push_back(Completion { id, length, word });
                ends
            }
        };
        if length > 0 {
            // SAFETY: both ranges are registered, and whoever registered them vouches for them.
            unsafe { from.copy_to(to, length as usize) };
        }
        Ok(())
    }

    /// Runs the oldest chain of each queue pair, and returns whether there was any.
    fn step(&mut self, signal: &Flag) -> bool {
        let has_work = |pair: &Pair| !self.is_held && pair.failure.is_none() && !pair.chains.is_empty();
        let busy: Vec<_> =
            self.pairs.iter().filter(|(_, pair)| has_work(pair)).map(|(&number, _)| number).collect();
        let news = |pair: &Pair| pair.completions.len() + usize::from(pair.failure.is_some());
        let before: Vec<_> = self.pairs.values().map(news).collect();
        for &number in &busy {
            let Some((id, chain)) = self.pair(number).chains.pop_front() else { continue };
            match chain.into_iter().try_for_each(|work| self.execute(number, work)) {
                Ok(()) => self.pair(number).completions.push_back(Completion { id, length: 0, word: 0 }),
                Err(cause) => self.pair(number).failure = Some(cause),
            }
        }
        for (pair, before) in self.pairs.values_mut().zip(before) {
            if news(pair) > before && std::mem::take(&mut pair.is_armed) {
                signal.set();
            }
        }
        !busy.is_empty()
    }

    fn run_while_awaited(&mut self, signal: &Flag) {
        while self.pairs.values().any(|pair| pair.is_armed) && self.step(signal) {}
    }
}

/// Clones are the same NIC.
#[derive(Clone)]
pub(crate) struct FakeNic {
    state: Arc<Mutex<State>>,
    signal: Arc<Flag>,
}

impl FakeNic {
    pub(crate) fn new() -> Self {
        Self { state: Arc::default(), signal: Arc::new(Flag::new().unwrap()) }
    }

    /// While it is held, posted work does not run.
    pub(crate) fn hold(&self, is_held: bool) {
        self.state.lock().is_held = is_held;
    }

    pub(crate) fn refuse_registrations(&self) {
        self.state.lock().refuses_registrations = true;
    }

    pub(crate) fn registrations(&self) -> usize {
        self.state.lock().registrations.len()
    }

    /// How many of the reads and writes that were posted have not run.
    pub(crate) fn unfinished_copies(&self) -> usize {
        let state = self.state.lock();
        let posted = state.pairs.values().flat_map(|pair| &pair.chains).flat_map(|(_, chain)| chain);
        posted.filter(|work| !matches!(work.operation, Operation::Send(_))).count()
    }
}

impl AsFd for FakeNic {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.signal.as_fd()
    }
}

impl Nic for FakeNic {
    fn limits(&self, _port: u8, _: &MayBlock) -> Result<Limits> {
        Ok(Limits { lid: 0, mtu: 5, max_message: 1 << 30, max_depth: 256, max_reads: 16 })
    }

    fn create_domain(&self, _: &MayBlock) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(FakeDomain(self.clone(), self.state.lock().fresh_number())))
    }

    fn take_events(&self) {
        self.signal.clear();
    }
}

/// Each of these three has its NIC and its number.
struct FakeDomain(FakeNic, u32);
struct FakeRegistration(FakeNic, u32);
struct FakeQueuePair(FakeNic, u32);

impl Domain for FakeDomain {
    unsafe fn register(
        &self,
        range: &Range<u64>,
        dma_buf: Option<(BorrowedFd<'_>, u64)>,
        access: Access,
        _: &MayBlock,
    ) -> Result<Registration> {
        let mut state = self.0.state.lock();
        if state.refuses_registrations || dma_buf.is_some() {
            return Err(failed("the memory cannot be registered"));
        }
        let key = state.fresh_number();
        state.registrations.insert(key, Registered { domain: self.1, range: range.clone(), access });
        Ok(Registration {
            local_key: key,
            remote_key: key,
            _handle: Box::new(FakeRegistration(self.0.clone(), key)),
        })
    }

    fn create_queue_pair(
        &self,
        _port: u8,
        sends: u32,
        receives: u32,
        _: &MayBlock,
    ) -> Result<Box<dyn QueuePair>> {
        let mut state = self.0.state.lock();
        let (number, depths) = (state.fresh_number(), [sends as usize, receives as usize]);
        state.pairs.insert(number, Pair { domain: self.1, depths, ..Pair::default() });
        Ok(Box::new(FakeQueuePair(self.0.clone(), number)))
    }
}

impl Drop for FakeRegistration {
    fn drop(&mut self) {
        self.0.state.lock().registrations.remove(&self.1);
    }
}

impl QueuePair for FakeQueuePair {
    fn number(&self) -> u32 {
        self.1
    }

    fn connect(&mut self, to: &Destination, _: &MayBlock) -> Result<()> {
        self.0.state.lock().pair(self.1).remote = Some(to.number);
        Ok(())
    }

    unsafe fn post(&mut self, id: u64, chain: &[Work]) -> Result<()> {
        let mut state = self.0.state.lock();
        let pair = state.pair(self.1);
        let queued: usize = pair.chains.iter().map(|(_, chain)| chain.len()).sum();
        if pair.remote.is_none() || queued + chain.len() > pair.depths[0] {
            return Err(failed("the queue pair is full, or is not connected"));
        }
        pair.chains.push_back((id, chain.to_vec()));
        state.run_while_awaited(&self.0.signal);
        Ok(())
    }

    unsafe fn post_receive(&mut self, id: u64, address: u64, length: u32, key: u32) -> Result<()> {
        let mut state = self.0.state.lock();
        let pair = state.pair(self.1);
        if pair.receives.len() == pair.depths[1] {
            return Err(failed("the queue of receives is full"));
        }
        pair.receives.push_back((id, address, length, key));
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Completion>> {
        let mut state = self.0.state.lock();
        if let Some(completion) = state.pair(self.1).completions.pop_front() {
            return Ok(Some(completion));
        }
        let failure = state.pair(self.1).failure;
        state.step(&self.0.signal);
        failure.map_or(Ok(None), |cause| Err(failed(cause)))
    }

    fn arm(&mut self) -> Result<()> {
        let mut state = self.0.state.lock();
        state.pair(self.1).is_armed = true;
        state.run_while_awaited(&self.0.signal);
        Ok(())
    }
}

impl Drop for FakeQueuePair {
    fn drop(&mut self) {
        self.0.state.lock().pairs.remove(&self.1);
    }
}
