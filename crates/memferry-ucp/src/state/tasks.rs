//! The queue of events that a progress call has yet to deliver to the program, in the order that they happened.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use memferry::{Endpoint, Message};

use super::completion::Completion;
use super::ep::Ep;
use super::request::Request;
use super::token::Token;
use crate::ffi::status::Status;

pub(crate) enum Task {
    /// An operation's work has finished.
    Finish(Token),
    /// A receive has finished.
    Complete(Request, Completion),
    /// An active message has arrived.
    Deliver(Message),
    /// A connection has ended, or could not be made.
    FailConnection(Endpoint, Status),
    /// One endpoint has failed, before or without a report that its connection has ended.
    FailEp(Rc<Ep>, Status),
}

#[derive(Default)]
pub(crate) struct Tasks(RefCell<VecDeque<Task>>);

impl Tasks {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.borrow().len()
    }

    /// Whether an active message with this id of the core's is queued.
    pub(crate) fn has_message(&self, id: u64) -> bool {
        self.0
            .borrow()
            .iter()
            .any(|task| matches!(task, Task::Deliver(message) if message.envelope().tag == id))
    }

    #[inline]
    pub(crate) fn push(&self, task: Task) {
        self.0.borrow_mut().push_back(task);
    }

    pub(crate) fn push_front(&self, task: Task) {
        self.0.borrow_mut().push_front(task);
    }

    /// Takes the result of one receive out of turn, if it is queued.
    pub(crate) fn take_receive(&self, request: Request) -> Option<Completion> {
        let mut tasks = self.0.borrow_mut();
        let (position, completion) = tasks.iter().enumerate().find_map(|(position, task)| match task {
            Task::Complete(queued, completion) if queued.address() == request.address() => {
                Some((position, *completion))
            }
            _ => None,
        })?;
        tasks.remove(position);
        Some(completion)
    }

    #[inline]
    pub(crate) fn pop(&self) -> Option<Task> {
        self.0.borrow_mut().pop_front()
    }
}
