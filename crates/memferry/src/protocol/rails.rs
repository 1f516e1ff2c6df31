//! How two workers agree on their RDMA connections. A *rail* is one port on each side, and the queue pairs between them.
//!
//! Wherever both sides are listed, the worker with the lower id comes first.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::frame::Rights;

pub(crate) const MAX_PORTS: usize = 16;
/// The most queue pairs on one rail.
pub(crate) const MAX_QUEUE_PAIRS: u8 = 8;
/// The most rails for one transfer. Each costs another registration of the memory.
pub(crate) const MAX_STRIPES: usize = 4;
/// The bit of a partition key that makes its holder a full member. Two limited members cannot reach each other.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Fabric {
    InfiniBand,
    RoceV1,
    RoceV2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Gid {
    pub(crate) fabric: Fabric,
    pub(crate) bytes: [u8; 16],
    /// The length of the subnet prefix in bits.
    pub(crate) prefix: u8,
}

/// How well a port suits some memory.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Cost {
    /// Distances are only compared: lower is nearer.
    pub(crate) distance: u16,
    /// Decides between ports that are equally near: lower goes first. It differs between GPUs and between ranks, so that
    /// they spread over those ports.
    pub(crate) turn: u8,
    /// The memory is on a GPU, and the port on another processor socket.
    pub(crate) crosses_sockets: bool,
}

/// What a peer needs to know about one of our ports.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PortInfo {
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    pub(crate) pkey: u16,
    /// The port takes only packets that have a global route header, even on InfiniBand.
    pub(crate) needs_grh: bool,
    pub(crate) mtu: u8,
    pub(crate) max_message: u32,
    pub(crate) max_reads: u8,
    /// How many queue pairs it takes to fill the port.
    pub(crate) queue_pairs: u8,
    /// The address and key of a byte of host memory that the peer may read, to push its writes across our PCI bus.
    pub(crate) flush_byte: (u64, u32),
    /// How well the port suits the GPU that its process uses, or else host memory.
    pub(crate) cost: Cost,
}

/// The index of a port on each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Rail(pub(crate) [u8; 2]);

impl Rail {
    pub(crate) fn port(self, side: usize) -> usize {
        self.0[side].into()
    }

    /// The queue pair without which the rail cannot be used.
    pub(crate) fn first_pair(self) -> PairId {
        PairId { rail: self, index: 0 }
    }
}

/// One of a rail's queue pairs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct PairId {
    pub(crate) rail: Rail,
    pub(crate) index: u8,
}

/// The steps of RDMA set-up, sent over TCP. Both sides send them in this order, each after the other's previous step.
#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Ports {
        ports: Vec<PortInfo>,
        reaches_gpus: bool,
        sequence: u32,
    },
    /// A step in opening a queue pair. The set-up opens them until one works, and transfers open more later.
    Pair(PairId, PairStep),
    /// The number of the queue pair for frames, on the best rail that works.
    Link(u32),
    /// Everything after this step comes by RDMA.
    Switch,
    /// Abandons the set-up in place of any step, and gives the cause. Everything after it comes by TCP.
    GiveUp(String),
}

/// The steps of opening one queue pair. Either side may begin, or both at once. Each sends the first three in order,
/// and each after the other's previous one.
#[derive(Serialize, Deserialize)]
pub(crate) enum PairStep {
    /// The number of the sender's queue pair.
    Created(u32),
    /// The sender's queue pair is connected, and may be probed.
    Connected,
    /// The sender's probe has got through.
    Passed,
    /// In place of any step, with the cause. That queue pair is not tried again.
    Failed(String),
}

/// Remote access to one buffer: each rail to use with its RDMA key, the best first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Window {
    pub(crate) rights: Rights,
    pub(crate) keys: Vec<(Rail, u32)>,
}

impl Window {
    pub(crate) fn key_on(&self, rail: Rail) -> Option<u32> {
        self.keys.iter().find(|(of, _)| *of == rail).map(|(_, key)| *key)
    }
}

impl Gid {
    pub(crate) fn address(&self) -> Ipv6Addr {
        self.bytes.into()
    }

    fn shares_subnet_with(&self, other: &Self) -> bool {
        (self.address().to_bits() ^ other.address().to_bits()).leading_zeros()
            >= self.prefix.min(other.prefix).into()
    }

