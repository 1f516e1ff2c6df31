//! Lists this host's links and devices, and tests each where that is possible.

use std::fmt::Display;

use rustix::process::getpid;

use super::{Capabilities, DeviceClass, Gpu, Hindrance, numa_node};
use crate::link::{LinkMemory, RdmaChannel};
use crate::nic;
use crate::settings::Settings;
use crate::sys;
use crate::sys::blocking::MayBlock;
use crate::sys::process::{self, OtherProcess};
use crate::sys::socket::{Socket, abstract_name};
use crate::sys::socket_file::SocketFile;
use crate::topology::rdma::{self, Port};
use crate::topology::{self, Interface};

/// A way for messages to travel between two workers.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Link {
    /// `shm`, `rdma` or `tcp`.
    pub name: &'static str,
    /// Why the link cannot be used, or `None` if it can.
    pub unavailable: Option<Hindrance>,
}

/// A transport on a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Device {
    /// The device's name in the device list of its class.
    pub name: String,
    /// Which device list selects the device.
    pub class: DeviceClass,
    /// The transport's name in the setting `transports`.
    pub transport: &'static str,
    /// What the device can do.
    pub capabilities: Capabilities,
    /// The addresses of a network interface, or the GID of an RDMA port.
    pub addresses: Vec<std::net::IpAddr>,
    /// The speed of a network interface or RDMA port, if it reports one.
    pub megabits_per_second: Option<u32>,
    /// The NUMA node that the device is attached to.
    pub numa_node: Option<u32>,
    /// Why the device cannot be used, or `None` if it can.
    pub unavailable: Option<Hindrance>,
}

/// Unless `is_on`, a hindrance that quotes those of the named settings that the user gave.
fn switched_off(is_on: bool, settings: &Settings, names: &[&str]) -> Option<Hindrance> {
    let given: Vec<_> = names.iter().filter_map(|name| settings.quote(name)).collect();
    (!is_on).then(|| Hindrance::new(format!("switched off by {}", given.join(" or ")), "allow it there"))
}

fn failure<T>(result: Result<T, impl Display>, doing: &str, cure: &str) -> Option<Hindrance> {
    result.err().map(|cause| Hindrance::new(format!("cannot {doing}: {cause}"), cure))
}

fn shm_hindrance(settings: &Settings) -> Option<Hindrance> {
    let id = sys::random().unwrap_or_default();
    let cure = "check the sandbox's rules and the limit on open files";
    switched_off(settings.switches().shm, settings, &["transports", "shm_devices"])
        .or_else(|| {
            LinkMemory::create(&MayBlock::OUTSIDE_LOCK).err().map(|error| Hindrance::new(error, cure))
        })
        .or_else(|| {
            failure(abstract_name(id).and_then(|name| Socket::listen(&name)), "listen on a Unix socket", cure)
        })
        .or_else(|| {
            let directory = settings.socket_dir.as_ref()?;
            let cure = "name a directory that exists, can be written, and has a path of at most 64 bytes";
            failure(SocketFile::listen(directory, id), &format!("listen in the socket_dir {directory}"), cure)
        })
}

/// Tries `process_vm_readv` on this process. Whether it works on another is known only once there is a peer.
pub(super) fn process_vm_hindrance(settings: &Settings) -> Option<Hindrance> {
    let works_on_itself =
        || process::own_info().is_ok_and(|info| process::probe(OtherProcess { pid: getpid(), info }).read);
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let may_trace_all = rustix::thread::capabilities(None)
        .is_ok_and(|sets| sets.effective.contains(rustix::thread::CapabilitySet::SYS_PTRACE));
    switched_off(settings.switches().process_vm, settings, &["transports", "shm_devices", "process_vm"])
        .or_else(|| match scope.trim() {
            _ if !works_on_itself() => Some(Hindrance::new(
                "a sandbox denies process_vm_readv",
                "use SharedBuffer, or give the container CAP_SYS_PTRACE",
            )),
            "1" if !may_trace_all && !settings.allow_ptrace => Some(Hindrance::new(
                "Yama's ptrace_scope is 1",
                "set allow_ptrace in one of the two processes, or use SharedBuffer",
            )),
            scope @ ("2" | "3") if !may_trace_all || scope == "3" => {
                Some(Hindrance::new(format!("Yama's ptrace_scope is {scope}"), "use SharedBuffer"))
            }
            _ => None,
        })
}

/// Tests the port by creating the queues that a connection would, so that a low locked-memory limit shows up too.
pub(super) fn port_hindrance(settings: &Settings, port: &Port) -> Option<Hindrance> {
    let may_block = &MayBlock::OUTSIDE_LOCK;
    let try_out = || RdmaChannel::new(&*nic::open(&port.device, may_block)?, port, may_block);
    switched_off(settings.transports.has("rc"), settings, &["transports"])
        .or_else(|| {
            switched_off(settings.net_devices.allows_device(&port.name()), settings, &["net_devices"])
        })
        .or_else(|| port.gid.as_ref().err().map(|cause| Hindrance::new(cause, "")))
        .or_else(|| try_out().err().map(|error| Hindrance::new(error, "")))
}

