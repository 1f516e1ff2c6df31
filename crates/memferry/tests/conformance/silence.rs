//! Peers that say nothing: stopped, cut off, or started anew.

use std::thread::sleep;
use std::time::Duration;

use memferry::{Access, ErrorKind, Filter, Worker};
use memferry_testkit::namespaces::{ADDRESSES, ADDRESSES_V6, INTERFACE, ip};
use memferry_testkit::{Case, Gpu, Twin, assert_bytes, pattern};

use crate::support::Placement::{Network, Processes, Rdma};
use crate::support::{A_WHILE, MIB, Scenario, Setup, Side, assert_says, fails};

/// Well over the shortest timeout that can be set.
const A_LONG_WHILE: Duration = Duration::from_secs(4);

memferry_testkit::cases![
    Scenario,
    the_answer_timeout_spares_a_busy_peer_and_ends_a_stopped_one,
    the_answer_timeout_outlasts_a_close,
    a_new_worker_on_the_same_port_is_a_new_peer,
];

pub(crate) fn cases() -> Vec<Case> {
    let cut_off: [(&str, Scenario); 2] = [
        ("keep_alives_end_an_idle_link_that_drops_packets", keep_alives_end_an_idle_link_that_drops_packets),
        (
            "keep_alives_spare_a_full_link_until_it_drops_packets",
            keep_alives_spare_a_full_link_until_it_drops_packets,
        ),
    ];
    let mut cases = Setup::on_the_host(&[Processes, Network, Rdma], CASES);
    cases.extend(Setup::on_the_host(&[Network], &cut_off));
    cases.push(
        Case::new(Gpu::Absent, "a_killed_listeners_port_serves_again", a_killed_listeners_port_serves_again)
            .env("MEMFERRY_TRANSPORTS", "tcp"),
    );
    cases
}

fn let_only_the_first_give_up(side: &mut Side) {
    side.reconnect(Worker::builder().set("keepalive_timeout", if side.first { "2s" } else { "inf" }));
}

/// Frames for the second host go to a NIC that does not exist, so nothing reports their loss.
fn drop_packets() {
    for address in [ADDRESSES[1], ADDRESSES_V6[1]] {
        ip(&format!("neighbour replace {address} lladdr 02:00:00:00:00:01 dev {INTERFACE}"));
    }
}

fn keep_alives_end_an_idle_link_that_drops_packets(side: &mut Side) {
    let_only_the_first_give_up(side);
    if !side.first {
        side.twin.await_death();
    }
    let receive = side.worker.recv(vec![0u8], Filter::any().peer(&side.peer));
    drop_packets();
    assert_says(&receive.wait().unwrap_err().error, ErrorKind::PeerLost, "the network to the peer broke");
    side.departure();
    side.kill_second();
}

fn keep_alives_spare_a_full_link_until_it_drops_packets(side: &mut Side) {
    const SIZE: usize = 64 * MIB;
    let_only_the_first_give_up(side);
    if !side.first {
        let _region = side.share(&vec![0; SIZE]);
        side.twin.await_death();
    }
    let theirs = side.open();
    side.peer.put_from(vec![0u8], &theirs, None).wait().unwrap();
    side.twin.stop();
    let put = side.peer.put_from(vec![1u8; SIZE], &theirs, None);
    let notices: Vec<_> = (0..30).map(|_| side.peer.notify(&vec![0; MIB])).collect();
    assert!(!put.wait_timeout(A_LONG_WHILE) && !notices[29].is_finished());
    drop_packets();
    fails(put.wait(), ErrorKind::PeerLost);
    fails(notices.into_iter().last().unwrap().wait(), ErrorKind::PeerLost);
    side.departure();
    side.kill_second();
}

