//! Progress: taking the core's news, and telling the program in the order that it happened.

use std::ffi::c_uint;
use std::rc::Rc;

use memferry::{Endpoint, Event, Message};

use crate::endpoint::Ep;
use crate::ffi::{Handle, guard};
use crate::operation::Token;
use crate::request::Request;
use crate::status::{Status, StatusPointer};
use crate::worker::Worker;

/// Programs spin on progress. Where there are more of them than processors, the thread that would answer needs a turn.
const ROUNDS_PER_YIELD: u32 = 512;

pub(crate) enum Task {
    Finish(Token),
    Deliver(Message),
    /// The connection has ended, or was never made.
    Lose(Endpoint, Status),
    /// It never had a connection.
    Fail(Rc<Ep>, Status),
}

impl Worker {
    /// For what the core will not announce.
    pub(crate) fn queue(&self, task: Task) {
        self.tasks.borrow_mut().push_back(task);
        self.wakeup.nudge();
    }

    #[inline]
    fn progress(&self) -> c_uint {
        let Some(lock) = self.lock_unless_promised() else { return 0 };
        if self.has_untaken_news.replace(false) {
            self.take_news(false);
        }
        let has_news = self.submit_gathered() | self.core().progress();
        if has_news && let Some(token) = self.take_lone_token() {
            // The program may have an answer to send. It calls again before it sleeps, and the rest can wait for that.
            self.has_untaken_news.set(true);
            self.idle_rounds.set(1);
            self.finish(token);
            return 1;
        } else if has_news {
            self.take_news(true);
        }
        let mut count = c_uint::from(has_news) + self.check_expected() + self.check_closes();
        // One at a time, because a callback may make a blocking call, which comes back here.
        while !self.tasks.borrow().is_empty() {
            let Some(task) = self.tasks.borrow_mut().pop_front() else { break };
            match task {
                Task::Finish(token) => self.finish(token),
                Task::Deliver(message) => self.on_message(message),
                Task::Lose(endpoint, status) => self.lose(&endpoint, status),
                Task::Fail(ep, status) => ep.fail(status),
            }
            count += 1;
        }
        self.idle_rounds.update(|rounds| if count == 0 { rounds.wrapping_add(1) } else { 1 });
        if self.idle_rounds.get().is_multiple_of(ROUNDS_PER_YIELD) {
            drop(lock);
            std::thread::yield_now();
        }
        count
    }

    /// The receive that has ended, if nothing else has, and nothing is to be told before it.
    #[inline(always)]
    fn take_lone_token(&self) -> Option<Token> {
        if self.posted.borrow().is_empty() || !self.tasks.borrow().is_empty() {
            return None;
        }
        let mut tokens = self.tokens.borrow_mut();
        self.core().finished_into(&mut tokens);
        if tokens.len() == 1 { tokens.pop().and_then(Token::new) } else { None }
    }

    /// A peer's leaving is told after all that it sent, and after the operations that it failed.
    fn take_news(&self, any_may_have_ended: bool) {
        let (core, mut tokens, mut tasks) = (self.core(), self.tokens.borrow_mut(), self.tasks.borrow_mut());
        let events = core.events();
        if !events.is_empty() {
            // That may swallow the news of another leaving.
            self.has_untaken_news.set(core.progress());
        }
        let has_operations = !self.posted.borrow().is_empty() || !self.operations.borrow().is_empty();
        if has_operations && ((any_may_have_ended && tokens.is_empty()) || !events.is_empty()) {
            core.finished_into(&mut tokens);
        }
        tasks.extend(tokens.drain(..).filter_map(Token::new).map(Task::Finish));
        self.active.take_arrivals(|message| tasks.push_back(Task::Deliver(message)));
        for event in events {
            if let Event::Left(endpoint, why) = event {
                log!(Info, "{endpoint:?} has ended: {why}");
                tasks.push_back(Task::Lose(endpoint, why.into()));
            }
        }
    }

    /// Makes a call that has returned this a blocking one.
    pub(crate) fn wait(&self, started: StatusPointer) -> Status {
        // SAFETY: an operation of ours has just returned it.
        let Some(request) = (unsafe { Request::at(started) }) else { return started.status() };
        while request.status() == Status::IN_PROGRESS {
            if self.progress() == 0 {
                std::thread::yield_now();
            }
        }
        let status = request.status();
        request.release(false);
        status
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: Handle<Worker>) -> c_uint {
    guard(|| Ok(worker.progress()))
}
