//! The state of the driver in this process.

use std::collections::HashMap;
use std::sync::LazyLock;

use parking_lot::Mutex;

use crate::contexts::Device;
use crate::memory::AddressSpace;
use crate::status::{NOT_INITIALIZED, Status};
use crate::streams::Streams;

#[derive(Default)]
pub(crate) struct Machine {
    /// Empty until `cuInit`.
    pub(crate) devices: Vec<Device>,
    pub(crate) memory: AddressSpace,
    pub(crate) streams: Streams,
    pub(crate) calls: HashMap<&'static str, u64>,
    /// For a function: the status to fail with, and how many more times.
    pub(crate) faults: HashMap<String, (i32, u32)>,
    last_id: u64,
}

pub(crate) static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);

impl Machine {
    /// A number for a context, buffer, stream or event that is never used again.
    pub(crate) fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        0x1000 + self.last_id
    }
}

pub(crate) fn call(name: &'static str, body: impl FnOnce(&mut Machine) -> Status) -> i32 {
    let machine = &mut *MACHINE.lock();
    *machine.calls.entry(name).or_default() += 1;
    if let Some((status, times @ 1..)) = machine.faults.get_mut(name) {
        *times -= 1;
        return *status;
    }
    if machine.devices.is_empty() && name != "cuInit" {
        return NOT_INITIALIZED;
    }
    body(machine).err().unwrap_or(0)
}
