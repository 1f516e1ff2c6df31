//! Every setting. The parser, `memferry info` and `docs/settings.md` all come from here.

use std::ops::RangeInclusive;
use std::time::Duration;

use tracing::level_filters::LevelFilter;

use super::Settings;
use super::lists::List;
use super::transports::Transports;
use super::values::{NO, Parsed, TRY, YES, bytes, choice, clean, count, duration, percent, switch};
use crate::protocol::handshake::WorkerName;
use crate::protocol::placement::Mnnvl;
use crate::protocol::rails::FULL_MEMBER;

/// Messages from this size on are not sent inline. Below it, two copies are quicker than a round trip.
const AUTO_RENDEZVOUS: u64 = (32 << 10) + 1;
/// The highest threshold, even for `inf`, because an inline message is held whole in the receiver's memory.
const MAX_RENDEZVOUS: u64 = 64 << 20;

pub(crate) struct Entry {
    /// The setting's name. Its variable is `MEMFERRY_` followed by the name in capitals.
    pub(crate) name: &'static str,
    pub(crate) ucx: Option<&'static str>,
    pub(crate) default: &'static str,
    pub(crate) meaning: &'static str,
    pub(super) apply: fn(&mut Settings, &str) -> Parsed<()>,
}

macro_rules! table {
    ($($name:ident $(| $ucx:ident)? = $default:literal, $parse:expr, $meaning:literal;)*) => {
        pub(crate) const TABLE: &[Entry] = &[$(Entry {
            name: stringify!($name),
            ucx: [$(Some(stringify!($ucx)),)? None][0],
            default: $default,
            meaning: $meaning,
            apply: |settings, text| $parse(text).map(|value| settings.$name = value),
        }),*];
    };
}

