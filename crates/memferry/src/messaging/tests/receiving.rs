use memferry_testkit::{assert_bytes, pattern};

use super::Owner;
use crate::cx::fixture::{failure, success};
use crate::error::{Error, ErrorKind};
use crate::link::fixture::FakePeer;
use crate::memory::fixture::{POISON, TestBuffer};
use crate::messaging::MessageKind;
use crate::peer_id::{ByteStreamId, PeerId};
use crate::protocol::budget::{Account, OVERHEAD};
use crate::protocol::frame::{Body, Frame, JobError};
use crate::protocol::matching::Pattern;
use crate::protocol::placement::Distance;
use crate::protocol::select::PathKind;
use crate::requests::RequestKey;

const MIB: usize = 1 << 20;
const OFFER: u64 = 77;

fn connected() -> (Owner, FakePeer) {
    let mut owner = Owner::new("4K");
    let peer = owner.connect();
    (owner, peer)
}

fn inline(tag: u64, bytes: &[u8]) -> Frame {
    Frame::Message { tag, header: None, body: Body::Inline(bytes.to_vec().into()) }
}

fn offer_of(source: &TestBuffer, late: bool) -> Body {
    Body::Offer {
        offer: OFFER,
        memory: source.as_peers_heap(),
        late,
        throttled: false,
        eager: false,
        priority: 0,
    }
}

fn offered(tag: u64, source: &TestBuffer, late: bool) -> Frame {
    Frame::Message { tag, header: None, body: offer_of(source, late) }
}

fn read(owner: &mut Owner, peer: &FakePeer, buffer: &TestBuffer, unit: u64) -> RequestKey {
    owner.call(|messaging, transfers, cx| {
        messaging.read(
            ByteStreamId { sender: peer.id, number: 0 },
            (buffer.for_request(), unit),
            None,
            transfers,
            cx,
        )
    })
}

/// Connects a peer that sends this many messages of 1 MiB under one tag, and leaves.
fn send_and_leave(owner: &mut Owner, tag: u64, count: usize) -> PeerId {
    let peer = owner.connect();
    (0..count).for_each(|_| owner.feed(&peer, inline(tag, &vec![tag as u8; MIB])));
    owner.remove(&peer);
    peer.id
}

#[test]
fn inline_and_offered_messages_match_in_the_order_they_came() {
    let ((mut owner, mut peer), source) = (connected(), TestBuffer::heap(b"2"));
    for frame in [inline(1, b"1"), inline(9, b"9"), offered(1, &source, false), inline(1, b"3")] {
        owner.feed(&peer, frame);
    }
    assert!(peer.frames().is_empty(), "an offer is fetched only into its receive");
    for expected in [b"1", b"2", b"3"] {
        let buffer = TestBuffer::poisoned(1);
        let receive = owner.receive(&buffer, 1);
        assert_eq!((success(&mut owner.cx, receive).sender, buffer.contents()), (peer.id, expected.into()));
    }
    assert!(matches!(peer.frame(), Frame::Settle { offer: OFFER, outcome: Ok(Some(PathKind::InProcess)) }));
}

#[test]
fn a_message_that_is_too_long_fails_its_receive_but_not_its_send() {
    let ((mut owner, mut peer), source) = (connected(), TestBuffer::heap(b"long"));
    let buffer = TestBuffer::poisoned(3);
    let receive = owner.receive(&buffer, 1);
    owner.feed(&peer, offered(1, &source, false));
    assert_eq!((failure(&mut owner.cx, receive), buffer.contents()), (ErrorKind::Truncated, vec![POISON; 3]));
    assert!(matches!(peer.frame(), Frame::Settle { offer: OFFER, outcome: Ok(None) }));
}

#[test]
fn a_late_offer_matches_at_once_but_is_read_only_when_ready() {
    let ((mut owner, mut peer), source) = (connected(), TestBuffer::heap(b"old"));
    let buffers = [(); 2].map(|()| TestBuffer::poisoned(3));
    let [first, second] = buffers.each_ref().map(|buffer| owner.receive(buffer, 1));
    owner.feed(&peer, offered(1, &source, true));
    owner.feed(&peer, inline(1, b"two"));
    success(&mut owner.cx, second);
    assert!(owner.is_pending(first) && peer.frames().is_empty());

    source.overwrite(b"new");
    owner.feed(&peer, Frame::Ready { offer: OFFER, outcome: Ok(()) });
    success(&mut owner.cx, first);
    assert_eq!(buffers.map(|buffer| buffer.contents()), [b"new", b"two"]);
}

