//! A rank's network ports, and which of them carried a measurement's bytes.

use std::collections::BTreeMap;

use memferry::diagnostics::{Capabilities, DeviceClass, Inventory};
use serde::{Deserialize, Serialize};

/// A port counts as a carrier if it moved at least 1/`CARRIER_SHARE` of the busiest port's bytes.
const CARRIER_SHARE: u64 = 8;

/// An RDMA port or a network interface that the settings allow between hosts.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Port {
    pub(super) name: String,
    pub(super) is_rdma: bool,
    pub(super) megabits: Option<u32>,
}

impl Port {
    pub(super) fn all_usable(inventory: &Inventory) -> Vec<Self> {
        let usable = inventory.devices.iter().filter(|device| {
            device.class == DeviceClass::Network
                && device.capabilities.contains(Capabilities::INTER_NODE)
                && device.unavailable.is_none()
        });
        usable
            .map(|device| Self {
                name: device.name.clone(),
                is_rdma: device.transport == "rc",
                megabits: device.megabits_per_second,
            })
            .collect()
    }

    /// The kernel's count of the bytes that all processes have sent and received through the port.
    fn bytes_so_far(&self) -> Option<u64> {
        let (directory, counters, unit) = match self.name.rsplit_once(':').filter(|_| self.is_rdma) {
            Some((device, port)) => {
                (format!("infiniband/{device}/ports/{port}/counters"), ["port_xmit_data", "port_rcv_data"], 4)
            }
            None => (format!("net/{}/statistics", self.name), ["tx_bytes", "rx_bytes"], 1),
        };
        let read = |counter| std::fs::read_to_string(format!("/sys/class/{directory}/{counter}")).ok();
        let [sent, received] = counters.map(|counter| read(counter)?.trim().parse::<u64>().ok());
        Some(sent?.wrapping_add(received?).wrapping_mul(unit))
    }
}

/// Bytes by the name of the port. A port without counters is left out.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Traffic(BTreeMap<String, u64>);

impl Traffic {
    /// Runs `work`, and also returns what went through the ports meanwhile.
    pub(super) fn during<T>(ports: &[Port], work: impl FnOnce() -> T) -> (T, Self) {
        let before: Vec<_> = ports.iter().map(Port::bytes_so_far).collect();
        let result = work();
        let moved = |(port, before): (&Port, Option<u64>)| {
            Some((port.name.clone(), port.bytes_so_far()?.checked_sub(before?)?))
        };
        (result, Self(ports.iter().zip(before).filter_map(moved).collect()))
    }
}

/// The ports of one rank that a measurement went through.
#[derive(Clone, Default, Serialize)]
pub(super) struct Carriers {
    pub(super) names: Vec<String>,
    /// False if no counter showed the traffic. The names are then those that it may have taken.
    pub(super) counted: bool,
    /// The nominal rate: of all the ports together if they were counted, and otherwise of the fastest.
    pub(super) megabits_per_second: Option<u64>,
}

impl Carriers {
    /// Finds the carriers among the RDMA ports, or among the interfaces. The measurement has moved at least `bytes`.
    pub(super) fn among(ports: &[Port], by_rdma: bool, traffic: &Traffic, bytes: u64) -> Self {
        let moved = |port: &Port| traffic.0.get(&port.name).copied().unwrap_or(0);
        let mut ports: Vec<_> = ports.iter().filter(|port| port.is_rdma == by_rdma).collect();
        let most = ports.iter().map(|port| moved(port)).max().unwrap_or(0);
        let counted = most >= bytes;
        ports.retain(|port| !counted || moved(port) >= most / CARRIER_SHARE);
        let rates = ports.iter().map(|port| port.megabits.map(u64::from));
        let megabits_per_second = if counted { rates.sum() } else { rates.flatten().max() };
        Self { names: ports.iter().map(|port| port.name.clone()).collect(), counted, megabits_per_second }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_counters_tell_which_ports_carried_the_bytes() {
        let ports = [("a:1", true, 400), ("b:1", true, 200), ("c:1", true, 400), ("eth0", false, 25)].map(
            |(name, is_rdma, megabits)| Port { name: name.to_owned(), is_rdma, megabits: Some(megabits) },
        );
        let moved = [("a:1", 9000), ("b:1", 8000), ("c:1", 10), ("eth0", 99_000)];
        let traffic = Traffic(moved.map(|(name, bytes)| (name.to_owned(), bytes)).into());

        let carriers = Carriers::among(&ports, true, &traffic, 1000);
        assert_eq!((carriers.names.join(" "), carriers.megabits_per_second), ("a:1 b:1".into(), Some(600)));
        let guess = Carriers::among(&ports, true, &Traffic::default(), 1000);
        assert_eq!((guess.counted, guess.names.len(), guess.megabits_per_second), (false, 3, Some(400)));
    }
}
