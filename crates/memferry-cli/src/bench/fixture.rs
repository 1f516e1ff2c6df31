//! The buffers and regions that one process holds for one case.

use anyhow::{Context, Result};
use memferry::{Access, RawBuffer, Region, RemoteRegion, Worker};

use super::case::{Case, Test};
use super::memory::GuardedBuffer;

pub(super) struct Fixture {
    pub(super) case: Case,
    /// The registered buffer of a one-sided case: the destination if this side has one, and otherwise the
    /// source.
    pub(super) pool: Option<Region<RawBuffer>>,
    pub(super) theirs: Option<RemoteRegion>,
    pub(super) source: Option<GuardedBuffer>,
    pub(super) destination: Option<GuardedBuffer>,
}

impl Fixture {
    pub(super) fn new(worker: &Worker, case: Case, leads: bool, seed: u64) -> Result<Self> {
        let sends_first = leads != case.is_pulled();
        let (kind, both_ways) = (case.memory[usize::from(!sends_first)], case.test == Test::Latency);
        let source =
            (sends_first || both_ways).then(|| GuardedBuffer::source(&case, kind, seed)).transpose()?;
        let destination =
            (!sends_first || both_ways).then(|| GuardedBuffer::destination(&case, kind)).transpose()?;
        let mut fixture = Self { case, pool: None, theirs: None, source, destination };
        if case.test.is_batch() || case.means.is_one_sided() {
            let buffer = fixture.destination().or_else(|_| fixture.source())?;
            fixture.pool = Some(worker.register(buffer, Access::ReadWrite)?);
        }
        Ok(fixture)
    }

    pub(super) fn key(&self) -> Option<Vec<u8>> {
        self.pool.as_ref().map(|pool| pool.key().to_vec())
    }

    pub(super) fn pools(&self) -> Result<(&Region<RawBuffer>, &RemoteRegion)> {
        self.pool.as_ref().zip(self.theirs.as_ref()).context("there is no pool")
    }

    pub(super) fn source(&self) -> Result<RawBuffer> {
        // SAFETY: the loops wait for all their requests, and `drop` for the revocation.
        self.source.as_ref().map(|guarded| unsafe { guarded.buffer() }).context("this side sends nothing")
    }

    pub(super) fn destination(&self) -> Result<RawBuffer> {
        // SAFETY: the loops wait for all their requests, and `drop` for the revocation.
        self.destination
            .as_ref()
            .map(|guarded| unsafe { guarded.buffer() })
            .context("this side receives nothing")
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.take() {
            let _ = pool.revoke().wait();
        }
    }
}