table! {
    name = "", name,
        "What peers call this worker in their errors, logs and metrics, such as `decode-3`. At most 128 bytes";
    transports | UCX_TLS = "all", Transports::parse,
        "The transports that may be used";
    net_devices | UCX_NET_DEVICES = "all", List::parse,
        "The RDMA ports to use, and the interfaces at which a worker's address reaches it and through which it reaches other addresses. It never affects CUDA IPC";
    ib_gid_index | UCX_IB_GID_INDEX = "auto", byte,
        "The index of each RDMA port's GID. `auto` prefers RoCE v2, an address of our own, and IPv4";
    ib_traffic_class | UCX_IB_TRAFFIC_CLASS = "auto", byte,
        "The traffic class of RoCE packets, by which switches know them as lossless. On RoCE v2, `auto` is the port's global class if it has one, and otherwise 106. Elsewhere it is 0";
    ib_pkey | UCX_IB_PKEY = "auto", partition,
        "The InfiniBand partition, such as `0x12`. `auto` is the port's first with full membership, or else its first";
    ib_service_level | UCX_IB_SL = "auto", service_level,
        "The service level on InfiniBand, or the Ethernet priority on RoCE, from 0 to 15. `auto` is 0";
    shm_devices | UCX_SHM_DEVICES = "all", List::parse,
        "`memory` for shared memory and `process_vm_*`, and `cuda` for CUDA IPC, between hosts too";
    acc_devices | UCX_ACC_DEVICES = "all", List::parse,
        "`cuda` for staging on the GPU";
    self_devices | UCX_SELF_DEVICES = "all", List::parse,
        "`memory` for a worker's direct copies to itself";
    strict = "no", switch,
        "Whether a slow path is an error, and not a warning. It holds for a connection if either side sets it";
    token = "", text,
        "The secret that this worker's listeners demand, and that it proves to others' listeners";
    listen_without_token = "no", switch,
        "Lets a listener beyond loopback admit anybody when there is no token";
    encrypt = "no", switch,
        "Encrypts TCP with TLS 1.3, and keeps data off RDMA and off NVLink between hosts. It holds for a connection if either side sets it";
    tcp_port_range | UCX_TCP_PORT_RANGE = "0", port_range,
        "The ports at which the worker, and a listener that asks for port 0, may listen, such as `20000-20099`. `0` lets the system choose";
    io_threads = "auto", io_threads,
        "The most threads that move this worker's bulk data over TCP, up to 32. With 0, the thread that drives the worker moves it. `auto` is half the processors that affinity and the cgroup's quota allow, up to 16, and 0 with fewer than 4";
    socket_dir = "", text,
        "A directory that containers share, through which they get shared memory across network namespaces";
    connect_timeout = "30s", duration,
        "How long making a connection may take";
    keepalive_timeout = "30s", timeout,
        "The longest outage of the network, or of a peer's host, that a connection survives, in whole seconds from 2 s to 9 h, or `inf`. A peer that is busy or stopped is no outage";
    answer_timeout = "inf", timeout,
        "How long a peer's worker may be silent before the connection ends, on any link and in the same range. It also ends the connection to a process that is stopped";
    receive_budget = "64 MiB", budget,
        "How much this worker holds, for each peer and kind of message, of what the application has not taken. At least 1 KiB";
    host_id = "", text,
        "Names this host in place of its boot id, for cloned machines that share one and sandboxes that fake one";
    mnnvl | UCX_CUDA_IPC_ENABLE_MNNVL = "try", mnnvl,
        "CUDA IPC between the hosts of an NVLink domain: `no`, `try`, or `yes`, which makes going without it a slow path";
    rendezvous_threshold | UCX_RNDV_THRESH = "auto", thresholds,
        "The size from which a message from host memory stays with its sender until it is received. `auto` is over 32 KiB, and `inf` 64 MiB. `intra:A,inter:B` sets it within and between hosts";
    gpu_eager_limit = "0", bytes,
        "The longest message or write from GPU memory that finishes without a receive. It is copied through host memory, unless its receive is already posted on the same host. It must be under the `rendezvous_threshold` too. Under libucp the default is 8 KiB";
    process_vm = "yes", switch,
        "Whether to try `process_vm_*`. Turn it off where a sandbox kills a process for trying";
    allow_ptrace = "no", switch,
        "Lets the user's other processes trace this one, so that `process_vm_*` works under Yama";
    copy_threads = "auto", byte,
        "How many threads make long copies in host memory. With 0, the thread that drives the worker makes them. `auto` is up to 7, and 0 where affinity or the cgroup's quota allow fewer than 6 processors";
    pin_limit = "auto", optional_bytes,
        "How much memory the process may have page-locked on request. `auto` is half of the machine's memory";
    gpu_share = "100", percent,
        "The most of a GPU's multiprocessors that the copy kernel takes, in percent";
    copy_engine_threshold = "auto", optional_bytes,
        "The size from which blocks go between a GPU and host memory by the copy engines, which take no multiprocessor. `auto` is 128 KiB, or 1 MiB before driver 12.8; smaller blocks are faster by the kernel";
    gpu_staging = "1 GiB", bytes,
        "The most GPU memory, for each context, in which to stage what neither side can export. One peer takes at most half";
    gpu_peer_access = "no", switch,
        "Lets memferry enable peer access between two GPUs of this process when it first copies between them. The application's own `cudaDeviceEnablePeerAccess` then reports that it is enabled already";
    gpu_mapping_cache | UCX_CUDA_IPC_CACHE = "yes", switch,
        "Whether peers' GPU memory stays mapped while unused. The setting applies to the whole process";
    idle_gpu_mappings | UCX_CUDA_IPC_CACHE_MAX_REGIONS = "4096", count,
        "How many such mappings stay. The setting applies to the whole process";
    idle_gpu_bytes | UCX_CUDA_IPC_CACHE_MAX_SIZE = "16 GiB", bytes,
        "How much memory they may cover. The setting applies to the whole process";
    attribute_cache | UCX_MEMTYPE_CACHE = "yes", yes_or_try,
        "Whether what is known about GPU pointers is remembered. If not, the driver is asked in full each time. The setting applies to the whole process";
    explain | UCX_PROTO_INFO = "no", explain,
        "Logs each kind of transfer on each endpoint once: its path, and why each faster one lost";
    log_level | UCX_LOG_LEVEL = "warn", level,
        "What goes to standard error in a program with no `tracing` subscriber: `off`, `error`, `warn`, `info` or `debug`. The setting applies to the whole process";
}

fn text(text: &str) -> Parsed<Option<String>> {
    Ok((!text.is_empty()).then(|| text.to_owned()))
}

fn name(text: &str) -> Parsed<WorkerName> {
    text.parse().map_err(|_| format!("expected at most {} bytes", WorkerName::new().capacity()))
}

fn timeout(text: &str) -> Parsed<Option<Duration>> {
    match duration(text) {
        Ok(timeout) if timeout == Duration::from_millis(u64::MAX) => Ok(None),
        Ok(timeout) if (2..=9 * 3600).contains(&timeout.as_secs()) => Ok(Some(timeout)),
        _ => Err("expected a time from 2s to 9h, such as 30s, or `inf`".to_owned()),
    }
}

fn budget(text: &str) -> Parsed<u64> {
    Some(bytes(text)?).filter(|&budget| budget >= 1 << 10).ok_or_else(|| "expected at least 1 KiB".to_owned())
}