pub(super) fn devices(
    settings: &Settings,
    interfaces: &[Interface],
    gpus: &Result<Vec<Gpu>, Hindrance>,
) -> Vec<Device> {
    use Capabilities as Can;
    use DeviceClass::{Accelerator, Loopback, Network, SharedMemory};

    let device = |name: &str, class, transport, capabilities, unavailable| Device {
        name: name.to_owned(),
        class,
        transport,
        capabilities,
        addresses: Vec::new(),
        megabits_per_second: None,
        numa_node: None,
        unavailable,
    };
    let switches = settings.switches();
    let everything = Can::MESSAGES | Can::HOST_MEMORY | Can::GPU_MEMORY;
    let off = |is_on, list| switched_off(is_on, settings, &["transports", list]);
    let on_gpu = |is_on, list| off(is_on, list).or(gpus.as_ref().err().cloned());
    let is_on_fabric = gpus.iter().flatten().any(|gpu| gpu.not_inter_node.is_none());
    let by_ipc = Can::GPU_MEMORY.with(Can::INTER_NODE, is_on_fabric);
    let mut devices = vec![
        device("memory", Loopback, "self", everything, off(switches.to_itself, "self_devices")),
        device("memory", SharedMemory, "posix", everything, shm_hindrance(settings)),
        device("memory", SharedMemory, "cma", Can::HOST_MEMORY, process_vm_hindrance(settings)),
        device("cuda", SharedMemory, "cuda_ipc", by_ipc, on_gpu(switches.cuda_ipc, "shm_devices")),
        device(
            "cuda",
            Accelerator,
            "cuda_copy",
            Can::GPU_MEMORY,
            on_gpu(switches.gpu_staging, "acc_devices"),
        ),
    ];
    devices.extend(rdma::ports(crate::sys::sysfs::SYSFS.as_ref(), settings, interfaces).iter().map(|port| {
        Device {
            addresses: port.gid.iter().map(|(gid, _)| gid.address().to_canonical()).collect(),
            megabits_per_second: port.megabits,
            numa_node: port.pci_location.as_ref().and_then(|pci_location| pci_location.numa_node),
            ..device(
                &port.name(),
                Network,
                "rc",
                everything | Can::INTER_NODE,
                port_hindrance(settings, port),
            )
        }
    }));
    let usable = topology::usable(interfaces, settings);
    devices.extend(interfaces.iter().map(|interface| {
        let name = &interface.name;
        let addresses: Vec<_> = interface.addresses.iter().map(|(ip, _)| *ip).collect();
        let unavailable = switched_off(switches.tcp, settings, &["transports"])
            .or((!interface.is_running)
                .then(|| Hindrance::new("it is down, or has no carrier", "see `ip link`")))
            .or_else(|| {
                switched_off(usable.iter().any(|usable| usable.name == *name), settings, &["net_devices"])
            });
        let capabilities = everything.with(Can::INTER_NODE, !addresses.iter().all(|ip| ip.is_loopback()));
        Device {
            addresses,
            megabits_per_second: interface.megabits,
            numa_node: numa_node(&format!("/sys/class/net/{name}/device")),
            ..device(name, Network, "tcp", capabilities, unavailable)
        }
    }));
    devices
}

pub(super) fn links(settings: &Settings, devices: &[Device]) -> Vec<Link> {
    let of = |transport| devices.iter().filter(move |device| device.transport == transport);
    let no_interface =
        || Hindrance::new("no network interface is up", "bring one up, or share the host's network");
    let tcp = switched_off(settings.switches().tcp, settings, &["transports"])
        .or_else(|| of("tcp").all(|device| device.unavailable.is_some()).then(no_interface));
    let no_nic = Hindrance::new("this host has no InfiniBand or RoCE NIC", "");
    // The fault of a port that the settings allow says more than that they switch another off.
    let allowed_port =
        of("rc").find(|port| settings.transports.has("rc") && settings.net_devices.allows_device(&port.name));
    let rdma = of("rc").all(|port| port.unavailable.is_some()).then(|| match allowed_port {
        Some(Device { name, unavailable: Some(why), .. }) => {
            Hindrance { cause: format!("{name} cannot be used: {}", why.cause), cure: why.cure.clone() }
        }
        _ => of("rc").find_map(|port| port.unavailable.clone()).unwrap_or(no_nic),
    });
    vec![
        Link { name: "shm", unavailable: of("posix").find_map(|device| device.unavailable.clone()) },
        Link { name: "rdma", unavailable: rdma },
        Link { name: "tcp", unavailable: tcp },
    ]
}
