//! The manual's Rust examples that need a GPU. A documentation test has no driver, so it can only compile them.

use memferry::{Access, Path};
use memferry_testkit::{Case, Gpu, assert_bytes, cuda, pattern};

use super::gpu_ids::{Array, moved};
use super::{SETUP, new_stream};
use crate::support::{KIB, Kind, MIB, POISON, Side, allocate, contents, peek};

const PAGES: [&str; 2] =
    [include_str!("../../../../../docs/gpu.md"), include_str!("../../../../../docs/gpu-driven.md")];

pub(super) fn cases(gpu: Gpu) -> Vec<Case> {
    vec![
        Case::new(gpu, "manual::every_example_is_in_this_file", every_example_is_in_this_file),
        SETUP.case(gpu, "manual::sending", sending::run),
        Case::new(gpu, "manual::pinning", pinning::run),
        Case::new(gpu, "manual::advising", advising::run),
        SETUP.case(gpu, "manual::fetching", fetching::run),
    ]
}

fn every_example_is_in_this_file() {
    let without_spaces = |text: &str| text.split_whitespace().collect::<String>();
    let this_file = without_spaces(include_str!("manual.rs"));
    for page in PAGES {
        for rest in page.split("```rust,no_run").skip(1) {
            let (example, _) = rest.split_once("```").unwrap();
            assert!(this_file.contains(&without_spaces(example)), "no case runs this example: {example}");
        }
    }
}

mod sending {
    use super::*;

    use memferry::{DeviceBuffer, Endpoint};

    fn send_from_gpu(peer: &Endpoint) -> Result<(), memferry::Error> {
        let mut buffer = DeviceBuffer::new(0, 1 << 20)?; // 1 MiB on the first GPU
        buffer.write(0, b"hello")?;
        let done = peer.send(buffer, 7).wait()?;
        println!("sent by {}", done.path); // cuda-ipc, if the peer receives into GPU memory on this host
        Ok(())
    }

    pub(super) fn run(side: &mut Side) {
        if !side.first {
            return send_from_gpu(&side.peer).unwrap();
        }
        let received = side.worker.recv(side.poisoned(MIB), 7).wait().unwrap();
        assert_eq!(received.path, Path::CudaIpc);
        assert_bytes(&contents(&received.buffer)[..5], b"hello");
    }
}

mod pinning {
    use memferry::{Access, Worker};

    fn main() -> Result<(), memferry::Error> {
        let worker = Worker::new()?;
        let pool = worker.register(worker.pin(vec![0u8; 64 << 20]), Access::ReadWrite)?;
        assert!(pool.revoke().wait()?.buffer.is_pinned());
        Ok(())
    }

    pub(super) fn run() {
        main().unwrap();
    }
}

mod advising {
    use super::*;

    use memferry::{Advised, Buffer, CudaStream, Hint, Location};

    fn keep_near_gpu(weights: &impl Buffer, stream: CudaStream) -> Result<(), memferry::Error> {
        let hints = [Hint::ReadMostly, Hint::Prefetch(Location::Gpu(0), stream)];
        for (hint, advised) in hints.iter().zip(memferry::advise(weights, &hints)?) {
            if let Advised::Skipped(reason) = advised {
                println!("{hint:?} was skipped: {reason}");
            }
        }
        Ok(())
    }

    pub(super) fn run() {
        let _current = cuda::enter(cuda::primary(0));
        let weights = allocate(Kind::Managed, &[0; MIB]);
        let (stream, handle) = new_stream();
        keep_near_gpu(&weights, handle).unwrap();
        stream.synchronize();
        let [read_mostly, _, _, prefetched_to] = cuda::advice_on(weights.memory().as_ptr() as u64, MIB);
        assert_eq!((read_mostly, prefetched_to), (1, 0));
    }
}

mod fetching {
    use super::*;

    use memferry::{CudaStream, DeviceBuffer, Endpoint, Error, GpuBatch, GpuIds, Region, RemoteRegion};

    fn fetch(
        peer: &Endpoint,
        (pool, cache): (&Region<DeviceBuffer>, &RemoteRegion),
        (slots, chosen): (GpuIds, GpuIds),
        stream: CudaStream,
        synchronize: impl FnOnce(),
    ) -> Result<(), Error> {
        let get = peer.prepare_get(&GpuBatch::new(pool, slots, cache, chosen, 1024)).wait()?.buffer;
        get.launch(stream)?;
        synchronize(); // cudaStreamSynchronize, from your CUDA bindings
        get.check()?;
        get.close().wait()?;
        Ok(())
    }

    pub(super) fn run(side: &mut Side) {
        let source = pattern(1, 4 * KIB);
        if !side.first {
            let _cache = side.share(&source);
            return side.twin.meet();
        }
        let _current = cuda::enter(cuda::primary(0));
        let pool = side.worker.register(DeviceBuffer::new(0, source.len()).unwrap(), Access::Read).unwrap();
        pool.write(0, 0, &[POISON; 4 * KIB]).unwrap();
        let (slots, chosen) = (Array::new(&[0i32, 1]), Array::new(&[3i32, 2]));
        let (stream, handle) = new_stream();
        let ids = (slots.ids(), chosen.ids());
        fetch(&side.peer, (&pool, &side.open()), ids, handle, || stream.synchronize()).unwrap();
        assert_bytes(&peek(&pool, 0), &moved(&source, &[3, 2], &[0, 1], KIB));
        side.twin.meet();
    }
}