    /// False if the two ports certainly cannot connect. InfiniBand ports must share a subnet; of the fabrics, only RoCE
    /// v2 is routed.
    pub(crate) fn may_reach(&self, other: &Self) -> bool {
        let is_ipv4 = |gid: &Self| gid.address().to_ipv4_mapped().is_some();
        self.fabric == other.fabric
            && is_ipv4(self) == is_ipv4(other)
            && (self.fabric != Fabric::InfiniBand || self.shares_subnet_with(other))
    }
}

impl PortInfo {
    fn may_reach(&self, other: &Self) -> bool {
        let shares_partition =
            (self.pkey ^ other.pkey) & !FULL_MEMBER == 0 && (self.pkey | other.pkey) & FULL_MEMBER != 0;
        shares_partition && self.gid.may_reach(&other.gid)
    }
}

/// The rails that two workers could have. Both work out the same.
pub(crate) struct RailPlan {
    /// The rails that join each port to its counterpart on the other side. Many clusters connect only these.
    pub(crate) aligned: Vec<Rail>,
    /// Every other rail whose ports may reach each other.
    pub(crate) crossed: Vec<Rail>,
}

impl RailPlan {
    /// A port's counterpart is on its subnet, or else in the same place among its side's ports.
    pub(crate) fn new(ports: [&[PortInfo]; 2]) -> Self {
        let indices = |side: usize| 0..ports[side].len() as u8;
        let ends = |rail: &Rail| [0, 1].map(|side| &ports[side][rail.port(side)]);
        let all = indices(0).flat_map(|first| indices(1).map(move |second| Rail([first, second])));
        let mut possible: Vec<_> = all.filter(|rail| ends(rail)[0].may_reach(ends(rail)[1])).collect();
        let mut aligned: Vec<Rail> = Vec::new();
        for (side, port) in (0..2).flat_map(|side| indices(side).map(move |port| (side, port))) {
            let uses = |side: usize, port| aligned.iter().filter(|rail| rail.0[side] == port).count();
            let candidates = possible.iter().filter(|rail| rail.0[side] == port && uses(side, port) == 0);
            let best = candidates.min_by_key(|rail| {
                let is_routed = !ends(rail)[0].gid.shares_subnet_with(&ends(rail)[1].gid);
                (is_routed, uses(1 - side, rail.0[1 - side]), rail.0[0] != rail.0[1])
            });
            aligned.extend(best);
        }
        possible.retain(|rail| !aligned.contains(rail));
        Self { aligned, crossed: possible }
    }

    pub(crate) fn contains(&self, rail: Rail) -> bool {
        self.aligned.contains(&rail) || self.crossed.contains(&rail)
    }

    /// The usable rails that are nearest to a transfer's two buffers, the best first. `costs` are those of each side's
    /// ports. Crossed rails are taken only if they are nearer than any aligned one, and share no port.
    pub(crate) fn nearest(&self, costs: [&[Cost]; 2], is_usable: impl Fn(Rail) -> bool) -> Vec<Rail> {
        let ends = |rail: Rail| [0, 1].map(|side| costs[side][rail.port(side)]);
        let distance = |rail| ends(rail).iter().map(|cost| u32::from(cost.distance)).sum::<u32>();
        let class = |(rail, is_crossed): (Rail, bool)| (distance(rail), is_crossed);
        let kinds = [(&self.aligned, false), (&self.crossed, true)].into_iter();
        let usable = kinds
            .flat_map(|(rails, is_crossed)| rails.iter().map(move |&rail| (rail, is_crossed)))
            .filter(|(rail, _)| is_usable(*rail));
        let Some(best @ (_, are_crossed)) = usable.clone().map(class).min() else { return Vec::new() };
        let mut nearest: Vec<_> = usable.filter(|&it| class(it) == best).map(|(rail, _)| rail).collect();
        nearest.sort_by_key(|&rail| ends(rail).iter().map(|cost| u16::from(cost.turn)).sum::<u16>());
        let mut chosen: Vec<Rail> = Vec::new();
        for rail in nearest {
            let shares_port = |other: &Rail| other.0[0] == rail.0[0] || other.0[1] == rail.0[1];
            if chosen.len() < MAX_STRIPES && !(are_crossed && chosen.iter().any(shares_port)) {
                chosen.push(rail);
            }
        }
        chosen
    }
}
