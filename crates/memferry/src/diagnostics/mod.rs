//! What this host offers, and why a transfer takes the path that it does: `memferry info` and `memferry explain`.

mod capabilities;
mod devices;
mod explain;
mod gpus;
mod inventory;

use std::fmt;

pub use capabilities::{Capabilities, DeviceClass};
pub use devices::{Device, Link};
pub use explain::{Explanation, Operation, Placement, Question, explain};
pub use gpus::{Clique, Gpu};
pub use inventory::{Inventory, Setting, inventory, settings};

use crate::protocol::obstacle::Obstacle;

/// Why something is unavailable, or why a path was not chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Hindrance {
    /// What is in the way.
    pub cause: String,
    /// What to do about it, if anything can be done.
    pub cure: Option<String>,
}

impl Hindrance {
    fn new(cause: impl fmt::Display, cure: &str) -> Self {
        Self { cause: cause.to_string(), cure: (!cure.is_empty()).then(|| cure.to_owned()) }
    }

    fn of(obstacle: Obstacle) -> Self {
        Self::new(obstacle.cause(), obstacle.cure())
    }
}

impl fmt::Display for Hindrance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.cure.iter().try_for_each(|cure| write!(f, "; {cure}"))
    }
}

/// The NUMA node of the device that has this directory in sysfs.
fn numa_node(directory: &str) -> Option<u32> {
    std::fs::read_to_string(format!("{directory}/numa_node")).ok()?.trim().parse().ok()
}
