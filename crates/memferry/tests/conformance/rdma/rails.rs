//! Which NICs, and how many queue pairs, carry a transfer.

use std::collections::BTreeSet;

use memferry::{Access, Batch, ErrorKind, Path};
use memferry_testkit::rdma::{self, Card, Slot};
use memferry_testkit::{assert_bytes, cuda, pattern, sim};

use super::{Pair, assert_warned, carriers_of, host, plug};
use crate::support::{KIB, Kind, MIB, Warnings, allocate_on, assert_says};

memferry_testkit::cases![
    fn(),
    a_large_transfer_is_striped_over_the_devices_that_are_allowed,
    adjacent_blocks_share_a_work_request,
    fast_ports_get_several_queue_pairs,
    every_member_of_a_bond_carries_a_large_transfer,
    many_short_transfers_at_once_get_a_fast_ports_other_queue_pairs,
];

pub(super) const AS_RANK_5: &[(&str, fn())] =
    &[("a_rank_starts_at_its_own_one_of_equal_nics", a_rank_starts_at_its_own_one_of_equal_nics)];

pub(super) const ON_GPUS: &[(&str, fn())] = &[
    ("eight_gpus_beside_eight_equal_nics_use_eight", eight_gpus_beside_eight_equal_nics_use_eight),
    ("each_gpu_of_a_process_uses_its_own_nic", each_gpu_of_a_process_uses_its_own_nic),
    ("choosing_a_nic_pins_no_memory", choosing_a_nic_pins_no_memory),
    ("where_only_like_nics_connect_those_are_used", where_only_like_nics_connect_those_are_used),
    ("a_gpu_with_no_nic_on_its_socket_is_a_slow_path", a_gpu_with_no_nic_on_its_socket_is_a_slow_path),
];

fn carriers_of_message(pair: &Pair, gpus: [i32; 2], kind: Kind, size: usize) -> Vec<u8> {
    carriers_of(|| assert_eq!(pair.send_between(gpus, kind, size), Path::Rdma))
}

fn a_large_transfer_is_striped_over_the_devices_that_are_allowed() {
    plug(2, Card::infiniband);
    for (allowed, size, used) in
        [(&[0, 1][..], 4 * MIB, &[0, 1][..]), (&[1], 4 * MIB, &[1]), (&[0, 1], MIB - 1, &[0])]
    {
        assert_eq!(carriers_of_message(&Pair::on(allowed), [0, 0], Kind::Heap, size), used);
    }
}

fn adjacent_blocks_share_a_work_request() {
    let Pair { local, remote, peer } = Pair::on(&[0]);
    let ours = local.register(pattern(1, 16 * KIB), Access::Read).unwrap();
    let theirs = remote.register(vec![0u8; 16 * KIB], Access::Write).unwrap();
    let (opened, ids) = (peer.open(theirs.key()).unwrap(), Vec::from_iter(0..1024));
    peer.put(&Batch::new().blocks(&ours, &ids, &opened, &ids, 16), None).wait().unwrap();
    let executed: usize = rdma::report().queue_pairs.iter().map(|pair| pair.executed).sum();
    assert!(executed < 100, "each block had a work request of its own");
    assert_bytes(&theirs.revoke().wait().unwrap().buffer, &pattern(1, 16 * KIB));
}

fn fast_ports_get_several_queue_pairs() {
    for (card, queue_pairs) in [
        (Card::infiniband(0), 1),
        (Card { gigabits: 400, ..Card::infiniband(1) }, 2),
        (Card { gigabits: 800, ..Card::infiniband(2) }, 4),
    ] {
        let index = card.index;
        rdma::plug(card);
        let carriers = carriers_of_message(&Pair::on(&[index]), [0, 0], Kind::Heap, 16 * MIB);
        assert_eq!(carriers, vec![index; queue_pairs]);
    }
}

fn every_member_of_a_bond_carries_a_large_transfer() {
    for members in [2, 3, 4] {
        let card = members;
        rdma::plug(Card { bond_members: Some(members), ..Card::roce(card) });
        assert_eq!(Pair::on(&[card]).send(Kind::Heap, 16 * MIB), Path::Rdma);
        let pairs = rdma::report().queue_pairs.into_iter();
        let carriers = pairs.filter(|pair| pair.card == card && pair.bytes >= 512 * KIB as u64);
        let used = BTreeSet::from_iter(carriers.filter_map(|pair| pair.bond_member));
        assert_eq!(used, BTreeSet::from_iter(0..members));
    }
}

