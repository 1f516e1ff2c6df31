//! The `TCPStore` that torchrun's agent keeps for its workers. A request is a byte for its kind and then its arguments.
//! Strings follow their length, and numbers are in the host's byte order.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result};

use super::MAX_ADDRESS;
use crate::check::launcher::variable;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3c85_f7ce;

/// Whether the agent keeps a store. If not, nothing listens at `MASTER_PORT` until the application's rank 0 starts one.
pub(super) fn has_store() -> bool {
    variable("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True")
}

pub(super) fn broadcast(address: Option<String>) -> Result<String> {
    let host = variable("MASTER_ADDR").context("MASTER_ADDR is not set")?;
    let port: u16 =
        variable("MASTER_PORT").and_then(|port| port.parse().ok()).context("MASTER_PORT is no port")?;
    exchange((&host, port), address).context("the store at MASTER_ADDR does not answer")
}

fn exchange(store: (&str, u16), address: Option<String>) -> Result<String> {
    let string = |text: &str| [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat();
    // The store outlives a restart of the workers.
    let key =
        string(&format!("/memferry/check/{}", variable("TORCHELASTIC_RESTART_COUNT").unwrap_or_default()));
    let mut socket = TcpStream::connect(store)?;
    socket.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
    if let Some(address) = &address {
        socket.write_all(&[&[SET][..], &key, &string(address)].concat())?;
    }
    let key_count = 1u64.to_ne_bytes();
    socket.write_all(&[&[WAIT][..], &key_count, &key].concat())?;
    socket.read_exact(&mut [0])?;

    socket.write_all(&[&[GET][..], &key].concat())?;
    let (mut length, mut address) = ([0; 8], String::new());
    socket.read_exact(&mut length)?;
    socket.take(u64::from_ne_bytes(length).min(MAX_ADDRESS)).read_to_string(&mut address)?;
    Ok(address)
}
