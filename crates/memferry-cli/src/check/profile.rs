//! What a rank says about itself and its host.

use std::collections::BTreeMap;

use anyhow::Result;
use memferry::Worker;
use memferry::diagnostics::{self, Gpu, Inventory};
use memferry_cuda::Context;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::launcher::Job;
use super::ports::Port;
use crate::{inventory_as_json, output};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Profile {
    pub(super) rank: usize,
    pub(super) job_size: usize,
    pub(super) version: String,
    /// Ranks with the same id are on one host.
    pub(super) host_id: String,
    pub(super) host_name: String,
    pub(super) kernel: String,
    /// How many processors the rank may run on.
    pub(super) processors: usize,
    pub(super) locked_memory_limit: Option<u64>,
    pub(super) open_files_limit: Option<u64>,
    pub(super) gpu: Option<RankGpu>,
    /// Why the rank sees no GPU, with the cure.
    pub(super) no_gpu: Option<String>,
    pub(super) ports: Vec<Port>,
    /// Why RDMA cannot be used, with the cure.
    pub(super) no_rdma: Option<String>,
    /// Each RDMA port that cannot be used although others can, with the cause.
    pub(super) lost_ports: Vec<String>,
    pub(super) has_simulated_nics: bool,
    /// The settings that are not at their defaults. A token's value is hidden.
    pub(super) settings: BTreeMap<String, String>,
    /// What `memferry info` says of settings that may not do what was meant, such as a misspelt variable.
    pub(super) notes: Vec<String>,
    /// What `memferry info --json` prints, without the devices' addresses. The coordinator keeps one for each host.
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub(super) inventory: Value,
}

/// The GPU that a rank works on.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct RankGpu {
    pub(super) ordinal: u32,
    pub(super) name: String,
    pub(super) uuid: String,
    /// Why no context could be created on it.
    pub(super) failure: Option<String>,
}

impl RankGpu {
    /// Assigns a host's GPUs to its ranks round-robin. If the launcher shows each rank only one GPU, the rank takes
    /// that.
    fn take(gpus: &[Gpu], local_rank: usize) -> Option<Self> {
        let Gpu { ordinal, name, uuid, .. } = gpus.get(local_rank.checked_rem(gpus.len())?)?.clone();
        // As the process's only context, this is where buffers are allocated and what RDMA's rails are chosen for.
        let failure = Context::primary(ordinal as i32).err().map(|error| error.to_string());
        Some(Self { ordinal, name, uuid, failure })
    }
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

impl Profile {
    /// Looks at the host, and creates a context on the rank's GPU.
    pub(super) fn of(job: &Job) -> Result<Self> {
        let inventory = diagnostics::inventory(&Worker::builder())?;
        let rdma = inventory.links.iter().find(|link| link.name == "rdma");
        let no_rdma = rdma.and_then(|link| link.unavailable.as_ref()).map(ToString::to_string);
        let given = inventory.settings.iter().filter(|setting| setting.origin != "default");
        Ok(Self {
            rank: job.rank,
            job_size: job.size,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            host_id: inventory.host_id.clone().unwrap_or_else(host_name),
            host_name: host_name(),
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            processors: std::thread::available_parallelism().map_or(1, usize::from),
            locked_memory_limit: getrlimit(Resource::Memlock).current,
            open_files_limit: getrlimit(Resource::Nofile).current,
            gpu: inventory.gpus.as_ref().ok().and_then(|gpus| RankGpu::take(gpus, job.local_rank)),
            no_gpu: inventory.gpus.as_ref().err().map(ToString::to_string),
            ports: Port::all_usable(&inventory),
            lost_ports: if no_rdma.is_none() { lost_ports(&inventory) } else { Vec::new() },
            no_rdma,
            has_simulated_nics: std::env::var_os("MEMFERRY_SIM_SYSFS").is_some(),
            settings: given.map(|setting| (setting.name.to_owned(), setting.value.clone())).collect(),
            notes: inventory.notes.clone(),
            inventory: without_addresses(inventory),
        })
    }

    /// The rank's GPU, if it works.
    pub(super) fn usable_gpu(&self) -> Option<&RankGpu> {
        self.gpu.as_ref().filter(|gpu| gpu.failure.is_none())
    }

    pub(super) fn has_simulated_gpu(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| output::is_simulated(&gpu.name))
    }
}

/// Describes each RDMA port that cannot be used, except those that a setting switches off.
fn lost_ports(inventory: &Inventory) -> Vec<String> {
    let ports = inventory.devices.iter().filter(|device| device.transport == "rc");
    let unusable = ports.filter_map(|port| Some((&port.name, port.unavailable.as_ref()?)));
    let lost = unusable.filter(|(_, why)| !why.cause.starts_with("switched off"));
    lost.map(|(name, why)| format!("the port {name} cannot be used: {why}")).collect()
}

fn without_addresses(mut inventory: Inventory) -> Value {
    inventory.devices.iter_mut().for_each(|device| device.addresses.clear());
    inventory_as_json(&inventory)
}
