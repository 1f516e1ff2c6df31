//! Advice and prefetch.

use std::time::Duration;

use memferry::Advised::{Applied, Skipped};
use memferry::Hint::{
    AccessedBy, PreferredLocation, Prefetch, ReadMostly, UnsetAccessedBy, UnsetPreferredLocation,
    UnsetReadMostly,
};
use memferry::Location::{Gpu as OnGpu, Host};
use memferry::SkipReason::{NoConcurrentManagedAccess, NoPageableAccess, NotManaged};
use memferry::{Buffer, ErrorKind, advise};
use memferry_testkit::{Case, Gpu, assert_bytes, cuda, pattern};

use super::new_stream;
use crate::support::{Any, Kind, MIB, Warnings, allocate, contents, raw};

pub(super) fn cases(gpu: Gpu) -> Vec<Case> {
    let mut cases = vec![
        Case::new(gpu, "hints_and_their_resets_reach_the_driver", hints_and_their_resets_reach_the_driver),
        Case::new(gpu, "hints_on_unmanaged_memory_are_skipped", hints_on_unmanaged_memory_are_skipped),
        Case::new(gpu, "a_bad_range_or_gpu_applies_no_hint", a_bad_range_or_gpu_applies_no_hint),
    ];
    if gpu == Gpu::Simulated {
        cases.extend([
            Case::new(gpu, "a_weaker_gpu_skips_only_what_it_must", a_weaker_gpu_skips_only_what_it_must)
                .env("MEMFERRY_SIM_CONCURRENT_MANAGED_ACCESS", "0"),
            Case::new(
                gpu,
                "a_gpu_with_pageable_access_takes_hints_on_the_heap",
                pageable_access_takes_hints_on_the_heap,
            )
            .env("MEMFERRY_SIM_PAGEABLE_ACCESS", "1"),
        ]);
    }
    cases
}

fn advice_on(buffer: &Any) -> [i32; 4] {
    cuda::advice_on(buffer.memory().as_ptr() as u64, buffer.memory().len())
}

fn hints_and_their_resets_reach_the_driver() {
    let (_current, buffer) = (cuda::enter(cuda::primary(0)), allocate(Kind::Managed, &pattern(1, MIB)));
    let (stream, handle) = new_stream();
    let hints = [ReadMostly, PreferredLocation(Host), AccessedBy(OnGpu(0)), Prefetch(OnGpu(0), handle)];
    assert_eq!(advise(&buffer, &hints).unwrap(), [Applied; 4]);
    stream.synchronize();
    assert_eq!(advice_on(&buffer), [1, -1, 0, 0]);
    let resets = [UnsetReadMostly, UnsetPreferredLocation, UnsetAccessedBy(OnGpu(0)), Prefetch(Host, handle)];
    assert_eq!(advise(&buffer, &resets).unwrap(), [Applied; 4]);
    stream.synchronize();
    assert_eq!(advice_on(&buffer), [0, -2, -2, -1]);
    assert_bytes(&contents(&buffer), &pattern(1, MIB));
}

fn hints_on_unmanaged_memory_are_skipped() {
    let warnings = Warnings::capture();
    assert_eq!(
        advise(&vec![0u8; 100], &[ReadMostly]).unwrap(),
        [Skipped(NotManaged)],
        "before CUDA is initialised"
    );
    let _current = cuda::enter(cuda::primary(0));
    let hints = [ReadMostly, Prefetch(OnGpu(0), new_stream().1)];
    for kind in [Kind::Cuda, Kind::Pool, Kind::Vmm, Kind::Pinned] {
        assert_eq!(advise(&allocate(kind, &[0; 4096]), &hints).unwrap(), [Skipped(NotManaged); 2]);
    }
    assert_eq!(warnings.lines().len(), 1);
    let on_heap =
        if memferry_cuda::gpus().unwrap()[0].pageable_access { Applied } else { Skipped(NoPageableAccess) };
    assert_eq!(advise(&vec![0u8; MIB], &hints).unwrap(), [on_heap; 2]);
}

fn a_bad_range_or_gpu_applies_no_hint() {
    let (_current, buffer) = (cuda::enter(cuda::primary(0)), allocate(Kind::Managed, &[0; MIB]));
    for other in [
        &buffer,
        &allocate(Kind::Cuda, &[0; MIB]),
        &allocate(Kind::Pinned, &[0; MIB]),
        &allocate(Kind::Shared, &[0; MIB]),
    ] {
        let too_long = raw(other.memory().as_ptr() as u64 + 1, MIB);
        assert_eq!(advise(&too_long, &[ReadMostly]).unwrap_err().kind(), ErrorKind::BadPointer);
    }
    assert_eq!(
        advise(&buffer, &[ReadMostly, AccessedBy(OnGpu(99))]).unwrap_err().kind(),
        ErrorKind::InvalidArgument
    );
    assert_eq!(advice_on(&buffer), [0, -2, -2, -2]);
}

fn a_weaker_gpu_skips_only_what_it_must() {
    let (warnings, _current) = (Warnings::capture(), cuda::enter(cuda::primary(0)));
    let ((stream, handle), skipped) = (new_stream(), Skipped(NoConcurrentManagedAccess));
    let [buffer, copy] = [(); 2].map(|()| allocate(Kind::Managed, &[0; MIB]));
    let [from, to] = [&buffer, &copy].map(|buffer| buffer.memory().as_ptr() as u64);
    stream.fill_after(Duration::from_millis(10), from, MIB, 7);
    let hints = [
        PreferredLocation(OnGpu(0)),
        ReadMostly,
        Prefetch(Host, handle),
        AccessedBy(Host),
        AccessedBy(OnGpu(0)),
    ];
    assert_eq!(advise(&buffer, &hints).unwrap(), [skipped, Applied, skipped, Applied, skipped]);
    stream.copy(from, to, MIB);
    stream.synchronize();
    assert_bytes(&contents(&copy), &[7; MIB]);
    assert_eq!(advice_on(&buffer), [1, -2, -1, -2]);
    assert!(matches!(&warnings.lines()[..], [line] if line.contains("concurrent managed access")));
}

fn pageable_access_takes_hints_on_the_heap() {
    let _current = cuda::enter(cuda::primary(0));
    let hints = [ReadMostly, PreferredLocation(OnGpu(0)), Prefetch(OnGpu(0), new_stream().1)];
    assert_eq!(advise(&vec![0u8; MIB], &hints).unwrap(), [Applied; 3]);
    assert_eq!([c"cuMemAdvise", c"cuMemPrefetchAsync"].map(memferry_testkit::sim::calls), [2, 1]);
}