#[test]
fn a_late_offer_whose_stream_failed_fails_the_receive_that_matches_it_later() {
    let ((mut owner, mut peer), source) = (connected(), TestBuffer::heap(b"x"));
    let (buffer, fault) = (TestBuffer::poisoned(1), Error::new(ErrorKind::Cuda, "a kernel faulted"));
    owner.feed(&peer, offered(1, &source, true));
    owner.feed(&peer, Frame::Ready { offer: OFFER, outcome: Err((&fault).into()) });
    let receive = owner.receive(&buffer, 1);
    assert_eq!((failure(&mut owner.cx, receive), buffer.contents()), (ErrorKind::Cuda, vec![POISON]));
    assert!(matches!(peer.frame(), Frame::Settle { offer: OFFER, outcome: Err(_) }));
}

#[test]
fn a_withdrawn_offer_is_settled_once_and_matches_nothing() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(1));
    owner.feed(&peer, offered(1, &buffer, false));
    (0..2).for_each(|_| owner.feed(&peer, Frame::Withdraw { offer: OFFER }));
    assert!(matches!(peer.frame(), Frame::Settle { offer: OFFER, outcome: Err(_) }));
    let receive = owner.receive(&buffer, 1);
    assert!(owner.is_pending(receive));
}

fn eagerly_offered(tag: u64, source: &TestBuffer) -> Frame {
    let memory = source.as_peers_heap();
    let body = Body::Offer { offer: OFFER, memory, late: false, throttled: false, eager: true, priority: 0 };
    Frame::Message { tag, header: None, body }
}

fn supply(bytes: &[u8]) -> Frame {
    Frame::Supply { offer: OFFER, bytes: Some(bytes.to_vec().into()) }
}

#[test]
fn an_eager_offer_is_demanded_once_something_else_is_awaited_or_at_a_sweep() {
    let source = TestBuffer::poisoned(2048);
    let receive_another = |owner: &mut Owner| _ = owner.receive(&source, 2);
    for trigger in ["earlier receive", "earlier send", "later receive", "later probe", "sweep"] {
        let (mut owner, mut peer) = connected();
        match trigger {
            "earlier receive" => receive_another(&mut owner),
            "earlier send" => _ = owner.send(&peer, &source, MessageKind::Plain),
            _ => {}
        }
        peer.frames();
        owner.feed(&peer, eagerly_offered(1, &source));
        assert!(trigger.starts_with("earlier") || peer.frames().is_empty());
        match trigger {
            "later receive" => receive_another(&mut owner),
            "later probe" => {
                _ = owner.messaging.probe(Pattern { tag: 2, mask: u64::MAX, sender: 0 }, &mut owner.cx)
            }
            "sweep" => _ = owner.messaging.sweep(&mut owner.cx),
            _ => {}
        }
        assert!(matches!(peer.frame(), Frame::Demand { offer: OFFER }), "{trigger}");
    }
}

#[test]
fn a_supplied_payload_takes_its_offers_place_among_the_messages() {
    let (mut owner, mut peer) = connected();
    owner.feed(&peer, eagerly_offered(1, &TestBuffer::poisoned(2)));
    owner.feed(&peer, inline(1, b"cd"));
    owner.feed(&peer, supply(b"ab"));
    assert!(matches!(peer.frame(), Frame::Settle { offer: OFFER, outcome: Ok(None) }));
    for expected in [b"ab", b"cd"] {
        let buffer = TestBuffer::poisoned(2);
        owner.receive(&buffer, 1);
        assert_eq!(buffer.contents(), expected);
    }
}

#[test]
fn a_payload_supplied_after_its_offer_was_received_is_only_credited() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(1024));
    owner.feed(&peer, eagerly_offered(1, &TestBuffer::poisoned(0)));
    owner.receive(&buffer, 1);
    owner.messaging.sweep(&mut owner.cx);
    assert!(matches!(peer.frame(), Frame::Settle { offer: OFFER, .. }));
    owner.feed(&peer, supply(&[0; 1024]));
    assert!(matches!(peer.frame(), Frame::Credit { account: Account::Tagged, .. }));
    let receive = owner.receive(&buffer, 1);
    assert!(owner.is_pending(receive));
}

