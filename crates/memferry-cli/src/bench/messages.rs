//! The timed loops of `latency` and `stream`, for both processes.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, channel};

use anyhow::{Context, Result};
use memferry::{
    Atomic, Done, Endpoint, Error, Filter, Message, Outcome, Path, RawBuffer, Received, Request, Word, Worker,
};

use super::case::{Case, Means, Test};
use super::control::Control;
use super::fixture::Fixture;
use super::memory::POISON;

const DATA: u64 = 1;
const ROUND_OVER: u64 = 2;
const NEVER_SENT: u64 = 3;

pub(super) struct MessageLoop<'a> {
    worker: &'a Worker,
    peer: &'a Endpoint,
    fixture: &'a Fixture,
    case: Case,
    active_messages: Option<Receiver<Message>>,
    /// A receive that never matches, and fails when the peer dies. Loops that poll without a request check it.
    liveness_receive: Option<Request<Received<Vec<u8>>>>,
}

impl<'a> MessageLoop<'a> {
    pub(super) fn new(Control { worker, peer, .. }: &'a Control, fixture: &'a Fixture) -> Self {
        let case = fixture.case;
        let active_messages = (case.means == Means::Active).then(|| {
            let (sender, receiver) = channel();
            worker.set_handler(DATA, move |message| drop(sender.send(message)));
            receiver
        });
        let liveness_receive = matches!(case.means, Means::Active | Means::Put)
            .then(|| worker.recv(Vec::new(), Filter::tag(NEVER_SENT).peer(peer)));
        Self { worker, peer, fixture, case, active_messages, liveness_receive }
    }

    /// In a put ping-pong, the receiver detects a put by polling its last byte. This resets that byte before
    /// the next put can come.
    pub(super) fn poison_last_byte(&self) -> Result<()> {
        if (self.case.test, self.case.means) == (Test::Latency, Means::Put) {
            self.fixture.pools()?.0.write(0, self.case.size - 1, &[POISON])?;
        }
        Ok(())
    }

    /// Runs the leader's side of one round. A `Stream` round ends when the peer has received all of it.
    pub(super) fn lead(&self, messages: u64, mut tick: impl FnMut() -> Result<()>) -> Result<Path> {
        let (peer, fixture, mut path) = (self.peer, self.fixture, Path::Inline);
        if self.case.test == Test::Latency {
            let (source, destination) = (fixture.source()?, fixture.destination()?);
            for _ in 0..messages {
                self.poison_last_byte()?;
                path = self.send(source).wait()?.path;
                self.receive(destination)?;
                tick()?;
            }
            return Ok(path);
        }
        let path = match self.case.means {
            Means::Get => {
                let (destination, theirs) = (fixture.destination()?, fixture.pools()?.1);
                self.windowed(messages, tick, || peer.get_into(destination, theirs, None), |done| done.path)?
            }
            means if means.is_atomic() => return self.update(messages, tick),
            Means::Tag => {
                let source = fixture.source()?;
                self.windowed(messages, tick, || peer.send(source, DATA), |done| done.path)?
            }
            _ => {
                let source = fixture.source()?;
                self.windowed(messages, tick, || self.send(source), |done| done.path)?
            }
        };
        if !self.case.means.is_one_sided() {
            self.worker.recv(Vec::<u8>::new(), self.tagged(ROUND_OVER)).wait()?;
        }
        Ok(path)
    }

    pub(super) fn follow(&self, messages: u64) -> Result<()> {
        if self.case.test == Test::Latency {
            let (source, destination) = (self.fixture.source()?, self.fixture.destination()?);
            for left in (0..messages).rev() {
                self.receive(destination)?;
                if left > 0 {
                    self.poison_last_byte()?;
                }
                self.send(source).wait()?;
            }
        } else if !self.case.means.is_one_sided() {
            let (destination, tick) = (self.fixture.destination()?, || Ok(()));
            let (worker, peer, filter) = (self.worker, self.peer, self.tagged(DATA));
            match self.case.means {
                Means::Bytes => {
                    self.windowed(messages, tick, || peer.read_exact(destination), |done| done.path)
                }
                Means::Active => {
                    self.windowed(messages, tick, || self.receive_active(destination), |got| got.path)
                }
                _ => self.windowed(messages, tick, || worker.recv(destination, filter), |got| got.path),
            }?;
            self.peer.send(&b""[..], ROUND_OVER).wait()?;
        }
        Ok(())
    }

