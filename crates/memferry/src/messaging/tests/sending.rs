use std::time::Duration;

use super::Owner;
use crate::cx::fixture::{failure, success};
use crate::device::fixture::{on_simulated_gpu, unfinished_work};
use crate::error::ErrorKind;
use crate::link::fixture::{FakePeer, PEERS_BUDGET};
use crate::memory::fixture::TestBuffer;
use crate::messaging::MessageKind::{self, Bytes, Eager, Plain, Synchronous};
use crate::path::Path;
use crate::protocol::budget::Account;
use crate::protocol::frame::{Body, Frame};
use crate::protocol::select::PathKind;
use crate::requests::Kind;

fn active() -> MessageKind {
    MessageKind::Active { header: b"header".to_vec(), is_synchronous: false }
}

fn connected() -> (Owner, FakePeer) {
    let mut owner = Owner::new("4K");
    let peer = owner.connect();
    (owner, peer)
}

/// Spends all of the peer's budget for this kind of message.
fn fill_budget(owner: &mut Owner, peer: &mut FakePeer, kind: fn() -> MessageKind) {
    let filler = TestBuffer::poisoned(1024);
    while !owner.messaging.lacks_credit(peer.index, &kind()) {
        let send = owner.send(peer, &filler, kind());
        success(&mut owner.cx, send);
    }
    assert_eq!(peer.frames().len() as u64, PEERS_BUDGET / 1024);
}

fn credit(account: Account) -> Frame {
    Frame::Credit { account, amount: PEERS_BUDGET }
}

/// The number of the offer that is the only frame sent.
#[track_caller]
fn take_offer(peer: &mut FakePeer) -> u64 {
    let Frame::Message { body: Body::Offer { offer, .. }, .. } = peer.frame() else { panic!("no offer") };
    offer
}

#[test]
fn a_small_message_goes_inline_and_finishes_at_once() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::heap(b"hello"));
    let send = owner.send(&peer, &buffer, Plain);
    assert!(
        matches!(peer.frame(), Frame::Message { tag: 1, body: Body::Inline(bytes), .. } if bytes == b"hello")
    );
    assert_eq!(success(&mut owner.cx, send).path, Path::Inline);
}

#[test]
fn a_large_or_synchronous_message_is_offered_and_finishes_when_settled() {
    for (length, kind) in [(2048, Plain), (1, Synchronous)] {
        let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(length));
        let send = owner.send(&peer, &buffer, kind);
        let offer = take_offer(&mut peer);
        assert!(owner.is_pending(send));
        owner.feed(&peer, Frame::Settle { offer, outcome: Ok(Some(PathKind::ProcessVm)) });
        assert_eq!(success(&mut owner.cx, send).path, Path::ProcessVm);
        assert!(owner.messaging.offered(peer.index, offer).is_none());
    }
}

#[test]
fn an_offer_is_not_settled_by_another_peer_nor_while_we_copy_it() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(2048));
    let (other, send) = (owner.connect(), owner.send(&peer, &buffer, Plain));
    let offer = take_offer(&mut peer);
    owner.feed(&other, Frame::Settle { offer, outcome: Ok(None) });
    owner.messaging.hold_offer(peer.index, offer);
    owner.feed(&peer, Frame::Settle { offer, outcome: Ok(None) });
    assert!(owner.is_pending(send));
}

#[test]
fn past_the_budget_a_small_message_is_offered_until_credit_comes() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
    fill_budget(&mut owner, &mut peer, || Plain);
    owner.send(&peer, &buffer, Plain);
    assert!(matches!(peer.frame(), Frame::Message { body: Body::Offer { throttled: true, .. }, .. }));
    owner.feed(&peer, credit(Account::Tagged));
    owner.send(&peer, &buffer, Plain);
    assert!(matches!(peer.frame(), Frame::Message { body: Body::Inline(_), .. }));
}

#[test]
fn active_messages_past_the_budget_hold_up_a_flush_but_no_other_kind() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
    fill_budget(&mut owner, &mut peer, active);
    let (held, flush) = (owner.send(&peer, &buffer, active()), owner.cx.requests.insert(Kind::Other));
    owner.call(|messaging, _, cx| messaging.flush(peer.index, flush, cx));
    owner.send(&peer, &buffer, Plain);
    owner.feed(&peer, credit(Account::Tagged));
    assert!(matches!(peer.frame(), Frame::Message { header: None, .. }));
    assert!(owner.is_pending(held) && owner.is_pending(flush));

    owner.feed(&peer, credit(Account::Active));
    assert!(matches!(peer.frame(), Frame::Message { header: Some(_), .. }));
    success(&mut owner.cx, held);
    success(&mut owner.cx, flush);
}

#[test]
fn a_sender_without_credit_needs_sweeps_only_until_its_one_warning() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
    fill_budget(&mut owner, &mut peer, active);
    assert!(!owner.messaging.sweep(&mut owner.cx));
    owner.send(&peer, &buffer, active());
    assert!(owner.messaging.sweep(&mut owner.cx));
    owner.cx.advance_clock(Duration::from_secs(2));
    assert!(!owner.messaging.sweep(&mut owner.cx));
    owner.send(&peer, &buffer, active());
    assert!(!owner.messaging.sweep(&mut owner.cx));
}

