//! The connections that wait for a blocking thread before they can have their link.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use rustc_hash::FxHashMap;

use super::acceptor::{Caller, Hello};
use super::handshake::Sockets;
use crate::cx::Cx;
use crate::device::GPU_THREAD;
use crate::device::cuda::fabric;
use crate::error::Result;
use crate::events::{Event, Pending};
use crate::link::{LinkMemory, ShmLink};
use crate::peer_id::PeerIndex;
use crate::protocol::handshake::WorkerInfo;
use crate::protocol::signal::Signal;
use crate::sys::blocking::MAPPING_THREAD;
use crate::sys::socket::Socket;

/// The memory of a new link, and the descriptor to pass to its caller.
pub(super) type NewMemory = Result<(LinkMemory, OwnedFd)>;

/// The callers on this host that wait for their answer. A caller may send as soon as it is welcomed, so the link's memory
/// is mapped first.
#[derive(Default)]
pub(super) struct WaitingCallers {
    /// Oldest first.
    callers: VecDeque<(Caller, Hello)>,
    /// Only the oldest caller's memory is being made, so that a crowd of them takes no extra descriptors.
    memory: Option<Pending<NewMemory>>,
}

impl WaitingCallers {
    /// `Event::LinkMemoryCreated` follows when it is this caller's turn.
    pub(super) fn push(&mut self, caller: Caller, hello: Hello, cx: &mut Cx) {
        self.callers.push_back((caller, hello));
        self.create_next_memory(cx);
    }

    /// [`create_next_memory`](Self::create_next_memory) must follow.
    pub(super) fn pop(&mut self) -> Option<(Caller, Hello, NewMemory)> {
        let memory = self.memory.take()?.take()?;
        self.callers.pop_front().map(|(caller, hello)| (caller, hello, memory))
    }

    pub(super) fn create_next_memory(&mut self, cx: &mut Cx) {
        if self.memory.is_none() && !self.callers.is_empty() {
            self.memory =
                Some(cx.events.run_blocking(&MAPPING_THREAD, Event::LinkMemoryCreated, LinkMemory::create));
        }
    }

    pub(super) fn drop_all(&mut self) {
        self.callers.clear();
    }
}

enum Preparation {
    /// We have been welcomed on this socket, and the link's memory is being mapped.
    Mapping(Socket, Pending<Result<LinkMemory>>),
    /// Our GPUs' NVLink domains are being examined.
    Examining(Box<Sockets>),
}

/// The connections whose handshake is over. `Event::LinkPrepared` follows for each.
#[derive(Default)]
pub(super) struct Preparations(FxHashMap<PeerIndex, (Preparation, WorkerInfo)>);

impl Preparations {
    pub(super) fn map_link(
        &mut self,
        peer: PeerIndex,
        socket: Socket,
        file: OwnedFd,
        info: WorkerInfo,
        cx: &mut Cx,
    ) {
        let prepared = Event::LinkPrepared(cx.links[peer].id);
        let memory = cx
            .events
            .run_blocking(&MAPPING_THREAD, prepared, move |may_block| LinkMemory::map(&file, may_block));
        self.0.insert(peer, (Preparation::Mapping(socket, memory), info));
    }

    pub(super) fn examine_fabric(
        &mut self,
        peer: PeerIndex,
        sockets: Sockets,
        info: WorkerInfo,
        cx: &mut Cx,
    ) {
        cx.events.run_blocking(&GPU_THREAD, Event::LinkPrepared(cx.links[peer].id), fabric::examine_all);
        self.0.insert(peer, (Preparation::Examining(Box::new(sockets)), info));
    }

    /// Ends a connection's preparation, finished or not, and returns the sockets for its link. If the memory is not
    /// mapped there can be no link, and the peer is sent a goodbye, so that it does not take this for our death.
    pub(super) fn take(&mut self, peer: PeerIndex) -> Result<Option<(Sockets, WorkerInfo)>> {
        match self.0.remove(&peer) {
            None => Ok(None),
            Some((Preparation::Examining(sockets), info)) => Ok(Some((*sockets, info))),
            Some((Preparation::Mapping(socket, memory), info)) => match memory.take() {
                Some(Ok(memory)) => Ok(Some((Sockets::Shm(ShmLink::new(memory, socket, true)), info))),
                unmapped => {
                    let _ = socket.send(&Signal::Goodbye.encode(), None);
                    unmapped.transpose().map(|_| None)
                }
            },
        }
    }
}