fn the_answer_timeout_spares_a_busy_peer_and_ends_a_stopped_one(side: &mut Side) {
    side.reconnect(Worker::builder().set("answer_timeout", if side.first { "2s" } else { "inf" }));
    if !side.first {
        sleep(A_LONG_WHILE);
        side.peer.send(vec![7u8], 1).wait().unwrap();
        let _theirs = side.open();
        side.peer.flush().wait().unwrap();
        side.twin.meet();
        match side.setup.placement {
            Processes => assert_eq!(side.departure().kind(), ErrorKind::Closed),
            _ => assert_eq!(side.departure().kind(), ErrorKind::PeerLost, "what it sent since is not read"),
        }
        return;
    }
    let receive = || side.worker.recv(vec![0u8], Filter::any().peer(&side.peer));
    assert_eq!(receive().wait().unwrap().buffer, [7]);
    let region = side.share(&pattern(1, MIB));
    side.twin.meet();
    side.worker.notifications();
    side.twin.stop();
    let revocation = region.revoke();
    assert_says(&receive().wait().unwrap_err().error, ErrorKind::PeerLost, "answer_timeout of 2s");
    if side.setup.placement.has_tcp_link() {
        revocation.wait().unwrap();
        side.twin.resume();
    } else {
        assert!(!revocation.wait_timeout(A_WHILE), "on this host it could still write");
        side.twin.resume();
        revocation.wait().unwrap();
    }
}

fn the_answer_timeout_outlasts_a_close(side: &mut Side) {
    side.reconnect(Worker::builder().set("answer_timeout", "2s"));
    if !side.first {
        side.twin.await_death();
    }
    side.twin.stop();
    let (receive, close) = (side.worker.recv(vec![0u8], Filter::any().peer(&side.peer)), side.peer.close());
    fails(receive.wait(), ErrorKind::Closed);
    if side.setup.placement.has_tcp_link() {
        close.wait().unwrap();
    }
    side.kill_second();
}

fn a_new_worker_on_the_same_port_is_a_new_peer(side: &mut Side) {
    let host = if side.setup.placement == Network { ADDRESSES[1] } else { "127.0.0.1" };
    let settings = || Worker::builder().token("token");
    if !side.first {
        let mut port = 0;
        for life in 0..2 {
            let worker = settings().build().unwrap();
            let listener = worker.listen(&format!("{host}:{port}")).unwrap();
            let region = worker.register(pattern(life, MIB), Access::Read).unwrap();
            port = listener.local_address().port();
            side.twin.send(format!("{host}:{port}").as_bytes());
            side.twin.send(region.key());
            side.twin.meet();
        }
        return;
    }
    let (worker, mut earlier) = (settings().build().unwrap(), None);
    for life in 0..2 {
        let (peer, key) = (worker.connect(side.twin.recv()).unwrap(), side.twin.recv());
        let got = peer.get_into(vec![0; MIB], &peer.open(&key).unwrap(), None).wait().unwrap();
        assert_bytes(&got.buffer, &pattern(life, MIB));
        if let Some((old_peer, old_key)) = earlier.replace((peer.clone(), key)) {
            fails(old_peer.send_sync(vec![0u8], 1).wait(), ErrorKind::Closed);
            assert_says(&peer.open(&old_key).unwrap_err(), ErrorKind::InvalidKey, "restarted");
        }
        side.twin.meet();
    }
}

fn a_killed_listeners_port_serves_again() {
    let (mut twin, worker) = (Twin::start(), Worker::new().unwrap());
    if !twin.first {
        let (listener, region) =
            (worker.listen("127.0.0.1:0").unwrap(), worker.register(vec![1u8], Access::Read).unwrap());
        twin.send(listener.local_address().to_string().as_bytes());
        twin.send(region.key());
        twin.await_death();
    }
    let (address, old_key) = (String::from_utf8(twin.recv()).unwrap(), twin.recv());
    let old_peer = worker.connect(&address).unwrap();
    let old_region = old_peer.open(&old_key).unwrap();
    old_peer.get_into(vec![0u8], &old_region, None).wait().unwrap();
    twin.kill();

    let restarted = Worker::new().unwrap();
    let (_listener, region) =
        (restarted.listen(&address).unwrap(), restarted.register(vec![2u8], Access::Read).unwrap());
    fails(old_peer.get_into(vec![0u8], &old_region, None).wait(), ErrorKind::PeerLost);
    let peer = worker.connect(&address).unwrap();
    assert_eq!(peer.get_into(vec![0u8], &peer.open(region.key()).unwrap(), None).wait().unwrap().buffer, [2]);
    assert_eq!(peer.open(&old_key).unwrap_err().kind(), ErrorKind::InvalidKey);
}