#[test]
fn cancelling_drops_a_message_that_has_not_left_and_asks_for_an_offer_back() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(2048));
    fill_budget(&mut owner, &mut peer, active);
    let [held, offered] = [active(), Plain].map(|kind| owner.send(&peer, &buffer, kind));
    let number = take_offer(&mut peer);
    for request in [held, offered] {
        let Kind::Send { number, .. } = owner.cx.requests.kind(request) else { panic!("no send") };
        owner.call(|messaging, _, cx| messaging.cancel_send(peer.index, number, cx));
    }
    owner.feed(&peer, credit(Account::Active));
    assert!(matches!(peer.frame(), Frame::Withdraw { offer } if offer == number));
    assert_eq!(failure(&mut owner.cx, held), ErrorKind::Cancelled);
    assert!(owner.is_pending(offered), "the peer may be reading it");
}

#[test]
fn only_an_eager_offer_is_supplied_and_only_once_and_within_half_the_budget() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(2048));
    let mut demands_supplied = |kind| {
        owner.send(&peer, &buffer, kind);
        let offer = take_offer(&mut peer);
        (0..2).for_each(|_| owner.feed(&peer, Frame::Demand { offer }));
        peer.frames().iter().filter(|frame| matches!(frame, Frame::Supply { .. })).count()
    };
    assert_eq!(demands_supplied(Plain), 0);
    assert_eq!([(); 2].map(|()| demands_supplied(Eager { limit: 4096 })), [1, 0]);
    assert_eq!(demands_supplied(Eager { limit: 0 }), 0);

    owner.feed(&peer, Frame::Credit { account: Account::Tagged, amount: PEERS_BUDGET * 4 });
    assert!(matches!(peer.frame(), Frame::Supply { .. }), "the demand that found no room is met later");
}

#[test]
fn a_close_fails_what_has_not_left_at_once_and_an_offer_once_it_is_out_of_reach() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(2048));
    fill_budget(&mut owner, &mut peer, active);
    let [held, offered] = [active(), Plain].map(|kind| owner.send(&peer, &buffer, kind));
    owner.begin_close(&peer);
    assert_eq!(failure(&mut owner.cx, held), ErrorKind::Closed);
    owner.call(|messaging, _, cx| messaging.stop_awaiting(peer.index, |_| false, cx));
    assert!(owner.is_pending(offered));
    owner.call(|messaging, _, cx| messaging.stop_awaiting(peer.index, |_| true, cx));
    assert_eq!(failure(&mut owner.cx, offered), ErrorKind::Closed);
}

#[test]
fn a_message_behind_a_stream_is_offered_at_once_and_ready_when_that_has_passed() {
    on_simulated_gpu(|_| {
        let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
        let (event, work) = unfinished_work();
        owner.send_after(&peer, &buffer, Plain, Some(event));
        let Frame::Message { body: Body::Offer { offer: late, late: true, .. }, .. } = peer.frame() else {
            panic!("no late offer")
        };
        drop(work);
        owner.wait_for_stream();
        assert!(matches!(peer.frame(), Frame::Ready { offer, outcome: Ok(()) } if offer == late));
    });
}

#[test]
fn ready_never_precedes_its_offer() {
    on_simulated_gpu(|_| {
        let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(2048));
        fill_budget(&mut owner, &mut peer, active);
        let (event, work) = unfinished_work();
        owner.send_after(&peer, &buffer, active(), Some(event));
        drop(work);
        owner.wait_for_stream();
        assert!(peer.frames().is_empty());
        owner.feed(&peer, credit(Account::Active));
        assert!(matches!(peer.frame(), Frame::Message { body: Body::Offer { late: false, .. }, .. }));
    });
}

#[test]
fn a_message_whose_stream_fails_before_it_has_left_never_leaves() {
    on_simulated_gpu(|_| {
        let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
        fill_budget(&mut owner, &mut peer, active);
        let (event, _work) = unfinished_work();
        let send = owner.send_after(&peer, &buffer, active(), Some(event));
        owner.fail_stream();
        owner.feed(&peer, credit(Account::Active));
        assert!(peer.frames().is_empty());
        assert_eq!(failure(&mut owner.cx, send), ErrorKind::Cuda);
    });
}

#[test]
fn a_write_whose_stream_fails_behind_a_full_link_still_marks_its_place() {
    on_simulated_gpu(|_| {
        let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
        let (event, _work) = unfinished_work();
        while owner.cx.links[peer.index].is_writable() {
            owner.cx.post(peer.index, &Frame::Notify(vec![0; 4096].into()));
        }
        owner.send_after(&peer, &buffer, Bytes, Some(event));
        owner.fail_stream();
        let mut frames = peer.frames();
        owner.call(|messaging, _, cx| messaging.send_queued(peer.index, cx));
        frames.extend(peer.frames());
        frames.retain(|frame| !matches!(frame, Frame::Notify(_)));
        assert!(matches!(
            frames[..],
            [Frame::Bytes { body: Body::Offer { offer, late: true, .. }, .. }, Frame::Ready { offer: failed, outcome: Err(_) }]
                if offer == failed
        ));
    });
}
