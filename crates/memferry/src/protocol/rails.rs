//! RDMA as two workers agree on it. A *rail* is a port of each, and a queue pair between them.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::frame::Rights;

pub(crate) const MAX_PORTS: usize = 16;
/// Each rail that a transfer uses registers its memory anew.
const MAX_STRIPES: usize = 4;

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
    /// How many leading bits it shares with its subnet.
    pub(crate) prefix: u8,
}

/// How far a port is from some memory. Only the order, and equality, mean anything.
pub(crate) type Cost = u16;

/// A port, as the peer is told of it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PortInfo {
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    pub(crate) mtu: u8,
    pub(crate) max_message: u32,
    pub(crate) max_reads: u8,
    /// From the GPU that its process works on, or else from host memory.
    pub(crate) cost: Cost,
}

/// Both sides take these steps in this order, over TCP, each once it has the other's previous one.
#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Ports {
        ports: Vec<PortInfo>,
        reaches_gpus: bool,
        sequence: u32,
    },
    /// The number of each rail's queue pair.
    Pairs(Vec<u32>),
    /// They are connected, and may be probed.
    Connected,
    /// Which rails answered.
    Verdict(Vec<bool>),
    /// The number of the queue pair for messages, on the first rail that is left.
    Link(u32),
    /// All that follows comes by RDMA.
    Switch,
    /// In place of any step, with the cause. All that follows comes by TCP.
    GiveUp(String),
}

/// Access to one buffer: a key for each rail to use, the best first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Window {
    pub(crate) rights: Rights,
    pub(crate) keys: Vec<(u8, u32)>,
}

impl Gid {
    pub(crate) fn address(&self) -> Ipv6Addr {
        self.bytes.into()
    }

    fn is_neighbour_of(&self, other: &Self) -> bool {
        (self.address().to_bits() ^ other.address().to_bits()).leading_zeros()
            >= self.prefix.min(other.prefix).into()
    }

    /// Only RoCE v2 is routed.
    fn may_reach(&self, other: &Self) -> bool {
        let is_ipv4 = |gid: &Self| gid.address().to_ipv4_mapped().is_some();
        self.fabric == other.fabric
            && is_ipv4(self) == is_ipv4(other)
            && (self.fabric != Fabric::InfiniBand || self.is_neighbour_of(other))
    }
}

/// The rails to try, as an index into each side's ports, the nearest to both first.
///
/// Every port gets one, to its like on the other side, since many clusters connect only those. One more joins the
/// nearest port of each.
pub(crate) fn pair_up(ports: [&[PortInfo]; 2]) -> Vec<[usize; 2]> {
    let all = (0..ports[0].len()).flat_map(|first| (0..ports[1].len()).map(move |second| [first, second]));
    let ends = |&[first, second]: &[usize; 2]| (ports[0][first], ports[1][second]);
    let possible: Vec<_> = all.filter(|rail| ends(rail).0.gid.may_reach(&ends(rail).1.gid)).collect();
    let cost = |rail: &[usize; 2]| u32::from(ends(rail).0.cost) + u32::from(ends(rail).1.cost);
    let mut rails: Vec<[usize; 2]> = Vec::new();
    for (side, port) in (0..2).flat_map(|side| (0..ports[side].len()).map(move |port| (side, port))) {
        let uses = |side: usize, port| rails.iter().filter(|rail| rail[side] == port).count();
        let best =
            possible.iter().filter(|rail| rail[side] == port && uses(side, port) == 0).min_by_key(|rail| {
                let is_routed = !ends(rail).0.gid.is_neighbour_of(&ends(rail).1.gid);
                (is_routed, uses(1 - side, rail[1 - side]), rail[0] != rail[1])
            });
        rails.extend(best);
    }
    let nearest = possible.iter().min_by_key(|rail| cost(rail));
    rails.extend(nearest.filter(|nearest| rails.iter().all(|rail| cost(rail) > cost(nearest))));
    rails.sort_by_key(cost);
    rails
}

/// The rails that are nearest to a transfer's two buffers together, from the costs of each.
pub(crate) fn nearest([local, remote]: [&[Cost]; 2], stripes: bool) -> Vec<usize> {
    let costs: Vec<_> =
        local.iter().zip(remote).map(|(&local, &remote)| u32::from(local) + u32::from(remote)).collect();
    let best = (0..costs.len()).filter(|&rail| Some(&costs[rail]) == costs.iter().min());
    best.take(if stripes { MAX_STRIPES } else { 1 }).collect()
}
