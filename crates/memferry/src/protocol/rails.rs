//! How two workers agree on their RDMA connections. A *rail* is one port on each side, and a queue pair between them.

use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};

use super::frame::Rights;

pub(crate) const MAX_PORTS: usize = 16;
/// The most rails for one transfer. Each costs another registration of the memory.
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
    /// The length of the subnet prefix in bits.
    pub(crate) prefix: u8,
}

/// How far a port is from some memory. Costs are only compared: lower is nearer.
pub(crate) type Cost = u16;

/// What a peer needs to know about one of our ports.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct PortInfo {
    pub(crate) gid: Gid,
    pub(crate) lid: u16,
    pub(crate) mtu: u8,
    pub(crate) max_message: u32,
    pub(crate) max_reads: u8,
    /// The port's distance from the GPU that its process uses, or else from host memory.
    pub(crate) cost: Cost,
}

/// The steps of RDMA set-up, sent over TCP. Both sides send them in this order, each after the other's previous step.
#[derive(Serialize, Deserialize)]
pub(crate) enum Step {
    Ports {
        ports: Vec<PortInfo>,
        reaches_gpus: bool,
        sequence: u32,
    },
    /// The number of each rail's queue pair.
    Pairs(Vec<u32>),
    /// The sender's queue pairs are connected, and may be probed.
    Connected,
    /// For each rail, whether its probe succeeded.
    Verdict(Vec<bool>),
    /// The number of the queue pair for frames, on the first rail that passed its probe.
    Link(u32),
    /// Everything after this step comes by RDMA.
    Switch,
    /// Abandons the set-up in place of any step, and gives the cause. Everything after it comes by TCP.
    GiveUp(String),
}

/// Remote access to one buffer: the index and RDMA key of each rail to use, the best first.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Window {
    pub(crate) rights: Rights,
    pub(crate) keys: Vec<(u8, u32)>,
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
    fn may_reach(&self, other: &Self) -> bool {
        let is_ipv4 = |gid: &Self| gid.address().to_ipv4_mapped().is_some();
        self.fabric == other.fabric
            && is_ipv4(self) == is_ipv4(other)
            && (self.fabric != Fabric::InfiniBand || self.shares_subnet_with(other))
    }
}

/// Chooses the rails to try, each as an index into both sides' ports, cheapest first.
///
/// Every port gets a rail to its counterpart on the other side, since many clusters connect only those. One more rail
/// joins the two sides' nearest ports, if it is cheaper than all the others.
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
                let is_routed = !ends(rail).0.gid.shares_subnet_with(&ends(rail).1.gid);
                (is_routed, uses(1 - side, rail[1 - side]), rail[0] != rail[1])
            });
        rails.extend(best);
    }
    let nearest = possible.iter().min_by_key(|rail| cost(rail));
    rails.extend(nearest.filter(|nearest| rails.iter().all(|rail| cost(rail) > cost(nearest))));
    rails.sort_by_key(cost);
    rails
}

/// The rails with the lowest total cost to a transfer's two buffers: one, or up to `MAX_STRIPES` if it is striped.
pub(crate) fn nearest([local, remote]: [&[Cost]; 2], stripes: bool) -> Vec<usize> {
    let costs: Vec<_> =
        local.iter().zip(remote).map(|(&local, &remote)| u32::from(local) + u32::from(remote)).collect();
    let best = (0..costs.len()).filter(|&rail| Some(&costs[rail]) == costs.iter().min());
    best.take(if stripes { MAX_STRIPES } else { 1 }).collect()
}
