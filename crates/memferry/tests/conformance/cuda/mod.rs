//! What is particular to GPU memory.

pub(crate) mod anywhere;
pub(crate) mod simulated;
pub(crate) mod two_gpus;

use memferry::Path;
use memferry_testkit::{assert_bytes, pattern, sim};

use crate::support::{Side, contents};

/// Receives `pattern(seed, size)` by CUDA IPC.
fn receive(side: &Side, seed: u64, size: usize) {
    let got = side.worker.recv(side.poisoned(size), 1).wait().unwrap();
    assert_eq!(got.path, Path::CudaIpc);
    assert_bytes(&contents(&got.buffer), &pattern(seed, size));
}

fn opens() -> u64 {
    sim::calls(c"cuIpcOpenMemHandle_v2")
}

fn open_mappings() -> u64 {
    opens() - sim::calls(c"cuIpcCloseMemHandle")
}
