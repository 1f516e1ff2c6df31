//! Taking memory back from a peer that is stopped, and so answers nothing.

use std::time::Duration;

use memferry::{Access, Batch, Buffer, ErrorKind, RawBuffer, Region, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, sim};

use crate::support::Placement::{Loopback, Processes};
use crate::support::{
    Any, Kind, MIB, POISON, Scenario, Setup, Side, Warnings, contents, eventually, overwrite, raw,
};

const SIZE: usize = MIB;
/// Longer than any of the library's own patiences with a peer, and than two of them in a row.
const A_LONG_WHILE: Duration = Duration::from_millis(2500);

const IDLE: [(&str, Scenario); 3] = [
    ("a_revocation_quiesces_without_an_idle_peer", |side| with_an_idle_peer(side, Way::Revoke)),
    ("a_close_quiesces_without_an_idle_peer", |side| with_an_idle_peer(side, Way::Close)),
    ("a_shutdown_quiesces_without_an_idle_peer", |side| with_an_idle_peer(side, Way::ShutDown)),
];

const MID_COPY: [(&str, Scenario); 3] = [
    ("a_revocation_quiesces_only_after_a_peers_copy", |side| with_a_peer_in_mid_copy(side, Way::Revoke)),
    ("a_close_quiesces_only_after_a_peers_copy", |side| with_a_peer_in_mid_copy(side, Way::Close)),
    ("a_shutdown_quiesces_only_after_a_peers_copy", |side| with_a_peer_in_mid_copy(side, Way::ShutDown)),
];

pub(crate) fn cases() -> Vec<Case> {
    let mut cases = Setup::on_the_host(&[Loopback], &IDLE);
    for (gpu, kind) in [(Gpu::Absent, Kind::Heap), (Gpu::Absent, Kind::Shared), (Gpu::Simulated, Kind::Cuda)]
    {
        let setup = Setup { placement: Processes, kinds: [kind; 2] };
        cases.extend(IDLE.iter().chain(&MID_COPY).map(|&(name, scenario)| setup.case(gpu, name, scenario)));
    }
    cases
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Revoke,
    Close,
    ShutDown,
}

/// Shares memory that the application keeps by itself, as a C program does.
fn share_raw(side: &Side, memory: &Any) -> Region<RawBuffer> {
    let region = side.worker.register(raw(memory.memory().as_ptr() as u64, SIZE), Access::ReadWrite).unwrap();
    side.twin.send(region.key());
    region
}

/// Begins to take the region back. `meanwhile` is given a call that says, after at most so long, whether it has quiesced.
fn take_back(
    side: &mut Side,
    region: Region<RawBuffer>,
    way: Way,
    meanwhile: impl FnOnce(&Side, &dyn Fn(Duration) -> bool),
) {
    match way {
        Way::Revoke => {
            let revocation = region.revoke();
            meanwhile(side, &|timeout| revocation.wait_quiesced(timeout));
            revocation.wait().unwrap();
        }
        Way::Close => {
            let close = side.peer.close();
            meanwhile(side, &|timeout| close.wait_quiesced(timeout));
            close.wait().unwrap();
        }
        Way::ShutDown => {
            let worker = std::mem::replace(&mut side.worker, Worker::new().unwrap());
            let (returned, has_returned) = std::sync::mpsc::channel();
            std::thread::spawn(move || {
                worker.shut_down();
                returned.send(()).unwrap();
            });
            meanwhile(side, &|timeout| has_returned.recv_timeout(timeout).is_ok());
        }
    }
}

fn kind_of_failure(way: Way) -> ErrorKind {
    if way == Way::Revoke { ErrorKind::Revoked } else { ErrorKind::Closed }
}

fn with_an_idle_peer(side: &mut Side, way: Way) {
    if !side.first {
        let (theirs, ours) = (side.open(), side.register(&[1; 8]));
        let batch = Batch::new().blocks(&ours, &[0], &theirs, &[0], 8);
        side.peer.put(&batch, None).wait().unwrap();
        side.twin.meet();
        // This put races with the service thread, which has yet to hear that the memory is gone.
        side.twin.recv();
        assert_eq!(side.peer.put(&batch, None).wait().unwrap_err().kind(), kind_of_failure(way));
        return side.twin.meet();
    }
    let mut memory = side.poisoned(SIZE);
    let region = share_raw(side, &memory);
    side.twin.meet();
    assert_eq!(contents(&memory)[..8], [1; 8]);
    side.twin.stop();
    take_back(side, region, way, |side, has_quiesced| {
        assert!(has_quiesced(Duration::from_secs(60)));
        overwrite(&mut memory, &vec![POISON; SIZE]);
        side.twin.send(b"put again");
        side.twin.resume();
    });
    side.twin.meet();
    assert_bytes(&contents(&memory), &vec![POISON; SIZE]);
}

fn with_a_peer_in_mid_copy(side: &mut Side, way: Way) {
    let is_on_gpu = !side.kind().is_host();
    if !side.first {
        let (theirs, ours) = (side.open(), side.register(&vec![1; SIZE]));
        side.peer.get_into(side.poisoned(8), &theirs, None).wait().unwrap();
        // The copy cannot end by itself: a GPU is held, and the processor has a terabyte to move.
        let ids = vec![0u32; if is_on_gpu { 1 } else { 1 << 20 }];
        if is_on_gpu {
            sim::hold_streams(true);
        }
        let put = side.peer.put(&Batch::new().blocks(&ours, &ids, &theirs, &ids, SIZE as u64), None);
        side.twin.meet();
        side.twin.recv();
        if is_on_gpu {
            sim::hold_streams(false);
        }
        let outcome = put.wait().map(drop).map_err(|failure| failure.kind());
        assert!(outcome == Err(kind_of_failure(way)) || (is_on_gpu && outcome.is_ok()), "{outcome:?}");
        return side.twin.meet();
    }
    let (warnings, mut memory) = (Warnings::capture(), side.poisoned(SIZE));
    let region = share_raw(side, &memory);
    side.twin.meet();
    // SAFETY: the byte is within the buffer, which is on the host.
    eventually(|| is_on_gpu || unsafe { memory.memory().as_ptr().read_volatile() } == 1);
    side.twin.stop();
    take_back(side, region, way, |side, has_quiesced| {
        assert!(!has_quiesced(A_LONG_WHILE));
        if way == Way::ShutDown {
            eventually(|| warnings.count("shutdown waits for Endpoint") == 1);
        }
        side.twin.send(b"go on");
        side.twin.resume();
        assert!(has_quiesced(Duration::from_secs(60)));
        overwrite(&mut memory, &vec![POISON; SIZE]);
    });
    side.twin.meet();
    assert_bytes(&contents(&memory), &vec![POISON; SIZE]);
}
