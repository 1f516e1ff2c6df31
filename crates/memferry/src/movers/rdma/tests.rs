//! What the RDMA mover does beyond the suite of all movers, where a test must steer the NIC.

use memferry_testkit::assert_bytes;
use memferry_testkit::rdma::{self, on_simulated_nic};

use crate::events::{Deregistered, PathFailure};
use crate::movers::fixture::{Form, Kind, Node, PEER, TestCopy, Wiring, connected, run_until};
use crate::protocol::frame::{JobError, Rights};
use crate::protocol::select::PathKind;
use crate::protocol::shape::Direction;

/// Two workers on one NIC, and a put of this many bytes that has not started.
fn put_of(bytes: usize) -> ([Node; 2], TestCopy) {
    let mut nodes = connected(&Wiring::Rdma);
    let copy =
        TestCopy::new(&mut nodes, (PathKind::Rdma, [Kind::Heap; 2]), (Direction::Put, Form::One, bytes));
    (nodes, copy)
}

fn unfinished_copies() -> usize {
    rdma::report().queue_pairs.iter().map(|pair| pair.unfinished_copies).sum()
}

fn registrations() -> usize {
    rdma::report().registrations.iter().filter(|registration| registration.exists).count()
}

#[test]
fn a_cancelled_job_is_done_only_when_the_nic_has_finished_what_was_posted() {
    on_simulated_nic(|| {
        let (mut nodes, mut copy) = put_of(100_000);
        copy.start(&mut nodes);
        copy.finish(&mut nodes);
        rdma::hold_copies(true);
        copy.start(&mut nodes);
        run_until(&mut nodes, |_| unfinished_copies() > 0);
        copy.cancel(&mut nodes, 0);
        run_until(&mut nodes, |nodes| !nodes[0].cx.events.has_blocking_calls());
        assert!(!copy.is_done(&nodes));
        rdma::hold_copies(false);
        run_until(&mut nodes, |nodes| copy.is_done(nodes));
        assert_eq!(unfinished_copies(), 0);
    });
}

#[test]
fn our_buffer_stays_registered_after_its_job_only_if_it_is_a_region() {
    on_simulated_nic(|| {
        let (mut nodes, mut copy) = put_of(100_000);
        let with_the_peers_window = registrations() + 1;
        let mut is_known = false;
        for is_in_regions in [false, true, true] {
            copy.is_in_regions = is_in_regions;
            if is_in_regions && !std::mem::replace(&mut is_known, true) {
                let (parts, rights) = ([copy.buffers[0].local.clone()], Rights { read: true, write: false });
                nodes[0].movers.of_kind(PathKind::Rdma).add_region(&parts, rights, true);
            }
            copy.start(&mut nodes);
            copy.finish(&mut nodes);
            assert_eq!(registrations(), with_the_peers_window + usize::from(is_in_regions));
        }
    });
}

#[test]
fn a_refused_registration_refuses_the_route_and_spares_the_connection() {
    on_simulated_nic(|| {
        let (mut nodes, mut copy) = put_of(100_000);
        rdma::fail("ibv_reg_mr", None, libc::ENOMEM, u32::MAX);
        copy.start(&mut nodes);
        run_until(&mut nodes, |nodes| copy.is_done(nodes));
        assert!(matches!(copy.outcome(&nodes, 0), Some(Err(JobError::Refused(Some(_))))));
        assert!(nodes.iter().all(|node| node.failure.is_none()));
    });
}

#[test]
fn a_window_lets_nothing_in_once_its_buffer_is_deregistered() {
    on_simulated_nic(|| {
        let (mut nodes, mut copy) = put_of(8);
        copy.start(&mut nodes);
        copy.finish(&mut nodes);
        let (Node { cx, movers, .. }, buffer) = (&mut nodes[1], copy.buffers[1].local.clone());
        let mover = movers.of_kind(PathKind::Rdma);
        assert!(mover.has_window(PEER, &buffer));
        assert!(mover.deregister(None, std::slice::from_ref(&buffer), Deregistered::Region(0), cx));
        assert!(!mover.has_window(PEER, &buffer));
        run_until(&mut nodes, |nodes| !nodes[1].cx.events.has_blocking_calls());

        // The first worker still has the window's key.
        copy.buffers[1].overwrite(&copy.before);
        copy.start(&mut nodes);
        run_until(&mut nodes, |nodes| matches!(nodes[0].failure, Some(PathFailure::RdmaBroke(_))));
        assert!(!copy.is_done(&nodes), "only closing the connection shows that the NIC has stopped");
        assert_bytes(&copy.buffers[1].contents(), &copy.before);
    });
}

/// The region stays registered for other peers, so the closed one's key is still good.
#[test]
fn a_closed_peer_cannot_use_its_key_although_it_has_not_closed_its_own_end() {
    on_simulated_nic(|| {
        let (mut nodes, mut copy) = put_of(8);
        let (parts, rights) = ([copy.buffers[1].local.clone()], Rights { read: true, write: true });
        nodes[1].movers.of_kind(PathKind::Rdma).add_region(&parts, rights, true);
        copy.start(&mut nodes);
        copy.finish(&mut nodes);
        let Node { cx, movers, .. } = &mut nodes[1];
        movers.of_kind(PathKind::Rdma).close_peer(PEER, cx);
        run_until(&mut nodes, |nodes| !nodes[1].movers.of_kind(PathKind::Rdma).is_closing(PEER));

        copy.buffers[1].overwrite(&copy.before);
        copy.start(&mut nodes);
        run_until(&mut nodes, |nodes| nodes[0].failure.is_some() || copy.is_done(nodes));
        assert_bytes(&copy.buffers[1].contents(), &copy.before);
        assert!(rdma::report().registrations_at(parts[0].address)[0].exists);
    });
}