#[test]
fn a_supplied_payload_of_another_length_is_a_violation() {
    let (mut owner, peer) = connected();
    owner.feed(&peer, eagerly_offered(1, &TestBuffer::poisoned(2)));
    assert_eq!(owner.try_feed(&peer, supply(b"abc")), Err(Error::protocol("").kind()));
}

#[test]
fn credit_is_given_when_the_application_takes_a_message_and_not_before() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(1024));
    owner.feed(&peer, inline(1, &[0; 1024]));
    assert!(peer.frames().is_empty());
    owner.receive(&buffer, 1);
    assert!(
        matches!(peer.frame(), Frame::Credit { account: Account::Tagged, amount } if amount == 1024 + OVERHEAD)
    );
}

#[test]
fn a_peer_that_overdraws_an_account_twice_breaks_the_protocol() {
    let (mut owner, peer) = connected();
    let kinds: [fn(Vec<u8>) -> Frame; 4] = [
        |bytes| inline(1, &bytes),
        |bytes| Frame::Bytes { stream: 0, body: Body::Inline(bytes.into()) },
        |bytes| Frame::Notify(bytes.into()),
        |bytes| Frame::Message { tag: 1, header: Some(bytes.into()), body: Body::Inline(Vec::new().into()) },
    ];
    for frame in kinds {
        owner.feed(&peer, frame(vec![0; 5000]));
        assert_eq!(owner.try_feed(&peer, frame(vec![0; 1])), Err(ErrorKind::Protocol));
    }
}

#[test]
fn an_active_message_waits_for_its_handler_and_holds_up_no_other() {
    let (mut owner, peer) = connected();
    owner.messaging.accept_active(Some(2), &mut owner.cx);
    for tag in [1, 2] {
        let (header, body) = (Some(Vec::new().into()), Body::Inline(Vec::new().into()));
        owner.feed(&peer, Frame::Message { tag, header, body });
    }
    let Owner { messaging, cx, .. } = &mut owner;
    assert_eq!([(); 2].map(|()| messaging.next_active(cx).map(|arrival| arrival.tag)), [Some(2), None]);
    messaging.accept_active(Some(1), cx);
    assert_eq!(messaging.next_active(cx).map(|arrival| arrival.tag), Some(1));
}

#[test]
fn a_read_takes_whole_units_across_writes() {
    let ((mut owner, mut peer), source) = (connected(), TestBuffer::heap(b"defghij"));
    owner.feed(&peer, Frame::Bytes { stream: 0, body: Body::Inline(b"abc".to_vec().into()) });
    owner.feed(&peer, Frame::Bytes { stream: 0, body: offer_of(&source, false) });
    assert!(
        matches!(peer.frame(), Frame::Settle { outcome: Ok(_), .. }),
        "a writer need not wait for a read"
    );

    let buffer = TestBuffer::heap(&[b'.'; 12]);
    let first = read(&mut owner, &peer, &buffer, 4);
    assert_eq!((success(&mut owner.cx, first).length, buffer.contents()), (8, b"abcdefgh....".into()));
    let second = read(&mut owner, &peer, &buffer, 4);
    assert!(owner.is_pending(second), "only half a unit is left");
}

/// The peer writes this many offers to the stream. Returns the jobs that fetch them, none of which has been answered.
fn fetches_of_writes(owner: &mut Owner, peer: &mut FakePeer, source: &TestBuffer, count: u64) -> Vec<u64> {
    let placement = &mut owner.cx.links[peer.index].placement;
    (placement.distance, placement.over_tcp) = (Distance::Network, true);
    for offer in OFFER..OFFER + count {
        let memory = source.as_peers_heap();
        let body = Body::Offer { offer, memory, late: false, throttled: false, eager: false, priority: 0 };
        owner.feed(peer, Frame::Bytes { stream: 0, body });
    }
    let job = |frame| if let Frame::Copy(request) = frame { Some(request.job) } else { None };
    peer.frames().into_iter().filter_map(job).collect()
}

#[test]
fn over_a_network_no_write_waits_for_the_fetch_of_the_one_before() {
    let buffer = TestBuffer::poisoned(8);
    for reads in [0, 1, 6] {
        let (mut owner, mut peer) = connected();
        (0..reads).for_each(|_| _ = read(&mut owner, &peer, &buffer, 8));
        assert_eq!(fetches_of_writes(&mut owner, &mut peer, &buffer, 6).len(), 6, "with {reads} reads");
    }
}