fn many_short_transfers_at_once_get_a_fast_ports_other_queue_pairs() {
    rdma::plug(Card { gigabits: 400, ..Card::infiniband(0) });
    let Pair { local, remote, peer } = Pair::on(&[0]);
    let [ours, theirs] = [&local, &remote].map(|it| it.register(vec![0u8; MIB / 2], Access::Read).unwrap());
    let batch = Batch::new().whole(&ours, &peer.open(theirs.key()).unwrap());
    peer.get(&batch, None).wait().unwrap();
    let flood = || {
        rdma::hold_copies(true);
        let gets = Vec::from_iter((0..8).map(|_| peer.get(&batch, None)));
        rdma::hold_copies(false);
        for get in gets {
            get.wait().unwrap();
        }
    };
    // The gets do not wait for the second queue pair.
    assert!((0..200).any(|_| carriers_of(flood) == [0, 0]));
}

fn a_rank_starts_at_its_own_one_of_equal_nics() {
    let pair = Pair::on(&plug(8, Card::infiniband));
    assert!(rdma::report().queue_pairs.iter().all(|pair| pair.card == 5));
    assert_eq!(carriers_of_message(&pair, [0, 0], Kind::Heap, 64 * KIB), [5]);
    assert_eq!(carriers_of_message(&pair, [0, 0], Kind::Heap, 4 * MIB), [0, 5, 6, 7]);
}

fn eight_gpus_beside_eight_equal_nics_use_eight() {
    let cards = plug(8, Card::infiniband);
    cards.iter().for_each(|&gpu| rdma::plug_gpu(gpu, Slot::default()));
    let used = (0..8).flat_map(|gpu| carriers_of_message(&Pair::on(&cards), [gpu; 2], Kind::Cuda, 64 * KIB));
    assert_eq!(Vec::from_iter(used), cards);
}

/// Four GPUs on two sockets, each behind a PCI switch with the NIC of its number.
fn plug_server(network_of: fn(u8) -> u8) -> Vec<u8> {
    plug(4, |index| {
        let slot = Slot { socket: index / 2, switch: Some(index) };
        rdma::plug_gpu(index, slot);
        Card { slot: Some(slot), network: network_of(index), ..Card::infiniband(index) }
    })
}

/// The NIC is chosen under the worker's lock, so the choice must not pin memory, as the first use of a context does.
fn choosing_a_nic_pins_no_memory() {
    let cards = plug_server(|_| 0);
    let _current = cuda::enter(cuda::create_context(2));
    let _pair = Pair::on(&cards);
    assert_eq!(sim::calls(c"cuMemHostAlloc"), 0);
}

fn each_gpu_of_a_process_uses_its_own_nic() {
    let pair = Pair::on(&plug_server(|_| 0));
    for [from, to] in [[0, 0], [0, 3], [2, 1], [3, 2]] {
        let source = allocate_on(from, Kind::Cuda, &pattern(1, 2 * MIB));
        let region = pair.remote.register(source, Access::Read).unwrap();
        let theirs = pair.peer.open(region.key()).unwrap();
        let earlier = rdma::report().registrations.len();
        let get = || pair.peer.get_into(allocate_on(to, Kind::Cuda, &[0; 2 * MIB]), &theirs, None).wait();
        assert_eq!(carriers_of(|| drop(get().unwrap())), [to as u8]);
        let registrations = rdma::report().registrations.split_off(earlier).into_iter();
        let on_gpus = registrations.filter(|it| it.exposure != rdma::Exposure::Host);
        assert_eq!(Vec::from_iter(on_gpus.map(|it| i32::from(it.card))), [from, to]);
    }
}

fn where_only_like_nics_connect_those_are_used() {
    let cards = plug_server(|index| index);
    let pair = Pair::on(&cards);
    assert!(matches!(carriers_of_message(&pair, [0, 1], Kind::Cuda, 64 * KIB)[..], [0 | 1]));
    // The way between unlike NICs has failed once, so it is not tried for the next GPUs.
    let earlier = rdma::report().queue_pairs.len();
    assert!(matches!(carriers_of_message(&pair, [3, 2], Kind::Cuda, 64 * KIB)[..], [2 | 3]));
    assert!(rdma::report().queue_pairs.len() <= earlier + 2);
}

fn a_gpu_with_no_nic_on_its_socket_is_a_slow_path() {
    let warnings = Warnings::capture();
    plug_server(|_| 0);
    let pair = Pair::on(&[0]);
    assert_eq!((pair.send_between([1, 0], Kind::Cuda, MIB), warnings.lines()), (Path::Rdma, vec![]));
    for gpus in [[2, 0], [0, 3]] {
        assert_eq!(pair.send_between(gpus, Kind::Cuda, MIB), Path::RdmaStaged);
    }
    assert_warned(&warnings, &["by rdma-staged", "socket"]);

    let strict = Pair::of(host("local", &[0]).set("strict", true), host("remote", &[0]));
    let _send = strict.peer.send(allocate_on(2, Kind::Cuda, &[0; MIB]), 1);
    let failure = strict.remote.recv(vec![0u8; MIB], 1).wait().unwrap_err();
    assert_says(&failure.error, ErrorKind::SlowPath, "socket");
}
