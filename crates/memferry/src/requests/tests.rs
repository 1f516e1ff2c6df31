use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};

use super::{Kind, Report, Requests};
use crate::error::{Error, ErrorKind};
use crate::path::Path;

#[derive(Default)]
struct WakeCount(AtomicU32);

impl Wake for WakeCount {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

fn tokens(requests: &mut Requests) -> Vec<u64> {
    let mut tokens = Vec::new();
    requests.take_tokens(&mut tokens);
    tokens
}

#[test]
fn a_key_is_reused_only_once_its_result_is_taken_and_keeps_nothing_of_it() {
    let mut requests = Requests::default();
    let first = requests.insert(Kind::Receive);
    requests.watch(Some(first), 7);
    requests.finish(first, Err(Error::cancelled()));
    assert_ne!(requests.insert(Kind::Other), first);
    assert_eq!(requests.take(first).err().unwrap().kind(), ErrorKind::Cancelled);

    assert_eq!(requests.insert(Kind::Receive), first);
    assert!(!requests.is_finished(first));
    requests.finish(first, Ok(Report::moved(5, Path::Mapped)));
    assert_eq!(requests.take(first).unwrap().length, 5);
    assert_eq!(tokens(&mut requests), [7]);
}

#[test]
fn a_finished_request_is_news_and_can_no_longer_be_cancelled() {
    let mut requests = Requests::default();
    let (key, news) = (requests.insert(Kind::Operation(3)), requests.news());
    assert!(matches!(requests.kind(key), Kind::Operation(3)));
    requests.finish(key, Ok(Report::EMPTY));
    assert!(matches!(requests.kind(key), Kind::Other) && requests.news() > news);
}

#[test]
fn tokens_come_in_the_order_of_finishing_and_the_latest_of_a_request_counts() {
    let mut requests = Requests::default();
    let [first, second, third] = [(); 3].map(|()| requests.insert(Kind::Other));
    for (key, token) in [(first, 0), (first, 1), (second, 2)] {
        requests.watch(Some(key), token);
    }
    assert!(!requests.has_tokens());
    for key in [third, second, first] {
        requests.finish(key, Ok(Report::EMPTY));
    }
    requests.watch(Some(third), 3);
    requests.watch(None, 4);
    assert_eq!(tokens(&mut requests), [2, 1, 3, 4]);
}

#[test]
fn only_the_latest_waker_is_woken_and_not_by_the_table() {
    let (mut requests, counts) = (Requests::default(), [(); 2].map(|()| Arc::new(WakeCount::default())));
    let (key, woken) =
        (requests.insert(Kind::Other), || counts.each_ref().map(|count| count.0.load(Relaxed)));
    counts.iter().for_each(|count| requests.set_waker(key, &Waker::from(count.clone())));
    assert!(requests.is_any_awaited());
    assert_eq!(Arc::strong_count(&counts[0]), 2, "dropping a waker runs the executor's code too");

    requests.finish(key, Ok(Report::EMPTY));
    assert!(!requests.is_any_awaited() && requests.has_deferred());
    assert_eq!(woken(), [0, 0]);
    requests.take_wakers().into_iter().for_each(Waker::wake);
    assert_eq!(woken(), [0, 1]);
}

#[test]
fn an_abandoned_request_keeps_its_buffer_until_it_finishes() {
    let (mut requests, buffer) = (Requests::default(), Arc::new(()));
    let key = requests.insert(Kind::Other);
    requests.abandon(key, Box::new(buffer.clone()));
    assert!(requests.take_buffers().is_empty());

    requests.finish(key, Ok(Report::EMPTY));
    assert_eq!(Arc::strong_count(&buffer), 2, "a buffer is dropped only after unlocking");
    drop(requests.take_buffers());
    assert_eq!(Arc::strong_count(&buffer), 1);
    assert_eq!(requests.insert(Kind::Other), key, "nobody else would free the key");
}

#[test]
fn abandoning_a_finished_request_frees_it_at_once() {
    let mut requests = Requests::default();
    let key = requests.insert(Kind::Other);
    requests.finish(key, Err(Error::cancelled()));
    requests.abandon(key, Box::new(()));
    assert_eq!((requests.take_buffers().len(), requests.insert(Kind::Other)), (1, key));
}

#[test]
fn an_abandoned_request_wakes_nobody() {
    let mut requests = Requests::default();
    let key = requests.insert(Kind::Other);
    requests.set_waker(key, Waker::noop());
    requests.abandon(key, Box::new(()));
    assert!(!requests.is_any_awaited());
    requests.finish(key, Ok(Report::EMPTY));
    assert!(requests.take_wakers().is_empty());
}
