//! Links for unit tests, made without a handshake, and a peer that the test plays by hand.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use memferry_testkit::wait_for;

use super::{Incoming, LinkMemory, Links, Medium, NewLane, PeerLink, ShmLink, TcpChannel, TcpLink, Tls};
use crate::events::Events;
use crate::memory::Mapped;
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::frame::{Body, Frame};
use crate::protocol::handshake::{Features, ProcessInfo, WorkerInfo, Writer};
use crate::protocol::placement::{Distance, Placement, Site, Switches};
use crate::protocol::sealed::WorkerLocation;
use crate::sys::blocking::MayBlock;
use crate::sys::memfd::Mapping;
use crate::sys::poll::{Flag, Poller};
use crate::sys::random;
use crate::sys::socket::Socket;

/// The `receive_budget` of the peers that tests play.
pub(crate) const PEERS_BUDGET: u64 = 4 << 10;

/// Both ends of a link in shared memory. What one writes, the other can read at once.
pub(crate) fn shm_links() -> [ShmLink; 2] {
    let (memory, file) = LinkMemory::create(&MayBlock::OUTSIDE_LOCK).unwrap();
    let connectors_memory = LinkMemory::map(&file, &MayBlock::OUTSIDE_LOCK).unwrap();
    let (socket, connectors_socket) = Socket::pair().unwrap();
    [ShmLink::new(memory, socket, false), ShmLink::new(connectors_memory, connectors_socket, true)]
}

pub(super) fn zeroed_page() -> Arc<Mapped> {
    Arc::new(Mapped::new(Mapping::zeroed("test", 4096, &MayBlock::OUTSIDE_LOCK).unwrap()))
}

/// Both ends of a TCP connection on loopback.
pub(crate) fn tcp_sockets() -> [Socket; 2] {
    let listener = Socket::listen_tcp(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))).unwrap();
    let caller = Socket::dial_tcp(listener.local_address().unwrap()).unwrap();
    [wait_for(|| listener.accept().unwrap()), caller]
}

/// The same, with a TLS session if `encrypts`.
pub(crate) fn tcp_channels(encrypts: bool) -> [TcpChannel; 2] {
    let mut channels = tcp_sockets().map(TcpChannel::new);
    if encrypts {
        let mut sessions = [Writer::Listener, Writer::Caller].map(|side| Tls::new(side).unwrap());
        let mut is_ready = |side: usize| sessions[side].binding(&channels[side].socket).is_ok();
        wait_for(|| (is_ready(0) & is_ready(1)).then_some(()));
        channels.iter_mut().zip(sessions).for_each(|(channel, tls)| channel.tls = Some(Box::new(tls)));
    }
    channels
}

/// Both ends of a link over TCP on loopback, with four lanes.
pub(crate) fn tcp_links(encrypts: bool) -> [TcpLink; 2] {
    let ([first, second], [first_lane, second_lane]) = (tcp_channels(encrypts), tcp_channels(encrypts));
    let mut links = [(first, first_lane), (second, second_lane)]
        .map(|(channel, lane)| TcpLink::new(channel, lane, None).unwrap());
    for number in 1..4 {
        for (link, channel) in links.iter_mut().zip(tcp_channels(encrypts)) {
            link.new_lanes.push(NewLane { number, channel, permit: link.lane_count.add_first() });
        }
    }
    links
}

/// How a worker in another process would introduce itself.
pub(crate) fn worker_info() -> WorkerInfo {
    WorkerInfo {
        location: WorkerLocation { worker: random().unwrap(), site: Site::new(None, None), offers_shm: true },
        process: ProcessInfo { incarnation: random().unwrap() as u64, probe_address: 0 },
        switches: Switches { shm: true, tcp: true, cuda_ipc: true, gpu_staging: true, ..Switches::default() },
        receive_budget: PEERS_BUDGET,
        answer_timeout: None,
        io_threads: 0,
        features: Features::OURS,
        host: "host".parse().unwrap(),
        pid: 1,
        name: Default::default(),
    }
}

/// Adds a connection to another process on this host. Neither side may call `process_vm_*` on the other.
pub(crate) fn attach(links: &mut Links, medium: Medium, info: WorkerInfo, events: &mut Events) -> PeerIndex {
    let peer = links.add(Some(info.location.worker));
    links[peer].info = Some(info);
    links[peer].placement = Placement {
        distance: Distance::Host,
        over_tcp: matches!(medium, Medium::Tcp(_)),
        switches: info.switches,
        ..Placement::default()
    };
    links.attach(peer, medium, events).unwrap();
    peer
}

/// The next frame that has arrived whole. A small tagged message is given as a frame too.
pub(crate) fn next_frame(link: &mut PeerLink) -> Option<Frame> {
    let link = link.link()?;
    loop {
        if let Incoming::Tagged(_) = link.peek().unwrap()? {
            let (tag, bytes) = link.take_tagged().unwrap()?;
            return Some(Frame::Message { tag, header: None, body: Body::Inline(bytes.into()) });
        } else if let Some(frame) = link.read_frame().unwrap() {
            return Some(frame);
        }
    }
}

/// The link layer of a worker that has no connections yet.
pub(crate) fn empty_links() -> (Links, Events) {
    (Links::new(Arc::new(Poller::new().unwrap())).unwrap(), Events::new(Arc::new(Flag::new().unwrap())))
}

/// The remote end of a link in shared memory. It does nothing by itself.
pub(crate) struct FakePeer {
    /// How the worker under test names this peer.
    pub(crate) index: PeerIndex,
    pub(crate) id: PeerId,
    /// The peer's own link layer, whose only connection has index 0.
    links: Links,
}

impl FakePeer {
    pub(crate) fn connect(links: &mut Links, events: &mut Events) -> Self {
        let [local, remote] = shm_links();
        let index = attach(links, Medium::Shm(local), worker_info(), events);
        Self::around(remote, links[index].id)
    }

    /// For a link whose local end has been attached under this id.
    pub(crate) fn around(remote: ShmLink, id: PeerId) -> Self {
        let (mut links, mut events) = empty_links();
        attach(&mut links, Medium::Shm(remote), worker_info(), &mut events);
        let mut peer = Self { index: id.index(), id, links };
        assert!(matches!(peer.frames()[..], [Frame::VmRights(_)]));
        peer
    }

    pub(crate) fn link(&mut self) -> &mut PeerLink {
        &mut self.links[0]
    }

    /// Takes what the worker under test has sent.
    pub(crate) fn frames(&mut self) -> Vec<Frame> {
        std::iter::from_fn(|| next_frame(self.link())).collect()
    }

    /// Takes the one frame that the worker under test has sent.
    #[track_caller]
    pub(crate) fn frame(&mut self) -> Frame {
        let mut frames = self.frames();
        assert_eq!(frames.len(), 1, "the number of frames sent");
        frames.remove(0)
    }
}
