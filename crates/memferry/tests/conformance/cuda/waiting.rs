//! What waits for a stream or for the driver, and what must go on meanwhile. The simulated driver sets the pace.

use std::ffi::CStr;
use std::sync::mpsc;

use memferry::{Access, Batch, Path, Span, Worker};
use memferry_testkit::{Case, Gpu, assert_bytes, cuda, pattern, sim};

use super::{SETUP, new_stream};
use crate::support::{
    A_WHILE, KIB, Kind, MIB, Placement, Scenario, Setup, Side, contents, eventually, peek, trade,
};

memferry_testkit::cases![
    Scenario,
    a_stream_ordered_active_message_survives_a_full_budget,
    a_slow_import_or_unmapping_stalls_no_other_peer,
    an_idle_large_kernel_table_is_freed,
];

pub(super) fn cases() -> Vec<Case> {
    let over_tcp = (Setup { placement: Placement::Loopback, ..SETUP }, &CASES[0]);
    let all = CASES.iter().map(|case| (SETUP, case)).chain([over_tcp]);
    all.map(|(setup, &(name, scenario))| setup.case(Gpu::Simulated, name, scenario)).collect()
}

/// The message waits both for its stream and for credit, and either may come first.
fn a_stream_ordered_active_message_survives_a_full_budget(side: &mut Side) {
    const FILLER: u64 = 1;
    const LATE: u64 = 2;
    const SIZE: usize = 4 * KIB;
    for stream_ends_first in [true, false] {
        side.reconnect(Worker::builder().set("receive_budget", "64K"));
        if side.first {
            // Messages count against the budget until they have a handler.
            let (arrived, arrivals) = mpsc::channel();
            side.twin.meet();
            side.worker.set_handler(FILLER, drop);
            side.worker.set_handler(LATE, move |message| arrived.send(message).unwrap());
            let message =
                std::iter::repeat_with(|| side.worker.wait(None)).find_map(|_| arrivals.try_recv().ok());
            let receive = message.unwrap().recv(side.poisoned(SIZE));
            side.twin.meet();
            assert_bytes(&contents(&receive.wait().unwrap().buffer), &pattern(1, SIZE));
            continue;
        }
        let _current = cuda::enter(cuda::primary(0));
        let ((stream, handle), wanted, source) =
            (new_stream(), side.buffer(&pattern(1, SIZE)), side.poisoned(SIZE));
        let fillers: Vec<_> = (0..128).map(|_| side.peer.send_active(vec![0u8; KIB], FILLER, &[])).collect();
        let mut gate = Some(stream.hold());
        stream.copy(wanted.memory().as_ptr() as u64, source.memory().as_ptr() as u64, SIZE);
        let send = side.peer.after(handle).send_active(source, LATE, &[]);
        if stream_ends_first {
            gate = None;
            stream.synchronize();
        }
        assert!(!send.wait_timeout(A_WHILE) && !fillers[127].is_finished(), "the budget is not full");
        side.twin.meet();
        side.twin.meet();
        drop(gate);
        send.wait().unwrap();
    }
}

fn a_slow_import_or_unmapping_stalls_no_other_peer(side: &mut Side) {
    const OPEN: &CStr = c"cuIpcOpenMemHandle_v2";
    const CLOSE: &CStr = c"cuIpcCloseMemHandle";
    if !side.first {
        let (region, other) = (side.share(&pattern(0, MIB)), Worker::new().unwrap());
        // The first process's service thread lets a new peer in, and answers its get.
        let visit = || {
            let peer = other.connect(side.twin.exchange(other.address())).unwrap();
            let got =
                peer.get_into(vec![0u8; KIB], &peer.open(&side.twin.recv()).unwrap(), None).wait().unwrap();
            assert_bytes(&got.buffer, &pattern(1, KIB));
            side.twin.meet();
            trade(&other, &peer, Kind::Heap, MIB);
        };
        visit();
        side.twin.meet();
        let revocation = region.revoke();
        visit();
        assert!(!revocation.is_finished(), "the memory is still mapped");
        side.twin.meet();
        return drop(revocation.wait().unwrap());
    }
    let be_visited_during = |call| {
        eventually(|| sim::calls(call) == 1);
        let address = side.twin.exchange(side.worker.address());
        let region = side.worker.register(pattern(1, KIB), Access::Read).unwrap();
        side.twin.send(region.key());
        side.twin.meet();
        trade(&side.worker, &side.worker.connect(address).unwrap(), Kind::Heap, MIB);
    };
    let (theirs, destination) = (side.open(), side.poisoned(MIB));
    [OPEN, CLOSE].into_iter().for_each(|call| sim::block(call, true));
    let get = side.peer.get_into(destination, &theirs, None);
    be_visited_during(OPEN);
    assert!(!get.is_finished());
    sim::block(OPEN, false);
    let got = get.wait().unwrap();
    assert_eq!(got.path, Path::CudaIpc);
    assert_bytes(&contents(&got.buffer), &pattern(0, MIB));

    side.twin.meet();
    be_visited_during(CLOSE);
    side.twin.meet();
    sim::block(CLOSE, false);
}

fn an_idle_large_kernel_table_is_freed(side: &mut Side) {
    const SPANS: usize = 50_000;
    if !side.first {
        let _region = side.share(&pattern(0, 2 * SPANS));
        return side.twin.meet();
    }
    let (theirs, ours) = (side.open(), side.register(&[0; SPANS]));
    let every_other_byte = |count: usize| {
        Batch::new().spans(
            &ours,
            &theirs,
            (0..count as u64).map(|at| Span { local: at, remote: 2 * at, length: 1 }),
        )
    };
    side.peer.get(&every_other_byte(2), None).wait().unwrap();
    let with_a_small_table = sim::allocated();
    // The second round shows that a table can be had again.
    for _ in 0..2 {
        ours.write(0, 0, &[0; SPANS]).unwrap();
        sim::hold_streams(true);
        let get = side.peer.get(&every_other_byte(SPANS), None);
        eventually(|| sim::allocated() > with_a_small_table + MIB as u64);
        sim::hold_streams(false);
        get.wait().unwrap();
        assert_bytes(&peek(&ours, 0), &pattern(0, 2 * SPANS).into_iter().step_by(2).collect::<Vec<_>>());
        eventually(|| sim::allocated() == with_a_small_table);
    }
    side.twin.meet();
}