fn byte(text: &str) -> Parsed<Option<u8>> {
    let number = text.parse().map(Some).or_else(|_| choice(text, &[(&["auto"], None)]));
    number.map_err(|_| "expected `auto`, or a number from 0 to 255".to_owned())
}

/// Parses a partition key. The bit for full membership is ignored, since the port's table decides that.
fn partition(text: &str) -> Parsed<Option<u16>> {
    if text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let key = match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u16::from_str_radix(digits, 16),
        None => text.parse(),
    };
    match key.map(|key| key & !FULL_MEMBER) {
        Ok(partition @ 1..) => Ok(Some(partition)),
        _ => Err("expected `auto`, or a partition key from 0x1 to 0x7fff".to_owned()),
    }
}

fn service_level(text: &str) -> Parsed<u8> {
    match byte(text) {
        Ok(None) => Ok(0),
        Ok(Some(level @ ..=15)) => Ok(level),
        _ => Err("expected `auto`, or a number from 0 to 15".to_owned()),
    }
}

fn port_range(text: &str) -> Parsed<Option<RangeInclusive<u16>>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|port| clean(port).parse::<u16>()) {
        [Ok(0), Ok(0)] => Ok(None),
        [Ok(first @ 1..), Ok(last)] if first <= last => Ok(Some(first..=last)),
        _ => Err("expected a port from 1 to 65535, a range such as 20000-20099, or 0 for any".to_owned()),
    }
}

fn io_threads(text: &str) -> Parsed<u8> {
    match byte(text) {
        Ok(Some(count @ ..=32)) => Ok(count),
        // Half of the processors are left for the application, or for a peer on the same host.
        Ok(None) => Ok(match std::thread::available_parallelism().map_or(1, usize::from) {
            ..4 => 0,
            processors => (processors / 2).min(16) as u8,
        }),
        _ => Err("expected `auto`, or a number from 0 to 32".to_owned()),
    }
}

fn optional_bytes(text: &str) -> Parsed<Option<u64>> {
    if text.eq_ignore_ascii_case("auto") { Ok(None) } else { bytes(text).map(Some) }
}

fn mnnvl(text: &str) -> Parsed<Mnnvl> {
    choice(text, &[(YES, Mnnvl::Yes), (NO, Mnnvl::No), (TRY, Mnnvl::Try)])
}

fn yes_or_try(text: &str) -> Parsed<bool> {
    choice(text, &[(YES, true), (NO, false), (TRY, true)])
}

/// Parses `explain`. `UCX_PROTO_INFO` may also be a pattern that selects operations, which counts as yes.
fn explain(text: &str) -> Parsed<bool> {
    if text.contains('*') {
        return Ok(true);
    }
    choice(text, &[(YES, true), (&["used"], true), (NO, false), (&["auto"], false)])
}

fn level(text: &str) -> Parsed<Option<LevelFilter>> {
    let levels: [(&[&str], _); 6] = [
        (&["off", "none"], LevelFilter::OFF),
        (&["error", "fatal", "critical"], LevelFilter::ERROR),
        (&["warn", "warning", "diag"], LevelFilter::WARN),
        (&["info"], LevelFilter::INFO),
        (&["debug"], LevelFilter::DEBUG),
        (&["trace", "req", "data", "async", "func", "poll"], LevelFilter::TRACE),
    ];
    choice(text, &levels).map(Some)
}

/// Parses the rendezvous thresholds: within a host, then between hosts.
fn thresholds(text: &str) -> Parsed<[u64; 2]> {
    let mut thresholds = [AUTO_RENDEZVOUS; 2];
    for entry in text.split(',').map(clean) {
        let (scope, size) = match entry.split_once(':') {
            Some((scope, size)) => {
                (choice(clean(scope), &[(&["intra"], [0, 0]), (&["inter"], [1, 1])])?, clean(size))
            }
            None if text.contains(',') => return Err("expected one size, or `intra:A,inter:B`".to_owned()),
            None => ([0, 1], entry),
        };
        let size = match size.starts_with(|c: char| c.is_ascii_digit()) {
            true => bytes(size)?,
            false => choice(size, &[(&["auto"], AUTO_RENDEZVOUS), (&["inf", "infinity"], u64::MAX)])
                .map_err(|expected| expected.replace("one of", "a size or one of"))?,
        };
        scope.into_iter().for_each(|index| thresholds[index] = size.min(MAX_RENDEZVOUS));
    }
    Ok(thresholds)
}
