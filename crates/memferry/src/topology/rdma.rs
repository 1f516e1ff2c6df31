//! This host's RDMA ports as sysfs has them: which can be used, and with which GID, partition and traffic class.

mod nearness;

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

pub(crate) use self::nearness::{Gpus, PciLocation};
use super::Interface;
use crate::protocol::rails::{FULL_MEMBER, Fabric, Gid, MAX_QUEUE_PAIRS};
use crate::settings::Settings;
use crate::sys::sysfs::{SYSFS, entries, rdma_ports, read};

/// The key of the default partition, which is RoCE's only one.
const DEFAULT_PKEY: u16 = 0xffff;
/// UCX's default on RoCE v2: DSCP 26, which is the usual lossless class, with the mark for explicit congestion notification.
const ROCE_TRAFFIC_CLASS: u8 = 106;
/// One queue pair's reads reach about 300 Gb/s, so a port gets a queue pair for each 200 Gb/s of its rate.
const MEGABITS_PER_QUEUE_PAIR: u32 = 200_000;
/// A queue pair uses one member of a bond, which the driver chooses in turn or by a hash. With only one for each
/// member, two would often share a member: the queue pair for small messages is created between a rail's first and
/// second, and so takes a turn too.
const QUEUE_PAIRS_PER_BOND_MEMBER: u32 = 2;

#[derive(Clone)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    /// The GID to use and its index, or why the port cannot be used.
    pub(crate) gid: Result<(Gid, u8), String>,
    /// The partition key to use and its index.
    pub(crate) pkey: (u16, u16),
    pub(crate) traffic_class: u8,
    pub(crate) megabits: Option<u32>,
    /// How many queue pairs it takes to fill the port.
    pub(crate) queue_pairs: u8,
    /// The NIC's place in the PCI tree, or `None` for a software NIC.
    pub(crate) pci_location: Option<PciLocation>,
}

impl Port {
    /// The port's name in UCX's form, such as `mlx5_0:1`.
    pub(crate) fn name(&self) -> String {
        format!("{}:{}", self.device, self.number)
    }
}

/// Every RDMA port of this host, whatever `net_devices` says.
pub(crate) fn ports(sysfs: &Path, settings: &Settings, interfaces: &[Interface]) -> Vec<Port> {
    let describe = |(device, number, directory): (String, u8, PathBuf)| {
        let is_ethernet = read(directory.join("link_layer")) == "Ethernet";
        let usable = match read(directory.join("state")).split(": ").last().unwrap_or_default() {
            "ACTIVE" => choose_gid(&directory, is_ethernet, settings, interfaces).and_then(|gid| {
                Ok((gid, if is_ethernet { (DEFAULT_PKEY, 0) } else { choose_pkey(&directory, settings)? }))
            }),
            state => Err(format!("its state is {state}: see `rdma link`, the cable and the subnet manager")),
        };
        let gid = usable.as_ref().ok().map(|(gid, _)| *gid);
        let rate = read(directory.join("rate"));
        let megabits = rate.split(' ').next().and_then(|rate| Some((rate.parse::<f32>().ok()? * 1e3) as u32));
        let members =
            gid.filter(|_| is_ethernet).and_then(|(_, index)| bond_members(sysfs, &directory, index));
        let for_bond = members.map(|members| members.saturating_mul(QUEUE_PAIRS_PER_BOND_MEMBER));
        let queue_pairs = for_bond.max(megabits.map(|rate| rate / MEGABITS_PER_QUEUE_PAIR));
        let default_class = || match gid {
            Some((Gid { fabric: Fabric::RoceV2, .. }, _)) => roce_traffic_class(&directory, number),
            _ => 0,
        };
        Port {
            pkey: usable.as_ref().map_or((DEFAULT_PKEY, 0), |(_, pkey)| *pkey),
            gid: usable.map(|(gid, _)| gid),
            traffic_class: settings.ib_traffic_class.unwrap_or_else(default_class),
            megabits,
            queue_pairs: queue_pairs.unwrap_or(1).clamp(1, MAX_QUEUE_PAIRS.into()) as u8,
            pci_location: PciLocation::at(sysfs, &directory.join("../../device")),
            device,
            number,
        }
    };
    rdma_ports(sysfs).into_iter().map(describe).collect()
}

