//! Opening a worker's NICs, which it does for its first connection that may use them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::device::{Device, Gpu};
use crate::error::{Error, ErrorKind, Result};
use crate::link::QUEUE_DEPTH;
use crate::logging::warn_if_new;
use crate::nic::{self, Access, Destination, Limits, Nic, Scratch};
use crate::protocol::rails::{Cost, Fabric, Gid, MAX_PORTS, PortInfo};
use crate::settings::Settings;
use crate::sys::blocking::MayBlock;
use crate::sys::sysfs::SYSFS;
use crate::topology;
use crate::topology::rdma::{self, Gpus, Port};

/// Reading every GID takes milliseconds, so connections that are made together share one survey.
const SURVEY_LASTS: Duration = Duration::from_secs(1);

/// A NIC that the worker has opened. All its connections share it.
pub(super) struct OpenNic {
    /// Distinguishes this NIC from the worker's others.
    pub(super) index: usize,
    pub(super) nic: Arc<dyn Nic>,
    /// See `PortInfo::flush_byte`.
    flush_byte: Scratch,
}

#[derive(Clone)]
pub(super) struct OpenPort {
    pub(super) port: Port,
    /// Its GID, and the index of that.
    gid: (Gid, u8),
    pub(super) nic: Arc<OpenNic>,
    pub(super) limits: Limits,
    service_level: u8,
}

impl OpenPort {
    fn describe(&self, cost: Cost) -> PortInfo {
        let Limits { lid, needs_grh, mtu, max_message, max_reads, .. } = self.limits;
        PortInfo {
            gid: self.gid.0,
            lid,
            pkey: self.port.pkey.0,
            needs_grh,
            mtu,
            max_message,
            max_reads,
            queue_pairs: self.port.queue_pairs,
            flush_byte: (self.nic.flush_byte.address(), self.nic.flush_byte.remote_key()),
            cost,
        }
    }

    /// How to address the queue pair with this number, on one of the peer's ports, from this port.
    pub(super) fn destination(&self, theirs: &PortInfo, number: u32, sequence: u32) -> Destination {
        let has_grh = theirs.gid.fabric != Fabric::InfiniBand || theirs.needs_grh || self.limits.needs_grh;
        Destination {
            number,
            sequence,
            lid: theirs.lid,
            gid: has_grh.then_some((theirs.gid.bytes, self.gid.1)),
            service_level: self.service_level,
            traffic_class: self.port.traffic_class,
            mtu: self.limits.mtu.min(theirs.mtu),
            max_reads: self.limits.max_reads.min(theirs.max_reads),
        }
    }
}

/// The ports that were usable when they were last examined. There is at least one.
pub(super) struct Survey {
    pub(super) ports: Vec<OpenPort>,
    gpus: Gpus,
    pub(super) reaches_gpus: bool,
}

impl Survey {
    /// How well each port suits a GPU, or else host memory.
    pub(super) fn costs(&self, gpu: Option<Gpu>) -> Vec<Cost> {
        self.costs_at(gpu.and_then(Device::pci_address).as_deref())
    }

    fn costs_at(&self, gpu_address: Option<&str>) -> Vec<Cost> {
        let ports: Vec<_> = self.ports.iter().map(|open| open.port.clone()).collect();
        self.gpus.costs(&ports, gpu_address)
    }

    /// What a peer is told of the ports. `gpu_address` is the PCI address of the GPU that the application works on, if any.
    pub(super) fn describe(&self, gpu_address: Option<&str>) -> Vec<PortInfo> {
        self.ports.iter().zip(self.costs_at(gpu_address)).map(|(port, cost)| port.describe(cost)).collect()
    }
}

#[derive(Default)]
struct Opened {
    by_name: FxHashMap<String, Arc<OpenNic>>,
    survey: Option<(Instant, Result<Arc<Survey>>)>,
}

/// Clones share the NICs. Only the host thread looks inside.
#[derive(Clone, Default)]
pub(super) struct Nics(Arc<Mutex<Opened>>);

impl Nics {
    /// Fails with the reason why each port cannot be used, if none can.
    pub(super) fn survey(&self, settings: &Settings, may_block: &MayBlock) -> Result<Arc<Survey>> {
        let mut opened = self.0.lock();
        if let Some((_, survey)) = opened.survey.as_ref().filter(|(when, _)| when.elapsed() < SURVEY_LASTS) {
            return survey.clone();
        }
        let (mut open, mut causes) = (Vec::new(), Vec::new());
        let ports = rdma::ports(&SYSFS, settings, &topology::interfaces());
        for port in ports.iter().filter(|port| settings.net_devices.allows_device(&port.name())) {
            match opened.open_port(port, settings, may_block) {
                Ok(port) => open.push(port),
                Err(cause) => causes.push(format!("{}: {cause}", port.name())),
            }
        }
        open.truncate(MAX_PORTS);
        let survey = if open.is_empty() {
            Err(unreachable(&format!("no RDMA port can be used: {}", causes.join("; "))))
        } else {
            causes.iter().for_each(|cause| warn_of_lost_port(cause));
            let reaches_gpus = rdma::reach_gpus(&Vec::from_iter(open.iter().map(|open| open.port.clone())));
            Ok(Arc::new(Survey { ports: open, gpus: Gpus::read(&SYSFS), reaches_gpus }))
        };
        opened.survey = Some((Instant::now(), survey.clone()));
        survey
    }
}

impl Opened {
    fn open_nic(&mut self, name: &str, may_block: &MayBlock) -> Result<Arc<OpenNic>> {
        if let Some(nic) = self.by_name.get(name) {
            return Ok(nic.clone());
        }
        let nic = nic::open(name, may_block)?;
        let readable = Access { remote_read: true, ..Access::default() };
        let flush_byte = Scratch::new(&*nic.domain(), 1, readable, may_block)?;
        let nic = Arc::new(OpenNic { index: self.by_name.len(), nic, flush_byte });
        self.by_name.insert(name.to_owned(), nic.clone());
        Ok(nic)
    }

    fn open_port(&mut self, port: &Port, settings: &Settings, may_block: &MayBlock) -> Result<OpenPort> {
        let gid = port.gid.clone().map_err(|cause| unreachable(&cause))?;
        let nic = self.open_nic(&port.device, may_block)?;
        let limits = nic.nic.limits(port.number, may_block)?;
        if limits.max_depth < QUEUE_DEPTH || limits.max_reads == 0 {
            return Err(unreachable("its queues are too short, or it cannot read"));
        }
        Ok(OpenPort { port: port.clone(), gid, nic, limits, service_level: settings.ib_service_level })
    }
}

pub(super) fn unreachable(cause: &str) -> Error {
    Error::new(ErrorKind::Unreachable, cause)
}

/// Warns of a port that cannot be used although others can, since transfers may then get fewer or farther NICs.
pub(super) fn warn_of_lost_port(cause: &str) {
    warn_if_new(format!("RDMA goes without {cause}; if that is as meant, leave it out of net_devices"));
}
