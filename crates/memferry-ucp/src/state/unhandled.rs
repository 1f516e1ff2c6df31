//! Active messages that came before their handlers were set.
//!
//! UCX drops those. But one progress call here can deliver what takes several there, such as both the completion of a
//! request and its answer. So a program that always sets its handler in time on UCX may be too late here, and its
//! messages are kept, within limits.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use memferry::Message;

/// The most that is kept, counting [`OVERHEAD`] for each message. Past that the oldest are given up.
const MAX_BYTES: usize = 64 << 20;
const OVERHEAD: usize = 256;
/// How long a rendezvous is kept. Its sender waits for all that time.
const MAX_SENDER_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Unhandled {
    /// Oldest first, each with when it was put here.
    messages: RefCell<VecDeque<(Message, Instant)>>,
    bytes: Cell<usize>,
}

fn cost(message: &Message) -> usize {
    OVERHEAD + message.header().len() + message.payload().map_or(0, <[u8]>::len)
}

impl Unhandled {
    /// Keeps a message, and returns those that have to go to make room for it.
    pub(crate) fn keep(&self, message: Message) -> Vec<Message> {
        let (mut messages, mut given_up) = (self.messages.borrow_mut(), Vec::new());
        self.bytes.update(|bytes| bytes + cost(&message));
        messages.push_back((message, Instant::now()));
        while let Some((oldest, _)) = messages.pop_front_if(|_| self.bytes.get() > MAX_BYTES) {
            self.bytes.update(|bytes| bytes - cost(&oldest));
            given_up.push(oldest);
        }
        given_up
    }

    /// Removes the messages that `is_wanted` selects, oldest first.
    pub(crate) fn take(&self, is_wanted: impl Fn(&Message) -> bool) -> Vec<Message> {
        self.take_where(|message, _| is_wanted(message))
    }

    /// Removes the messages that have kept their senders waiting for too long.
    pub(crate) fn take_overdue(&self) -> Vec<Message> {
        self.take_where(|message, since| message.payload().is_none() && since.elapsed() >= MAX_SENDER_WAIT)
    }

    pub(crate) fn keeps_a_sender_waiting(&self) -> bool {
        self.messages.borrow().iter().any(|(message, _)| message.payload().is_none())
    }

    fn take_where(&self, is_wanted: impl Fn(&Message, Instant) -> bool) -> Vec<Message> {
        let (taken, kept): (VecDeque<_>, _) =
            self.messages.take().into_iter().partition(|(message, since)| is_wanted(message, *since));
        self.messages.replace(kept);
        self.bytes.update(|bytes| bytes - taken.iter().map(|(message, _)| cost(message)).sum::<usize>());
        taken.into_iter().map(|(message, _)| message).collect()
    }
}
