//! The reference model of tagged messages: what one worker's receives may have taken from one sender.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// The send request succeeded.
    Sent,
    Pending,
    Withdrawn,
    /// The sender or the receiver died.
    Unknown,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    pub(super) id: u64,
    pub(super) tag: u64,
    pub(super) is_synchronous: bool,
    pub(super) fate: Fate,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Posted {
    pub(super) tag: u64,
    pub(super) mask: u64,
    /// The id of the message that the receive took, or `None` if it is still pending.
    pub(super) took: Option<u64>,
}

/// Checks that each receive, in the order they were posted, took the first remaining message that matches. `receives`
/// are those that took one of these messages, or still could. Returns the messages that are left.
pub(super) fn replay(mut messages: Vec<Sent>, receives: &[Posted]) -> Result<Vec<Sent>, String> {
    messages.retain(|message| message.fate != Fate::Withdrawn);
    for receive in receives {
        let is_due = |message: &Sent| {
            (message.tag ^ receive.tag) & receive.mask == 0
                && (message.fate != Fate::Unknown || receive.took == Some(message.id))
        };
        let due = messages.iter().position(is_due).map(|index| messages.remove(index));
        if due.map(|message| message.id) != receive.took {
            return Err(format!("{receive:?} should have taken {due:?}"));
        } else if due.is_some_and(|message| message.fate == Fate::Pending) {
            return Err(format!("{due:?} was received, and is still pending"));
        }
    }
    match messages.iter().find(|message| message.is_synchronous && message.fate == Fate::Sent) {
        Some(message) => Err(format!("{message:?} finished without a receive")),
        None => Ok(messages),
    }
}
