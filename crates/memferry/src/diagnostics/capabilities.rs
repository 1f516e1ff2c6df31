//! How devices are classed, and what they can do.

use std::fmt;

/// Which of the device-list settings selects a device. The class does not say how far the device reaches.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceClass {
    /// `net_devices`.
    Network,
    /// `shm_devices`. CUDA IPC is always of this class, even where it reaches other hosts.
    SharedMemory,
    /// `acc_devices`.
    Accelerator,
    /// `self_devices`.
    Loopback,
}

impl fmt::Display for DeviceClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Network => "net",
            Self::SharedMemory => "shm",
            Self::Accelerator => "acc",
            Self::Loopback => "self",
        })
    }
}

/// A set of things that a device can do. A later release may add flags, and never changes the bit of one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Capabilities(u64);

impl Capabilities {
    /// The device carries a link's messages.
    pub const MESSAGES: Self = Self(1 << 0);
    /// The device moves host memory in bulk.
    pub const HOST_MEMORY: Self = Self(1 << 1);
    /// The device moves GPU memory in bulk.
    pub const GPU_MEMORY: Self = Self(1 << 2);
    /// The device reaches other hosts.
    pub const INTER_NODE: Self = Self(1 << 3);

    /// Whether this set has every flag of `other`.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The flags as an integer, for a foreign interface.
    pub const fn bits(self) -> u64 {
        self.0
    }

    /// The name of each flag in the set.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        let names = [
            (Self::MESSAGES, "messages"),
            (Self::HOST_MEMORY, "host-memory"),
            (Self::GPU_MEMORY, "gpu-memory"),
            (Self::INTER_NODE, "inter-node"),
        ];
        names.into_iter().filter(move |(flag, _)| self.contains(*flag)).map(|(_, name)| name)
    }

    pub(super) fn with(self, other: Self, condition: bool) -> Self {
        Self(self.0 | if condition { other.0 } else { 0 })
    }
}

impl std::ops::BitOr for Capabilities {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.with(other, true)
    }
}
