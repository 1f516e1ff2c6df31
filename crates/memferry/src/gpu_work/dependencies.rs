//! Operations that start after the application's work on a stream.
//!
//! We poll for that work instead of queueing behind it, so our own streams only ever hold what can run.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::device::StreamEvent;
use crate::error::Error;
use crate::events::{Dependent, Event, Events};

#[derive(Default)]
pub(crate) struct StreamDependencies {
    /// A queue for each stream, in that stream's order, so that only the first event of each has to be polled.
    streams: Vec<VecDeque<(Arc<StreamEvent>, Dependent)>>,
}

impl StreamDependencies {
    /// Makes `dependent` wait for a CUDA event. `Event::StreamPassed` follows.
    pub(crate) fn add(&mut self, event: impl Into<Arc<StreamEvent>>, dependent: Dependent) {
        let event: Arc<StreamEvent> = event.into();
        let is_its_stream = |queue: &&mut VecDeque<(Arc<StreamEvent>, _)>| {
            queue.front().is_some_and(|(other, _)| other.stream_id() == event.stream_id())
        };
        match self.streams.iter_mut().find(is_its_stream) {
            Some(queue) => queue.push_back((event, dependent)),
            None => self.streams.push([(event, dependent)].into()),
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    /// Returns whether any stream has moved on.
    pub(crate) fn poll(&mut self, events: &mut Events) -> bool {
        let mut busy = false;
        self.streams.retain_mut(|queue| {
            while let Some((event, dependent)) = queue.front() {
                // Destroying the event could block while the driver is stalled.
                let Some(_unstalled) = event.context().unless_stalled() else { return true };
                match event.has_passed() {
                    Ok(false) => return true,
                    result => {
                        events.push(Event::StreamPassed(*dependent, result.map(drop).map_err(Error::cuda)))
                    }
                }
                queue.pop_front();
                busy = true;
            }
            false
        });
        busy
    }

    /// Fails everything that still waits.
    pub(crate) fn fail_all(&mut self, error: &Error, events: &mut Events) {
        for (_, dependent) in self.streams.drain(..).flatten() {
            events.push(Event::StreamPassed(dependent, Err(error.clone())));
        }
    }
}
