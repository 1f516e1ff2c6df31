//! The channel on which the two processes agree what to do: JSON lines, outside anything that is timed.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::case::Case;
use super::memory::Expectation;

/// Each is answered with a `Result<_, String>`.
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Answered with the follower's worker address.
    Begin {
        cpu: Option<usize>,
    },
    /// Allocates. Answered with the key of the pool, if there is one.
    Prepare {
        case: Case,
        seed: u64,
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

pub(super) struct Control {
    stream: BufReader<File>,
    peer: Option<Child>,
}

impl Control {
    fn on(socket: impl Into<OwnedFd>, peer: Option<Child>) -> Self {
        Self { stream: BufReader::new(socket.into().into()), peer }
    }

    pub(super) fn spawn_peer() -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        let peer = command.arg("bench-peer").stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn();
        Ok(Self::on(ours, Some(peer.context("cannot start the peer process")?)))
    }

    pub(super) fn of_parent() -> Result<Self> {
        Ok(Self::on(std::io::stdin().as_fd().try_clone_to_owned()?, None))
    }

    pub(super) fn accept(address: &str) -> Result<Self> {
        let listener = TcpListener::bind(&loopback(address)?[..])
            .with_context(|| format!("cannot listen at {address}"))?;
        eprintln!("listening at {}", listener.local_addr()?);
        Ok(Self::on(listener.accept()?.0, None))
    }

    pub(super) fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(&loopback(address)?[..]);
        Ok(Self::on(
            stream.with_context(|| format!("no `memferry bench --listen` answers at {address}"))?,
            None,
        ))
    }

    pub(super) fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(value)? + "\n";
        self.stream.get_mut().write_all(line.as_bytes()).context("the other process has gone")
    }

    /// `None` once the other process has gone.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        if self.stream.read_line(&mut line).unwrap_or(0) == 0 {
            return Ok(None);
        }
        serde_json::from_str(&line)
            .map(Some)
            .context("the other end is not a `memferry bench` of this version")
    }

    pub(super) fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.send(order)?;
        let answer: Result<T, String> = self.receive()?.context("the peer process has gone")?;
        answer.map_err(|error| anyhow!("the peer process: {error}"))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        if let Some(mut peer) = self.peer.take() {
            let _ = rustix::net::shutdown(self.stream.get_ref(), rustix::net::Shutdown::Both);
            let _ = peer.wait();
        }
    }
}

/// The channel is not authenticated, and the only link works within one host.
fn loopback(address: &str) -> Result<Vec<SocketAddr>> {
    let resolved = address.to_socket_addrs().with_context(|| format!("{address} is not a host:port"))?;
    let addresses: Vec<_> = resolved.filter(|address| address.ip().is_loopback()).collect();
    ensure!(
        !addresses.is_empty(),
        "{address} is not a loopback address, and this version connects only processes on one host"
    );
    Ok(addresses)
}