/// Chooses a port's GID, unless `ib_gid_index` does: RoCE v2 before v1, then one of our own addresses, since a container
/// may see those of others, then one that can be routed, and then IPv4 before IPv6.
fn choose_gid(
    port: &Path,
    is_ethernet: bool,
    settings: &Settings,
    interfaces: &[Interface],
) -> Result<(Gid, u8), String> {
    let own_prefix = |address: Ipv6Addr| {
        let mut addresses = interfaces.iter().flat_map(|interface| &interface.addresses);
        let (own, prefix) = addresses.find(|(own, _)| *own == address.to_canonical())?;
        Some(if own.is_ipv4() { 96 + prefix } else { *prefix })
    };
    let gid_at = |index: u8| {
        let address: Ipv6Addr = read(port.join(format!("gids/{index}"))).parse().ok()?;
        // An unused entry keeps its prefix, so only the low half is zero.
        if address.to_bits() as u64 == 0 {
            return None;
        }
        let fabric = match is_ethernet.then(|| read(port.join(format!("gid_attrs/types/{index}")))).as_deref()
        {
            None => Fabric::InfiniBand,
            Some("RoCE v2") => Fabric::RoceV2,
            Some(_) => Fabric::RoceV1,
        };
        Some((Gid { fabric, bytes: address.octets(), prefix: own_prefix(address).unwrap_or(64) }, index))
    };
    if let Some(index) = settings.ib_gid_index.or((!is_ethernet).then_some(0)) {
        let setting = settings.quote("ib_gid_index").map(|setting| format!(", which {setting} names"));
        return gid_at(index).ok_or_else(|| format!("it has no GID {index}{}", setting.unwrap_or_default()));
    }
    let gids = entries(&port.join("gids")).into_iter().filter_map(|index| gid_at(index.parse().ok()?));
    let rank = |(gid, _): &(Gid, u8)| {
        let (address, ipv4) = (gid.address(), gid.address().to_ipv4_mapped());
        let is_link_local = ipv4.map_or(address.is_unicast_link_local(), |ipv4| ipv4.is_link_local());
        (gid.fabric != Fabric::RoceV2, own_prefix(address).is_none(), is_link_local, ipv4.is_none())
    };
    gids.min_by_key(rank).ok_or_else(|| "it has no GID: give its interface an address".to_owned())
}

/// Chooses an InfiniBand port's partition key as UCX does: the first with full membership, or else the first with
/// limited. If `ib_pkey` names a partition, only its keys count.
fn choose_pkey(port: &Path, settings: &Settings) -> Result<(u16, u16), String> {
    let entry = |index: String| {
        let key = u16::from_str_radix(read(port.join("pkeys").join(&index)).strip_prefix("0x")?, 16).ok()?;
        let partition = key & !FULL_MEMBER;
        let is_wanted = partition != 0 && settings.ib_pkey.is_none_or(|wanted| wanted == partition);
        is_wanted.then_some((key, index.parse().ok()?))
    };
    let mut limited = None;
    for (key, index) in entries(&port.join("pkeys")).into_iter().filter_map(entry) {
        if key & FULL_MEMBER != 0 {
            return Ok((key, index));
        }
        limited.get_or_insert((key, index));
    }
    limited.ok_or_else(|| match settings.ib_pkey.and(settings.quote("ib_pkey")) {
        Some(setting) => format!("it is not in the partition that {setting} names"),
        None => "it has no partition key: see the subnet manager".to_owned(),
    })
}

/// The class that the administrator has set for the whole port, or else the usual lossless one.
fn roce_traffic_class(port: &Path, number: u8) -> u8 {
    let rules = read(port.join(format!("../../tc/{number}/traffic_class")));
    let global = rules.strip_prefix("Global tclass=").and_then(|rest| rest.split_whitespace().next());
    global.and_then(|class| class.parse().ok()).unwrap_or(ROCE_TRAFFIC_CLASS)
}

/// How many active members the bond behind a GID has.
fn bond_members(sysfs: &Path, port: &Path, gid_index: u8) -> Option<u32> {
    let name =
        Some(read(port.join(format!("gid_attrs/ndevs/{gid_index}")))).filter(|name| !name.is_empty())?;
    let interface = sysfs.join("class/net").join(name);
    // The interface may be a VLAN on the bond.
    let lower = entries(&interface).into_iter().filter(|entry| entry.starts_with("lower_"));
    let mut candidates = [interface.clone()].into_iter().chain(lower.map(|entry| interface.join(entry)));
    candidates.find_map(|interface| read(interface.join("bonding/ad_num_ports")).parse().ok())
}

/// True if the kernel module is loaded that lets a NIC register GPU memory by its address.
pub(crate) fn has_peer_memory() -> bool {
    ["nvidia_peermem", "nv_peer_mem"].iter().any(|module| SYSFS.join("module").join(module).exists())
}

/// Whether these ports may reach GPU memory: one of them is on a PCI device, or the peer-memory module is loaded.
pub(crate) fn reach_gpus(ports: &[Port]) -> bool {
    ports.iter().any(|port| port.pci_location.is_some()) || has_peer_memory()
}

#[cfg(test)]
mod tests;
