//! What the engine keeps for each peer.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::Instant;

use rustc_hash::FxHashMap;
use rustix::process::Pid;

use super::RequestKey;
use super::connect::Dial;
use super::grants::Grant;
use super::loans::Loans;
use super::messages::Offer;
use super::outbox::Outgoing;
use crate::link::ShmLink;
use crate::protocol::order::Order;
use crate::protocol::sealed::RegionId;
use crate::protocol::select::VmRights;
use crate::{Endpoint, Error};

/// A connection's index. It is reused, but only after every request, transfer and job on it has finished.
pub(crate) type Peer = usize;

#[derive(Default)]
pub(super) struct PeerProcess {
    pub(super) incarnation: u64,
    pub(super) pid: Option<Pid>,
    /// Readable once it has exited, even if a child of it still holds its socket.
    pub(super) pidfd: Option<OwnedFd>,
    /// What we can do to its heap, and what it can do to ours.
    pub(super) own_vm: VmRights,
    pub(super) peer_vm: VmRights,
}

/// A connection ends when neither side can touch the other's memory any more.
pub(super) struct Ending {
    pub(super) error: Error,
    pub(super) we_let_go: bool,
    pub(super) peer_let_go: bool,
    /// Its socket has closed, but its kernels may still be running.
    pub(super) dying_since: Option<Instant>,
    pub(super) closes: Vec<RequestKey>,
}

pub(super) struct Connection {
    pub(super) endpoint: Endpoint,
    /// One of these two is set, unless the dial failed.
    pub(super) dial: Option<Dial>,
    pub(super) link: Option<ShmLink>,
    pub(super) process: PeerProcess,
    pub(super) ending: Option<Ending>,
    pub(super) said_goodbye: bool,
    /// It was given a handle to GPU memory of ours.
    pub(super) may_use_our_gpu: bool,

    pub(super) outbox: VecDeque<Outgoing>,
    /// Our sends whose payload it may read.
    pub(super) offers: FxHashMap<u64, Offer>,
    pub(super) loans: Loans,
    /// Its regions that we opened.
    pub(super) grants: FxHashMap<RegionId, Grant>,
    pub(super) order: Order<RequestKey>,
    /// `advance_order` is on the stack.
    pub(super) advancing: bool,
    /// Our jobs that it asked for, by its numbers for them.
    pub(super) assists: FxHashMap<u64, u64>,
}

impl Connection {
    pub(super) fn new(endpoint: Endpoint) -> Self {
        Self {
            endpoint,
            dial: None,
            link: None,
            process: PeerProcess::default(),
            ending: None,
            said_goodbye: false,
            may_use_our_gpu: false,
            outbox: VecDeque::new(),
            offers: FxHashMap::default(),
            loans: Loans::default(),
            grants: FxHashMap::default(),
            order: Order::new(),
            advancing: false,
            assists: FxHashMap::default(),
        }
    }
}
