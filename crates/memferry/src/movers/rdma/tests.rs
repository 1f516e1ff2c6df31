//! What the RDMA mover does beyond the suite of all movers, where a test must steer the NIC.

use memferry_testkit::assert_bytes;

use crate::events::{Deregistered, PathFailure};
use crate::movers::fixture::{Form, Kind, Node, PEER, TestCopy, Wiring, connected, run_until};
use crate::nic::fake::FakeNic;
use crate::nic::fixture::TestPort;
use crate::protocol::frame::JobError;
use crate::protocol::select::PathKind;
use crate::protocol::shape::Direction;

/// Two workers on one NIC, and a put of this many bytes that has not started.
fn put_of(bytes: usize) -> (FakeNic, [Node; 2], TestCopy) {
    let nic = FakeNic::new();
    let mut nodes = connected(&Wiring::Rdma(TestPort::of(&nic)));
    let copy =
        TestCopy::new(&mut nodes, (PathKind::Rdma, [Kind::Heap; 2]), (Direction::Put, Form::One, bytes));
    (nic, nodes, copy)
}

#[test]
fn a_cancelled_job_is_done_only_when_the_nic_has_finished_what_was_posted() {
    let (nic, mut nodes, mut copy) = put_of(100_000);
    copy.start(&mut nodes);
    copy.finish(&mut nodes);
    nic.hold(true);
    copy.start(&mut nodes);
    run_until(&mut nodes, |_| nic.unfinished_copies() > 0);
    copy.cancel(&mut nodes, 0);
    run_until(&mut nodes, |nodes| !nodes[0].cx.events.has_blocking_calls());
    assert!(!copy.is_done(&nodes));
    nic.hold(false);
    run_until(&mut nodes, |nodes| copy.is_done(nodes));
    assert_eq!(nic.unfinished_copies(), 0);
}

#[test]
fn our_buffer_stays_registered_after_its_job_only_if_it_is_a_region() {
    let (nic, mut nodes, mut copy) = put_of(100_000);
    let with_the_peers_window = nic.registrations() + 1;
    for is_in_regions in [false, true, true] {
        copy.is_in_regions = is_in_regions;
        copy.start(&mut nodes);
        copy.finish(&mut nodes);
        assert_eq!(nic.registrations(), with_the_peers_window + usize::from(is_in_regions));
    }
}

#[test]
fn a_refused_registration_refuses_the_route_and_spares_the_connection() {
    let (nic, mut nodes, mut copy) = put_of(100_000);
    nic.refuse_registrations();
    copy.start(&mut nodes);
    run_until(&mut nodes, |nodes| copy.is_done(nodes));
    assert!(matches!(copy.outcome(&nodes, 0), Some(Err(JobError::Refused(Some(_))))));
    assert!(nodes.iter().all(|node| node.failure.is_none()));
}

#[test]
fn a_window_lets_nothing_in_once_its_buffer_is_deregistered() {
    let (_nic, mut nodes, mut copy) = put_of(8);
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
}