#[test]
fn a_failed_fetch_fails_no_read_while_a_later_fetch_may_still_write_to_one() {
    let ((mut owner, mut peer), buffer) = (connected(), TestBuffer::poisoned(8));
    let reads = [(); 2].map(|()| read(&mut owner, &peer, &buffer, 8));
    for job in fetches_of_writes(&mut owner, &mut peer, &buffer, 2) {
        assert!(reads.iter().all(|&read| owner.is_pending(read)));
        let failed = Frame::Copied { job, outcome: Err(JobError::Failed((&Error::cancelled()).into())) };
        owner.call(|_, transfers, cx| transfers.handle_frame(peer.index, failed, cx)).unwrap();
    }
    reads.into_iter().for_each(|read| _ = failure(&mut owner.cx, read));
    let is_refusal = |frame: &&Frame| matches!(frame, Frame::Settle { outcome: Err(_), .. });
    assert_eq!(peer.frames().iter().filter(is_refusal).count(), 2);
}

#[test]
fn nothing_is_read_past_a_write_that_was_lost() {
    let ((mut owner, peer), buffer) = (connected(), TestBuffer::poisoned(8));
    let fault = Error::new(ErrorKind::Cuda, "a kernel faulted");
    owner.feed(&peer, Frame::Bytes { stream: 0, body: offer_of(&buffer, true) });
    owner.feed(&peer, Frame::Bytes { stream: 0, body: Body::Inline(b"later".to_vec().into()) });
    owner.feed(&peer, Frame::Ready { offer: OFFER, outcome: Err((&fault).into()) });
    for _ in 0..2 {
        let read = read(&mut owner, &peer, &buffer, 1);
        assert_eq!(failure(&mut owner.cx, read), ErrorKind::Cuda);
    }
}

#[test]
fn an_offer_of_a_peer_that_left_keeps_its_place_unless_it_was_the_last() {
    let ((mut owner, peer), buffer) = (connected(), TestBuffer::poisoned(1));
    for frame in [offered(1, &buffer, false), inline(1, b"x")] {
        owner.feed(&peer, frame);
    }
    let body = Body::Offer {
        offer: OFFER + 1,
        memory: buffer.as_peers_heap(),
        late: false,
        throttled: false,
        eager: false,
        priority: 0,
    };
    owner.feed(&peer, Frame::Message { tag: 1, header: None, body });
    owner.remove(&peer);
    let [lost, whole, last] = [(); 3].map(|()| owner.receive(&buffer, 1));
    assert_eq!(failure(&mut owner.cx, lost), ErrorKind::Closed);
    success(&mut owner.cx, whole);
    assert!(owner.is_pending(last));
}

#[test]
fn peers_that_have_left_share_one_cap_and_the_oldest_loses_its_messages_visibly() {
    // The cap is four budgets, so five of these peers fit it and six do not.
    let (mut owner, buffer) = (Owner::new("4M"), TestBuffer::poisoned(MIB));
    let ids: Vec<_> = (0..6).map(|tag| send_and_leave(&mut owner, tag, 3)).collect();
    let [first, second] = [(); 2].map(|()| owner.receive(&buffer, 0));
    assert_eq!(failure(&mut owner.cx, first), ErrorKind::PeerLost);
    assert!(owner.is_pending(second) && owner.cx.links.reason(ids[0]).to_string().contains("dropped unread"));
    for tag in (1..6).flat_map(|tag| [tag; 3]) {
        let receive = owner.receive(&buffer, tag);
        success(&mut owner.cx, receive);
        assert_bytes(&buffer.contents(), &vec![tag as u8; MIB]);
    }
}

#[test]
fn messages_that_were_taken_no_longer_count_against_the_cap() {
    let (mut owner, buffer) = (Owner::new("4M"), TestBuffer::poisoned(MIB));
    send_and_leave(&mut owner, 0, 1);
    for tag in 1..10 {
        send_and_leave(&mut owner, tag, 3);
        (0..3).for_each(|_| _ = owner.receive(&buffer, tag));
    }
    let receive = owner.receive(&buffer, 0);
    success(&mut owner.cx, receive);
}

#[test]
fn the_last_peer_to_leave_keeps_its_messages_even_past_the_cap() {
    let ((mut owner, peer), bytes) = (connected(), pattern(1, 17 * MIB));
    owner.feed(&peer, inline(1, &bytes));
    owner.remove(&peer);
    let buffer = TestBuffer::poisoned(bytes.len());
    owner.receive(&buffer, 1);
    assert_bytes(&buffer.contents(), &bytes);
}
