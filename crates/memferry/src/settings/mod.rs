//! A worker's settings: from its builder, else `MEMFERRY_*`, else `UCX_*`, else the default.

mod lists;
mod table;
mod transports;
mod values;

use std::ops::RangeInclusive;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use self::lists::List;
pub(crate) use self::table::{Entry, TABLE};
use self::transports::Transports;
use self::values::{clean, nearest};
use crate::Error;
use crate::error::Result;
use crate::protocol::handshake::WorkerName;
use crate::protocol::placement::{Mnnvl, Switches};
use crate::sys::sysfs;

/// Our environment variables that are not worker settings. An entry that ends in `_` is a prefix.
const OTHER_VARIABLES: [&str; 6] = [
    "MEMFERRY_CUDA_LIBRARY",
    "MEMFERRY_HOOKS_LOG",
    "MEMFERRY_UCP_ALIASES",
    "MEMFERRY_VERBS_LIBRARY",
    "MEMFERRY_SIM_",
    "MEMFERRY_TEST_",
];

/// A worker's resolved settings. The table in `table.rs` says what each means.
#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) name: WorkerName,
    pub(crate) transports: Transports,
    pub(crate) net_devices: List,
    pub(crate) ib_gid_index: Option<u8>,
    pub(crate) ib_traffic_class: Option<u8>,
    /// The partition, without the bit for full membership.
    pub(crate) ib_pkey: Option<u16>,
    pub(crate) ib_service_level: u8,
    shm_devices: List,
    acc_devices: List,
    self_devices: List,
    strict: bool,
    pub(crate) token: Option<String>,
    pub(crate) listen_without_token: bool,
    pub(crate) encrypt: bool,
    pub(crate) tcp_port_range: Option<RangeInclusive<u16>>,
    pub(crate) io_threads: u8,
    pub(crate) socket_dir: Option<String>,
    pub(crate) connect_timeout: Duration,
    pub(crate) keepalive_timeout: Option<Duration>,
    pub(crate) answer_timeout: Option<Duration>,
    pub(crate) receive_budget: u64,
    pub(crate) host_id: Option<String>,
    mnnvl: Mnnvl,
    rendezvous_threshold: [u64; 2],
    gpu_eager_limit: u64,
    process_vm: bool,
    pub(crate) allow_ptrace: bool,
    pub(crate) copy_threads: Option<u8>,
    pub(crate) pin_limit: Option<u64>,
    pub(crate) gpu_share: u8,
    pub(crate) copy_engine_threshold: Option<u64>,
    pub(crate) gpu_staging: u64,
    pub(crate) gpu_peer_access: bool,
    pub(crate) gpu_mapping_cache: bool,
    pub(crate) idle_gpu_mappings: u64,
    pub(crate) idle_gpu_bytes: u64,
    pub(crate) attribute_cache: bool,
    pub(crate) explain: bool,
    pub(crate) log_level: Option<LevelFilter>,
    /// The settings that the builder or the environment gave.
    pub(crate) given: Vec<Given>,
}

pub(crate) struct Given {
    pub(crate) name: &'static str,
    pub(crate) value: String,
    /// The environment variable that gave the value, or `None` if the builder did.
    pub(crate) variable: Option<String>,
}

impl Entry {
    pub(crate) fn variable(&self) -> String {
        format!("MEMFERRY_{}", self.name.to_uppercase())
    }

    fn variables(&self) -> impl Iterator<Item = String> {
        [self.variable()].into_iter().chain(self.ucx.map(str::to_owned))
    }

