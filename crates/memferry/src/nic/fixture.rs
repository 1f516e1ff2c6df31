//! A port of each kind of NIC, for unit tests. Both ends of a connection are on that one port.

use std::net::Ipv4Addr;
use std::sync::Arc;

use super::fake::FakeNic;
use super::{Destination, Limits, Nic, open};
use crate::protocol::rails::{Fabric, Gid};
use crate::settings::Settings;
use crate::sys::blocking::MayBlock;
use crate::sys::sysfs::SYSFS;
use crate::topology::interfaces;
use crate::topology::rdma::{self, Port};

pub(crate) struct TestPort {
    pub(crate) port: Port,
    pub(crate) nic: Arc<dyn Nic>,
}

impl TestPort {
    pub(crate) fn fake() -> Self {
        Self::of(&FakeNic::new())
    }

    pub(crate) fn of(nic: &FakeNic) -> Self {
        let gid =
            Gid { fabric: Fabric::RoceV2, bytes: Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets(), prefix: 104 };
        let port = Port {
            device: "fake0".to_owned(),
            number: 1,
            gid: Ok((gid, 0)),
            megabits: None,
            pci_location: None,
        };
        Self { port, nic: Arc::new(nic.clone()) }
    }

    /// The first port of the devices that `MEMFERRY_TEST_RDMA` lists.
    pub(crate) fn verbs() -> Self {
        let devices =
            std::env::var("MEMFERRY_TEST_RDMA").expect("MEMFERRY_TEST_RDMA lists the devices to test on");
        let ports = rdma::ports(SYSFS.as_ref(), &Settings::default(), &interfaces());
        let port = ports.into_iter().find(|port| devices.split(',').any(|name| name == port.device));
        let port = port.expect("a device that MEMFERRY_TEST_RDMA lists exists");
        Self { nic: open(&port.device, &MayBlock::OUTSIDE_LOCK).unwrap(), port }
    }

    /// Its GID, and the index of that.
    pub(crate) fn gid(&self) -> (Gid, u8) {
        self.port.gid.clone().unwrap()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.nic.limits(self.port.number, &MayBlock::OUTSIDE_LOCK).unwrap()
    }

    /// The way to the queue pair with this number.
    pub(crate) fn destination(&self, number: u32) -> Destination {
        let ((gid, index), Limits { lid, mtu, max_reads, .. }) = (self.gid(), self.limits());
        let gid = (gid.fabric != Fabric::InfiniBand).then_some((gid.bytes, index));
        Destination { number, sequence: 1, lid, gid, traffic_class: 0, mtu, max_reads }
    }
}
