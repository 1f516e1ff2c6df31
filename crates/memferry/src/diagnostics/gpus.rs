//! The GPUs, and their place in an NVLink domain.

use std::fmt;
use std::str::FromStr;

use super::{Hindrance, numa_node};
use crate::Error;
use crate::device::cuda::fabric::Examination;
use crate::device::cuda::{self, GpuInfo, uuid_text};
use crate::protocol::obstacle::Obstacle;
use crate::protocol::placement::{Mnnvl, Switches};

/// A partition of an NVLink cluster. It prints and parses as `CLUSTER-UUID:CLIQUE-ID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Clique(pub(super) ([u8; 16], u32));

impl fmt::Display for Clique {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", uuid_text(&self.0.0), self.0.1)
    }
}

impl FromStr for Clique {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = |(cluster, id): (&str, &str)| {
            Some(Self((
                u128::from_str_radix(&cluster.replace('-', ""), 16).ok()?.to_be_bytes(),
                id.parse().ok()?,
            )))
        };
        let clique = text.trim().split_once(':').and_then(parse);
        clique.ok_or_else(|| {
            Error::invalid(format!("`{text}` is not CLUSTER-UUID:CLIQUE-ID, as `memferry info` prints it"))
        })
    }
}

/// A GPU that this process can see.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// The GPU's ordinal in this process.
    pub ordinal: u32,
    /// The GPU's model name.
    pub name: String,
    /// The UUID, as `nvidia-smi` prints it.
    pub uuid: String,
    /// The PCI address, as sysfs names it.
    pub pci_address: Option<String>,
    /// The NUMA node that the GPU is attached to.
    pub numa_node: Option<u32>,
    /// The ordinals of the other GPUs whose memory this one can map.
    pub peers: Vec<u32>,
    /// The multi-node NVLink domain that the GPU is in.
    pub clique: Option<Clique>,
    /// Why CUDA IPC does not reach other hosts from this GPU, or `None` if it does.
    pub not_inter_node: Option<Hindrance>,
}

/// Describes every GPU. This initialises CUDA, but creates no context.
pub(super) fn gpus(switches: Switches) -> Result<Vec<Gpu>, Hindrance> {
    let all = cuda::gpus().map_err(|error| {
        Hindrance::new(
            error,
            "install the NVIDIA driver, give the container a GPU, and check CUDA_VISIBLE_DEVICES",
        )
    })?;
    let describe = |gpu: &GpuInfo| {
        let (pci_address, examination) = (gpu.pci_address().ok(), Examination::of(gpu));
        let peers = all.iter().filter(|other| gpu.reaches(other).unwrap_or(false));
        Gpu {
            ordinal: gpu.ordinal as u32,
            name: gpu.name.clone(),
            uuid: format!("GPU-{}", uuid_text(&gpu.uuid)),
            numa_node: pci_address
                .as_ref()
                .and_then(|address| numa_node(&format!("/sys/bus/pci/devices/{address}"))),
            pci_address,
            peers: peers.map(|other| other.ordinal as u32).collect(),
            clique: examination.membership().clique.map(Clique),
            not_inter_node: hindrance(switches, examination),
        }
    };
    Ok(all.iter().map(describe).collect())
}

fn hindrance(switches: Switches, examination: Examination) -> Option<Hindrance> {
    Some(match examination {
        _ if !switches.cuda_ipc => Hindrance::new("CUDA IPC is switched off", Obstacle::CudaIpcOff.cure()),
        _ if switches.mnnvl == Mnnvl::No => {
            Hindrance::new("multi-node NVLink is switched off", Obstacle::MnnvlOff.cure())
        }
        Examination { clique: Err(none), .. } => {
            Hindrance::new(none.cause, "on a multi-node NVLink system, check Fabric in `nvidia-smi -q`")
        }
        Examination { imex_failure, .. } => {
            Hindrance::new(format!("IMEX does not work: {}", imex_failure?), Obstacle::NoImex.cure())
        }
    })
}