    /// Finds a setting by its name or either of its variables, ignoring case.
    fn find(name: &str) -> Result<&'static Self> {
        let is_it = |entry: &&Self| {
            entry
                .variables()
                .chain([entry.name.to_owned()])
                .any(|known| known.eq_ignore_ascii_case(clean(name)))
        };
        TABLE.iter().find(is_it).ok_or_else(|| {
            let known = TABLE.iter().flat_map(|entry| [Some(entry.name), entry.ucx]).flatten();
            let guess = nearest(name, known).map_or("", |(_, guess)| guess);
            Error::invalid(format!("there is no setting `{name}`; did you mean `{guess}`?"))
        })
    }

    /// The setting's value in the environment. An empty variable counts as unset.
    fn in_environment(&self) -> Result<Option<Given>> {
        for variable in self.variables() {
            let value = std::env::var_os(&variable).unwrap_or_default();
            let value =
                value.to_str().ok_or_else(|| Error::invalid(format!("{variable} is not valid UTF-8")))?;
            if !clean(value).is_empty() {
                return Ok(Some(Given {
                    name: self.name,
                    value: clean(value).to_owned(),
                    variable: Some(variable),
                }));
            }
        }
        Ok(None)
    }
}

impl Settings {
    pub(crate) fn resolve(from_builder: &[(String, String)]) -> Result<Self> {
        let given = |(name, value): &(String, String)| {
            Ok(Given { name: Entry::find(name)?.name, value: clean(value).to_owned(), variable: None })
        };
        let mut from_builder: Vec<_> = from_builder.iter().rev().map(given).collect::<Result<_>>()?;
        let mut settings = Self::default();
        for entry in TABLE {
            let given = from_builder.extract_if(.., |given| given.name == entry.name).next();
            let given = given.map_or_else(|| entry.in_environment(), |given| Ok(Some(given)))?;
            let value = given.as_ref().map_or(entry.default, |given| &given.value);
            (entry.apply)(&mut settings, value).map_err(|expected| {
                let name = given.as_ref().and_then(|given| given.variable.as_deref()).unwrap_or(entry.name);
                Error::invalid(format!("{name} is `{value}`: {expected}"))
            })?;
            settings.given.extend(given);
        }
        Ok(settings)
    }

    /// A setting as the user wrote it, to quote in a message. `None` if it was not given.
    pub(crate) fn quote(&self, name: &str) -> Option<String> {
        let given = self.given.iter().find(|given| given.name == name)?;
        Some(format!("{}={}", given.variable.as_deref().unwrap_or(name), given.value))
    }

    pub(crate) fn switches(&self) -> Switches {
        let has = |transport| self.transports.has(transport);
        let shares_memory = self.shm_devices.allows_device("memory");
        Switches {
            to_itself: has("self") && self.self_devices.allows_device("memory"),
            shm: (has("posix") || has("sysv")) && shares_memory,
            process_vm: has("cma") && shares_memory && self.process_vm,
            tcp: has("tcp"),
            rdma: has("rc") && rdma_ports().iter().any(|port| self.net_devices.allows_device(port)),
            cuda_ipc: has("cuda_ipc") && self.shm_devices.allows_device("cuda"),
            gpu_staging: has("cuda_copy") && self.acc_devices.allows_device("cuda"),
            mnnvl: self.mnnvl,
            strict: self.strict,
            encrypt: self.encrypt,
        }
    }

    pub(crate) fn rendezvous_threshold(&self, same_host: bool) -> u64 {
        self.rendezvous_threshold[usize::from(!same_host)]
    }

    /// The size from which a message from GPU memory waits for its receive.
    pub(crate) fn gpu_rendezvous_threshold(&self) -> u64 {
        self.rendezvous_threshold.into_iter().fold(self.gpu_eager_limit.saturating_add(1), u64::min)
    }

