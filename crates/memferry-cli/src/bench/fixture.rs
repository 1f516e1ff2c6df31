//! What one process holds for one case.

use anyhow::{Context, Result};
use memferry::{Access, RawBuffer, Region, Worker};

use super::case::{Case, Test};
use super::memory::Area;

pub(super) struct Fixture {
    pub(super) case: Case,
    /// For a get or put, the one area that this process has.
    pub(super) pool: Option<Region<RawBuffer>>,
    source: Option<Area>,
    pub(super) destination: Option<Area>,
}

impl Fixture {
    pub(super) fn new(worker: &Worker, case: Case, leads: bool, seed: u64) -> Result<Self> {
        let sends_first = leads != (case.test == Test::Get);
        let (kind, both_ways) = (case.memory[usize::from(!sends_first)], case.test == Test::Latency);
        let source = (sends_first || both_ways).then(|| Area::source(&case, kind, seed)).transpose()?;
        let destination = (!sends_first || both_ways).then(|| Area::destination(&case, kind)).transpose()?;
        let mut fixture = Self { case, pool: None, source, destination };
        if case.test.is_batch() {
            let buffer = fixture.source().or_else(|_| fixture.destination())?;
            fixture.pool = Some(worker.register(buffer, Access::ReadWrite)?);
        }
        Ok(fixture)
    }

    pub(super) fn source(&self) -> Result<RawBuffer> {
        // SAFETY: the loops wait for all their requests, and `drop` for the revocation.
        self.source.as_ref().map(|area| unsafe { area.buffer() }).context("this side sends nothing")
    }

    pub(super) fn destination(&self) -> Result<RawBuffer> {
        // SAFETY: the loops wait for all their requests, and `drop` for the revocation.
        self.destination.as_ref().map(|area| unsafe { area.buffer() }).context("this side receives nothing")
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.take() {
            let _ = pool.revoke().wait();
        }
    }
}
