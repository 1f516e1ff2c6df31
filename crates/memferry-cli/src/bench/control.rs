//! The connection between the two processes, and how they agree what to do: in JSON, outside anything that is timed.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use memferry::{Endpoint, Event, Filter, Worker};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::memory::Expectation;
use crate::Installation;
use crate::link::{Link, local_worker, settings};
use crate::memory_kind::name;

/// The tags of an order's length and of its text. `messages` has the others.
const LENGTH: u64 = 100;
const TEXT: u64 = 101;

/// Each is answered with a `Result<_, String>`.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Pin {
        cpu: Option<usize>,
    },
    /// Allocates. Answered with the key of the pool, if there is one, as it comes with the leader's.
    Prepare {
        case: Case,
        seed: u64,
        key: Option<Vec<u8>>,
    },
    Poison,
    /// Answered at once; then it takes its part in this many rounds of messages.
    Play {
        rounds: u64,
        messages: u64,
    },
    /// Answered with whether the destination is as expected.
    Check(Expectation),
}

/// A peer that we started. It has a socket for orders, so that it makes no call of memferry's during a get or put.
struct Sideline {
    stream: BufReader<UnixStream>,
    child: Option<Child>,
}

pub(super) struct Control {
    pub(super) peer: Endpoint,
    /// Dropped before the sideline, whose drop waits for the peer, which may be waiting for a message.
    pub(super) worker: Worker,
    sideline: Option<Sideline>,
    /// How long it took to connect.
    pub(super) connecting: Duration,
}

fn first_to_join(worker: &Worker) -> Endpoint {
    loop {
        match worker.events().into_iter().next() {
            Some(Event::Joined(peer)) => return peer,
            _ => worker.wait(None),
        };
    }
}

impl Control {
    pub(super) fn spawn_peer(installation: &Installation, link: Option<Link>) -> Result<Self> {
        let (worker, (ours, theirs)) = (local_worker(link)?, UnixStream::pair()?);
        let mut command = Command::new(&installation.program);
        command
            .args(&installation.arguments)
            .arg("bench-peer")
            .args(link.map(|link| format!("--link={}", name(&link))));
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn();
        drop(command);
        Self::pair_up(worker, ours, Some(child.context("cannot start the peer process")?))
    }

    pub(super) fn of_parent(link: Option<Link>) -> Result<Self> {
        Self::pair_up(local_worker(link)?, std::io::stdin().as_fd().try_clone_to_owned()?.into(), None)
    }

    fn pair_up(worker: Worker, stream: UnixStream, child: Option<Child>) -> Result<Self> {
        let mut sideline = Sideline { stream: BufReader::new(stream), child };
        sideline.send(serde_json::to_vec(worker.address())?)?;
        let address: Vec<u8> =
            serde_json::from_slice(&sideline.receive().context("the other process has gone")?)?;
        let began = Instant::now();
        let peer = worker.connect(address)?;
        peer.flush().wait()?;
        Ok(Self { peer, worker, sideline: Some(sideline), connecting: began.elapsed() })
    }

    pub(super) fn accept(link: Option<Link>, address: &str) -> Result<Self> {
        let worker = settings(link).build()?;
        let listener = worker.listen(address)?;
        eprintln!("listening at {}", listener.local_address());
        Ok(Self { peer: first_to_join(&worker), worker, sideline: None, connecting: Duration::ZERO })
    }

    pub(super) fn connect(link: Option<Link>, address: &str) -> Result<Self> {
        let worker = settings(link).build()?;
        let began = Instant::now();
        let connected = worker.connect(address).and_then(|peer| Ok(peer.flush().wait().map(|_| peer)?));
        let with_link = link.map(|link| format!(" with --link {}", name(&link))).unwrap_or_default();
        let peer = connected.with_context(|| format!("cannot connect{with_link}"))?;
        Ok(Self { peer, worker, sideline: None, connecting: began.elapsed() })
    }

    pub(super) fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(value)?;
        if let Some(sideline) = &mut self.sideline {
            return sideline.send(text);
        }
        self.peer.send(vec![text.len() as u64], LENGTH).wait()?;
        self.peer.send(text, TEXT).wait()?;
        Ok(())
    }

    /// `None` once the other process has gone.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let from_peer = || {
            let tagged = |tag| Filter::tag(tag).peer(&self.peer);
            let length = self.worker.recv(vec![0u64], tagged(LENGTH)).wait().ok()?.buffer[0].min(1 << 30);
            Some(self.worker.recv(vec![0u8; length as usize], tagged(TEXT)).wait().ok()?.buffer)
        };
        let text = self.sideline.as_mut().map_or_else(from_peer, Sideline::receive);
        let value = text.map(|text| serde_json::from_slice(&text)).transpose();
        value.context("the other end is not a `memferry bench` or `perftest` of this version")
    }

    pub(super) fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.send(order)?;
        let answer: Result<T, String> = self.receive()?.context("the peer process has gone")?;
        answer.map_err(|error| anyhow!("the peer process: {error}"))
    }
}

impl Sideline {
    fn send(&mut self, mut line: Vec<u8>) -> Result<()> {
        line.push(b'\n');
        self.stream.get_mut().write_all(&line).context("the other process has gone")
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        let mut line = Vec::new();
        (self.stream.read_until(b'\n', &mut line).ok()? > 0).then_some(line)
    }
}

impl Drop for Sideline {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = self.stream.get_ref().shutdown(std::net::Shutdown::Both);
            let _ = child.wait();
        }
    }
}