    /// Warnings about settings that are valid but may not do what the user expects.
    pub(crate) fn notes(&self, interfaces: &[&str]) -> Vec<String> {
        let mut notes = misspelt_variables();
        let mut note =
            |name, note: String| notes.push(format!("{}: {note}", self.quote(name).unwrap_or_default()));
        if !self.transports.passed_over.is_empty() {
            note(
                "transports",
                format!("passing over {}, which memferry lacks", self.transports.passed_over.join(", ")),
            );
        }
        let ports = rdma_ports();
        let has_rdma = self.switches().rdma;
        if self.transports.asks_for_rdma && !has_rdma {
            note(
                "transports",
                "passing over RDMA, because there is no NIC that net_devices allows".to_owned(),
            );
        }
        let on_network: Vec<_> = interfaces.iter().copied().chain(ports.iter().map(String::as_str)).collect();
        for (name, list, devices) in [
            ("net_devices", &self.net_devices, &on_network[..]),
            ("shm_devices", &self.shm_devices, &["memory", "cuda"]),
            ("acc_devices", &self.acc_devices, &["cuda"]),
            ("self_devices", &self.self_devices, &["memory"]),
        ] {
            for unknown in list.unmatched(devices) {
                let guess = nearest(unknown, devices.iter().copied()).map_or("none", |(_, guess)| guess);
                note(
                    name,
                    format!(
                        "`{unknown}` is no device of that class that memferry can use; the nearest is `{guess}`"
                    ),
                );
            }
        }
        if !has_rdma
            && !interfaces.is_empty()
            && !interfaces.iter().any(|name| self.net_devices.allows_device(name))
        {
            let outcome =
                if self.net_devices.allows_by_name() { "uses them all" } else { "reaches only listeners" };
            note("net_devices", format!("that leaves no interface, so TCP {outcome}"));
        }
        notes
    }
}

fn rdma_ports() -> Vec<String> {
    sysfs::rdma_port_names(sysfs::SYSFS.as_ref())
}

/// A warning for each unknown `MEMFERRY_*` variable. Most of UCX's variables mean nothing here, so an unknown `UCX_*`
/// gets one only if it is close to one of ours, or is one of ours for a single transport.
fn misspelt_variables() -> Vec<String> {
    let known: Vec<_> =
        TABLE.iter().flat_map(Entry::variables).chain(OTHER_VARIABLES.map(str::to_owned)).collect();
    let note = |name: String| {
        let prefix =
            ["MEMFERRY_", "UCX_"].into_iter().find(|prefix| name.to_uppercase().starts_with(prefix))?;
        if known.contains(&name)
            || OTHER_VARIABLES.iter().any(|other| other.ends_with('_') && name.starts_with(other))
        {
            return None;
        }
        if let Some(general) = for_all_rdma_transports(&name) {
            let is_set = std::env::var_os(&general).is_some();
            return (!is_set).then(|| format!("{name} is ignored; set {general} instead"));
        }
        let is_candidate = |known: &&String| known.starts_with(prefix) && !known.ends_with('_');
        // The user may have put our prefix on UCX's name for a setting.
        let renamed = Entry::find(&name.replacen("MEMFERRY_", "UCX_", 1)).ok().map(Entry::variable);
        let like = renamed.as_deref().filter(|_| prefix == "MEMFERRY_").unwrap_or(&name);
        let (edits, guess) = nearest(like, known.iter().filter(is_candidate).map(String::as_str))?;
        let is_near = edits <= 1 + usize::from(name.len() > 16);
        (prefix == "MEMFERRY_" || is_near).then(|| format!("{name} is no setting; did you mean {guess}?"))
    };
    std::env::vars_os().filter_map(|(name, _)| note(name.into_string().ok()?)).collect()
}

/// UCX lets a variable such as `UCX_IB_SL` be given for one transport, as `UCX_RC_MLX5_SL`. Returns the former for the
/// latter, if it is one of our settings.
fn for_all_rdma_transports(variable: &str) -> Option<String> {
    const TRANSPORTS: [&str; 5] = ["UCX_RC_MLX5_", "UCX_RC_VERBS_", "UCX_RC_", "UCX_DC_MLX5_", "UCX_DC_"];
    let key = TRANSPORTS.into_iter().find_map(|transport| variable.strip_prefix(transport))?;
    Some(format!("UCX_IB_{key}")).filter(|general| TABLE.iter().any(|entry| entry.ucx == Some(general)))
}
