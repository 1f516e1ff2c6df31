//! Opening a worker's NICs, which it does for its first connection that may use them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::device::{Device, Gpu};
use crate::error::{Error, ErrorKind, Result};
use crate::link::QUEUE_DEPTH;
use crate::logging::warn_if_new;
use crate::nic::{self, Limits, Nic};
use crate::protocol::rails::{Cost, Gid, MAX_PORTS};
use crate::settings::Settings;
use crate::sys::blocking::MayBlock;
use crate::sys::sysfs::SYSFS;
use crate::topology;
use crate::topology::rdma::{self, PciLocation, Port};

/// Reading every GID takes milliseconds, so connections that are made together share one survey.
const SURVEY_LASTS: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct OpenPort {
    pub(super) port: Port,
    /// Its GID, and the index of that.
    pub(super) gid: (Gid, u8),
    pub(super) nic: Arc<dyn Nic>,
    pub(super) limits: Limits,
}

#[derive(Default)]
struct Opened {
    by_name: FxHashMap<String, Arc<dyn Nic>>,
    survey: Option<(Instant, Result<Vec<OpenPort>>)>,
}

/// Clones share the NICs. Only the host thread looks inside.
#[derive(Clone, Default)]
pub(super) struct Nics(Arc<Mutex<Opened>>);

impl Nics {
    /// At least one port, or why each cannot be used.
    pub(super) fn open_ports(&self, settings: &Settings, may_block: &MayBlock) -> Result<Vec<OpenPort>> {
        let mut opened = self.0.lock();
        if let Some((_, ports)) = opened.survey.as_ref().filter(|(when, _)| when.elapsed() < SURVEY_LASTS) {
            return ports.clone();
        }
        let (mut open, mut causes) = (Vec::new(), Vec::new());
        let ports = rdma::ports(SYSFS.as_ref(), settings, &topology::interfaces());
        for port in ports.iter().filter(|port| settings.net_devices.allows_device(&port.name())) {
            match opened.open_port(port, may_block) {
                Ok(port) => open.push(port),
                Err(cause) => causes.push(format!("{}: {cause}", port.name())),
            }
        }
        open.truncate(MAX_PORTS);
        let ports = if open.is_empty() {
            Err(Error::new(
                ErrorKind::Unreachable,
                format!("no RDMA port can be used: {}", causes.join("; ")),
            ))
        } else {
            causes.iter().for_each(|cause| warn_of_lost_port(cause));
            Ok(open)
        };
        opened.survey = Some((Instant::now(), ports.clone()));
        ports
    }
}

impl Opened {
    fn open_port(
        &mut self,
        port: &Port,
        may_block: &MayBlock,
    ) -> Result<OpenPort, Box<dyn std::error::Error>> {
        let gid = port.gid.clone()?;
        let nic = match self.by_name.get(&port.device) {
            Some(nic) => nic.clone(),
            None => {
                self.by_name.entry(port.device.clone()).or_insert(nic::open(&port.device, may_block)?).clone()
            }
        };
        let limits = nic.limits(port.number, may_block)?;
        if limits.max_depth < QUEUE_DEPTH || limits.max_reads == 0 {
            return Err("its queues are too short, or it cannot read".into());
        }
        Ok(OpenPort { port: port.clone(), gid, nic, limits })
    }
}

/// How far each port is from a GPU, or else from host memory.
pub(super) fn costs_of(ports: &[Port], gpu: Option<Gpu>) -> Vec<Cost> {
    let pci_location = gpu.and_then(|gpu| PciLocation::of_gpu(SYSFS.as_ref(), &gpu.pci_address()?));
    rdma::costs(ports, pci_location.as_ref())
}

/// Other ports work, but there may be fewer of them, or farther ones.
pub(super) fn warn_of_lost_port(cause: &str) {
    warn_if_new(format!("RDMA goes without {cause}; if that is as meant, leave it out of net_devices"));
}

#[cfg(test)]
impl Nics {
    pub(super) fn with_port(test: &nic::fixture::TestPort) -> Self {
        let port = OpenPort {
            port: test.port.clone(),
            gid: test.gid(),
            nic: test.nic.clone(),
            limits: test.limits(),
        };
        // A survey from the future does not grow old.
        let survey = Some((Instant::now() + Duration::from_secs(3600), Ok(vec![port])));
        Self(Arc::new(Mutex::new(Opened { survey, ..Opened::default() })))
    }
}
