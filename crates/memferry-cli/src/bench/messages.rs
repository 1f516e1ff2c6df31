//! The timed loops of `latency` and `stream`, for both processes.

use std::collections::VecDeque;

use memferry::{Endpoint, Error, Filter, Outcome, Path, RawBuffer, Request, Worker};

/// As in `ucx_perftest -t tag_bw`, which also uses one buffer for all of them.
pub(super) const WINDOW: u64 = 32;

const DATA: u64 = 1;
const ROUND_OVER: u64 = 2;

pub(super) struct Player<'a> {
    pub(super) worker: &'a Worker,
    pub(super) peer: &'a Endpoint,
}

impl Player<'_> {
    /// A receive that names its sender fails if that dies.
    fn tagged(&self, tag: u64) -> Filter<'_> {
        Filter::tag(tag).peer(self.peer)
    }

    pub(super) fn ping(
        &self,
        source: RawBuffer,
        destination: RawBuffer,
        round_trips: u64,
    ) -> Result<Path, Error> {
        let mut path = Path::Inline;
        for _ in 0..round_trips {
            path = self.peer.send(source, DATA).wait()?.path;
            self.worker.recv(destination, self.tagged(DATA)).wait()?;
        }
        Ok(path)
    }

    pub(super) fn pong(
        &self,
        source: RawBuffer,
        destination: RawBuffer,
        round_trips: u64,
    ) -> Result<(), Error> {
        for _ in 0..round_trips {
            self.worker.recv(destination, self.tagged(DATA)).wait()?;
            self.peer.send(source, DATA).wait()?;
        }
        Ok(())
    }

    /// Returns when the peer has received them all.
    pub(super) fn pour(&self, source: RawBuffer, messages: u64) -> Result<Path, Error> {
        let last = windowed(messages, || self.peer.send(source, DATA))?;
        self.worker.recv(Vec::<u8>::new(), self.tagged(ROUND_OVER)).wait()?;
        Ok(last.map_or(Path::Inline, |done| done.path))
    }

    pub(super) fn drain(&self, destination: RawBuffer, messages: u64) -> Result<(), Error> {
        windowed(messages, || self.worker.recv(destination, self.tagged(DATA)))?;
        self.peer.send(&b""[..], ROUND_OVER).wait()?;
        Ok(())
    }
}

/// Even after a failure it waits for every request, because they do not own their memory.
fn windowed<T: Outcome>(count: u64, mut start: impl FnMut() -> Request<T>) -> Result<Option<T>, Error> {
    let mut window: VecDeque<_> = (0..count.min(WINDOW)).map(|_| start()).collect();
    let (mut left, mut last) = (count - window.len() as u64, Ok(None));
    while let Some(oldest) = window.pop_front() {
        let result = oldest.wait();
        last = last.and(result.map(Some));
        if left > 0 && last.is_ok() {
            window.push_back(start());
            left -= 1;
        }
    }
    Ok(last?)
}
