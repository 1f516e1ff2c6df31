//! What a worker, and each of its connections, keeps for RDMA.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memferry_cuda::Context;
use memferry_verbs::{Device, Limits};
use rustc_hash::FxHashMap;

use super::rdma_setup::Setup;
use super::rdma_staging::Slots;
use super::{Engine, Peer};
use crate::error::Result;
use crate::link::channel::DEPTH;
use crate::memory::Local;
use crate::memory::pins::Pins;
use crate::mover::rails::Rail;
use crate::protocol::rails::{Cost, Gid, MAX_PORTS};
use crate::settings::warn_of;
use crate::topology::rdma::{self, Port, SYSFS, Seat};
use crate::{Error, ErrorKind};

/// Reading every GID takes milliseconds, so connections that are made together share one look.
const SURVEY_LASTS: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct OpenPort {
    pub(super) port: Port,
    pub(super) gid: (Gid, u8),
    pub(super) device: Arc<Device>,
    pub(super) limits: Limits,
}

/// A worker opens its cards for its first connection that may use them.
#[derive(Default)]
pub(super) struct Cards {
    pub(super) devices: FxHashMap<String, Arc<Device>>,
    survey: Option<(Instant, Result<Vec<OpenPort>>)>,
}

#[derive(Default)]
pub(super) struct Rdma {
    /// Until it is over, nothing else is sent.
    pub(super) setup: Option<Setup>,
    /// Empty once the connection is ending. The link is beside the first.
    pub(super) rails: Vec<Rail>,
    /// Ours, of each rail.
    pub(super) ports: Vec<Port>,
    /// Of each rail, by the id of a context.
    costs: FxHashMap<Option<u64>, Vec<Cost>>,
    pub(super) pins: Pins,
    /// The jobs that have chains left to post, oldest first.
    pub(super) queue: VecDeque<u64>,
    pub(super) slots: Option<Slots>,
    /// Where the peer's slots for us are, and their key.
    pub(super) peers_slots: Option<(u64, u32)>,
    pub(super) failure: Option<Error>,
}

/// From a context's GPU, or else from host memory.
pub(super) fn costs_of(ports: &[Port], context: Option<&Context>) -> Vec<Cost> {
    let seat = context.and_then(|context| Seat::of_gpu(SYSFS.as_ref(), &context.gpu().pci_address().ok()?));
    rdma::costs(ports, seat.as_ref())
}

/// Other ports work, but may be fewer or farther.
pub(super) fn warn_of_loss(cause: &str) {
    warn_of(vec![format!("RDMA goes without {cause}; if that is as meant, leave it out of net_devices")]);
}

impl Rdma {
    pub(super) fn costs(&mut self, context: Option<&Context>) -> &[Cost] {
        self.costs.entry(context.map(Context::id)).or_insert_with(|| costs_of(&self.ports, context))
    }

    pub(super) fn arm(&mut self) {
        let armed = self.rails.iter_mut().try_for_each(Rail::arm);
        self.failure = self.failure.take().or(armed.err());
    }
}

impl Engine {
    /// At least one, or why each cannot be used.
    pub(super) fn open_ports(&mut self) -> Result<Vec<OpenPort>> {
        if let Some((_, ports)) = self.cards.survey.as_ref().filter(|(when, _)| when.elapsed() < SURVEY_LASTS)
        {
            return ports.clone();
        }
        let (mut open, mut causes) = (Vec::new(), Vec::new());
        for port in rdma::ports(SYSFS.as_ref(), &self.settings, &self.interfaces) {
            match self.settings.net_devices.allows_device(&port.name()).then(|| self.open_port(&port)) {
                Some(Ok(port)) => open.push(port),
                Some(Err(cause)) => causes.push(format!("{}: {cause}", port.name())),
                None => {}
            }
        }
        open.truncate(MAX_PORTS);
        if !open.is_empty() {
            causes.iter().for_each(|cause| warn_of_loss(cause));
        }
        let none =
            || Error::new(ErrorKind::Unreachable, format!("no RDMA port can be used: {}", causes.join("; ")));
        let ports = if open.is_empty() { Err(none()) } else { Ok(open) };
        self.cards.survey.insert((Instant::now(), ports)).1.clone()
    }

    fn open_port(&mut self, port: &Port) -> Result<OpenPort, Box<dyn std::error::Error>> {
        let gid = port.gid.clone()?;
        let device = match self.cards.devices.get(&port.device) {
            Some(device) => device.clone(),
            None => {
                let device = Device::open(&port.device)?;
                self.network.watch_card(&device)?;
                self.cards.devices.entry(port.device.clone()).or_insert(device).clone()
            }
        };
        let limits = device.limits(port.number)?;
        if limits.max_depth < DEPTH || limits.max_reads == 0 {
            return Err("its queues are too short, or it cannot read".into());
        }
        Ok(OpenPort { port: port.clone(), gid, device, limits })
    }

    /// Of a connection that has finished setting it up, and has not begun to end.
    pub(super) fn working_rdma(&mut self, peer: Peer) -> Option<&mut Rdma> {
        self.connections[peer]
            .rdma
            .as_deref_mut()
            .filter(|rdma| rdma.setup.is_none() && !rdma.rails.is_empty())
    }

    /// From here on no card touches the application's memory for this connection, whichever side had asked it to.
    pub(super) fn close_rails(&mut self, peer: Peer) {
        let Some(rdma) = &mut self.connections[peer].rdma else { return };
        rdma.rails.clear();
        (rdma.setup, rdma.pins) = Default::default();
        self.jobs.values_mut().filter(|job| job.peer == peer).for_each(|job| job.on_rails = 0);
    }

    /// The buffers are about to go back to the application.
    pub(super) fn unpin_everywhere(&mut self, buffers: &[Arc<Local>]) {
        for &peer in &self.network.peers {
            if let Some(rdma) = &mut self.connections[peer].rdma {
                buffers.iter().for_each(|buffer| rdma.pins.unpin(buffer));
            }
        }
    }
}
