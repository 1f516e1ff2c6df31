//! The control messages that libucp sends to the libucp of a peer. Programs never see them.
//!
//! Variants and fields are encoded by position, so their order is part of the wire format.

use std::net::SocketAddr;

use memferry::{Endpoint, Memory};
use serde::{Deserialize, Serialize};

use crate::memory::buffer::Payload;
use crate::state::listeners::Cookie;
use crate::state::work::Work;

/// The core's active-message id for these messages. No id of the program's maps to it.
pub(super) const CONTROL_ID: u64 = u64::MAX;

#[derive(Serialize, Deserialize)]
pub(super) enum Control {
    Handshake(Handshake),
    /// The sender, which has this address, has begun to use the connection.
    Introduction {
        address: Vec<u8>,
    },
    /// The sender is short of file descriptors, and asks the receiver to let go of the connection if that is idle.
    Crowded,
    /// The sender's program has closed the last of its endpoints to the receiver.
    ClosedAll,
}

/// The messages by which a client is accepted.
#[derive(Serialize, Deserialize)]
pub(super) enum Handshake {
    Hello(Hello),
    Accepted,
    Rejected,
    Redirect { port: u16, cookie: Cookie },
    Arrived { cookie: Cookie },
}

/// Both addresses are as the client sees them.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) client: SocketAddr,
    pub(super) server: SocketAddr,
    pub(super) client_id: Option<u64>,
    pub(super) handles_errors: bool,
}

pub(super) fn send(connection: &Endpoint, control: &Control) -> Work {
    let header = postcard::to_stdvec(control).unwrap_or_default();
    let nothing = Payload::Direct(Memory::host(std::ptr::null(), 0));
    Work::Send(connection.send_active(nothing, CONTROL_ID, &header))
}
