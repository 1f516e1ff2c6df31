//! Each side on a simulated GPU of its own.

use memferry::{DeviceBuffer, Path};
use memferry_cuda::driver;
use memferry_testkit::{Case, Gpu, assert_bytes, pattern};

use super::opens;
use crate::support::{Kind, MIB, Placement, Setup, Side, Warnings, contents};

pub(crate) fn cases() -> [Case; 2] {
    let setup = Setup { placement: Placement::Processes, kinds: [Kind::Cuda; 2] };
    [
        setup.case(Gpu::Simulated, "gpus_with_peer_access_use_ipc", |side| exchange(side, Path::CudaIpc, 3)),
        setup
            .case(Gpu::Simulated, "an_unreachable_gpu_is_tried_once", |side| exchange(side, Path::Staged, 1))
            .env("MEMFERRY_SIM_PEER_ACCESS", "0"),
    ]
    .map(|case| case.env("MEMFERRY_SIM_GPUS", "2"))
}

fn exchange(side: &mut Side, path: Path, expected_opens: u64) {
    let (warnings, gpu) = (Warnings::capture(), u32::from(side.first));
    for seed in 0..3 {
        let [mut source, out] = [(); 2].map(|()| DeviceBuffer::new(gpu, MIB).unwrap());
        source.write(0, &pattern(seed, MIB)).unwrap();
        let send = side.peer.send(source, 1);
        let got = side.worker.recv(out, 1).wait().unwrap();
        assert_eq!((got.path, send.wait().unwrap().path), (path, path));
        assert_bytes(&contents(&got.buffer), &pattern(seed, MIB));
    }
    assert_eq!(opens(), expected_opens);
    let warnings = warnings.lines();
    assert_eq!(warnings.len(), usize::from(path == Path::Staged));
    assert!(warnings.iter().all(|line| line.contains("PEER_ACCESS_UNSUPPORTED")));

    let mut active = 1;
    // SAFETY: both pointers are writable.
    unsafe { driver().unwrap().cuDevicePrimaryCtxGetState(1 - gpu as i32, &mut 0, &mut active) }.unwrap();
    assert_eq!(active, 0, "a context appeared on the peer's GPU");
}