    /// A filter that names the peer, so that the receive fails if the peer dies.
    fn tagged(&self, tag: u64) -> Filter<'_> {
        Filter::tag(tag).peer(self.peer)
    }

    #[inline(always)]
    fn send(&self, source: RawBuffer) -> Request<Done<RawBuffer>> {
        match (self.case.means, &self.fixture.theirs) {
            (Means::SynchronousTag, _) => self.peer.send_sync(source, DATA),
            (Means::Active, _) => self.peer.send_active(source, DATA, &[]),
            (Means::Bytes, _) => self.peer.write(source),
            (Means::Put, Some(theirs)) => self.peer.put_from(source, theirs, None),
            _ => self.peer.send(source, DATA),
        }
    }

    #[inline(always)]
    fn receive(&self, destination: RawBuffer) -> Result<()> {
        match self.case.means {
            Means::Active => _ = self.receive_active(destination).wait()?,
            Means::Bytes => _ = self.peer.read_exact(destination).wait()?,
            Means::Put => {
                let (ours, mut last) = (self.fixture.pools()?.0, [POISON]);
                while ours.read(0, self.case.size - 1, &mut last).map(|()| last == [POISON])? {
                    self.progress()?;
                }
            }
            _ => _ = self.worker.recv(destination, self.tagged(DATA)).wait()?,
        }
        Ok(())
    }

    fn receive_active(&self, destination: RawBuffer) -> Request<Received<RawBuffer>> {
        loop {
            match self.active_messages.as_ref().and_then(|arrivals| arrivals.try_recv().ok()) {
                Some(message) => return message.recv(destination),
                // The peer is gone, so this receive fails with the reason.
                None if self.progress().is_err() => {
                    return self.worker.recv(destination, self.tagged(NEVER_SENT));
                }
                None => {}
            }
        }
    }

    fn progress(&self) -> Result<()> {
        anyhow::ensure!(
            !self.liveness_receive.as_ref().is_some_and(Request::peek),
            "the peer process has gone"
        );
        self.worker.progress();
        Ok(())
    }

    /// Runs `count` atomics. The first turns the poisoned remote word into the source's first word, which the
    /// check expects.
    fn update(&self, count: u64, tick: impl FnMut() -> Result<()>) -> Result<Path> {
        let word = self.fixture.source.as_ref().context("this side sends nothing")?.first_word()?;
        if self.case.size == 4 {
            let (poison, new) = (u32::from_ne_bytes([POISON; 4]), u32::from_ne_bytes(word.as_chunks().0[0]));
            self.repeat([poison, new, new.wrapping_sub(poison)], count, tick)
        } else {
            let (poison, new) = (u64::from_ne_bytes([POISON; 8]), u64::from_ne_bytes(word));
            self.repeat([poison, new, new.wrapping_sub(poison)], count, tick)
        }
    }

    fn repeat<W: Word>(
        &self,
        [expected, new, difference]: [W; 3],
        count: u64,
        tick: impl FnMut() -> Result<()>,
    ) -> Result<Path> {
        let atomic = match self.case.means {
            Means::Add => Atomic::Add(difference),
            Means::Swap => Atomic::Swap(new),
            _ => Atomic::CompareSwap { expected, new },
        };
        let theirs = self.fixture.pools()?.1;
        self.windowed(count, tick, || self.peer.atomic(theirs, atomic), |fetched| fetched.path)
    }

    /// Runs `count` requests with up to `window` in flight. Even after a failure it waits for every request,
    /// because they do not own their memory.
    #[inline(never)]
    fn windowed<T: Outcome>(
        &self,
        count: u64,
        mut tick: impl FnMut() -> Result<()>,
        mut start: impl FnMut() -> Request<T>,
        path_of: impl Fn(&T) -> Path,
    ) -> Result<Path> {
        let (mut window, mut path) = (VecDeque::new(), Path::Inline);
        let mut run = || {
            for left in (0..count).rev() {
                let request = start();
                if window.is_empty() && request.peek() {
                    path = path_of(&request.wait().map_err(Error::from)?);
                    tick()?;
                    continue;
                }
                window.push_back(request);
                if left == 0 || window.len() as u64 >= self.case.window {
                    while let Some(oldest) = window.pop_front() {
                        path = path_of(&oldest.wait().map_err(Error::from)?);
                        tick()?;
                        if left > 0 && !window.front().is_some_and(Request::peek) {
                            break;
                        }
                    }
                }
            }
            Ok(())
        };
        let outcome: Result<()> = run();
        window.into_iter().for_each(|request| drop(request.wait()));
        outcome.map(|()| path)
    }
}

impl Drop for MessageLoop<'_> {
    fn drop(&mut self) {
        self.liveness_receive.iter().for_each(Request::cancel);
    }
}
