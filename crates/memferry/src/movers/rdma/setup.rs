//! Moving a new TCP connection to RDMA, or finding out why that cannot be done.
//!
//! The steps open NICs, create queue pairs and register memory, so the host thread takes them, one at a time.

use std::collections::VecDeque;
use std::time::Instant;

use super::KIND;
use super::nics::Nics;
use super::rail::Rail;
use super::steps::{Connected, Steps, unreachable};
use crate::cx::Cx;
use crate::device::Gpu;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, PathFailure, Pending, Wakeup};
use crate::logging::warn_if_new;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::Frame;
use crate::protocol::placement::Switches;
use crate::protocol::rails::Step;
use crate::sys::blocking::{HOST_THREAD, MayBlock};
use crate::topology::rdma::Port;

/// An honest peer is never more than two steps ahead of us.
const MAX_WAITING_STEPS: usize = 4;
const STEP_TAKEN: Event = Event::MoverUnblocked(KIND, 0);

pub(super) enum Progress {
    Waiting,
    Advanced,
    /// The link has switched to RDMA. These are the rails, and our port of each.
    Working(Vec<Rail>, Vec<Port>),
    /// The connection goes on by TCP, or is about to close.
    Abandoned,
}

/// What the host thread gives back: the state, and our next step if one is due.
type Taken = Result<(Steps, Option<Step>)>;

pub(super) struct Setup {
    peer: PeerIndex,
    began: Instant,
    /// One of these two is set: the state is here, or with the host thread.
    steps: Option<Steps>,
    taking: Option<Pending<Taken>>,
    /// The peer's steps that have not been taken yet.
    waiting: VecDeque<Step>,
}

impl Setup {
    pub(super) fn begin(peer: PeerIndex, nics: &Nics, cx: &mut Cx) -> Self {
        let nics = nics.clone();
        let settings = cx.settings.clone();
        let gpu = Gpu::any();
        let is_first = Some(cx.worker) < cx.links[peer].worker;
        let survey = move |may_block: &MayBlock| {
            let ports = nics.open_ports(&settings, may_block)?;
            let (steps, first) = Steps::new(ports, gpu, settings.ib_traffic_class.unwrap_or(0), is_first)?;
            Ok((steps, Some(first)))
        };
        let taking = Some(cx.events.run_blocking(&HOST_THREAD, STEP_TAKEN, survey));
        cx.events.request(Wakeup::Sweep);
        Self { peer, began: cx.now(), steps: None, taking, waiting: VecDeque::new() }
    }

    /// [`advance`](Self::advance) must follow.
    pub(super) fn handle_step(&mut self, step: Step) -> Result<()> {
        if self.waiting.len() == MAX_WAITING_STEPS {
            return Err(Error::protocol("it takes too many steps towards RDMA"));
        }
        self.waiting.push_back(step);
        Ok(())
    }

    pub(super) fn arm(&mut self) {
        self.steps.iter_mut().for_each(Steps::arm);
    }

    pub(super) fn advance(&mut self, cx: &mut Cx) -> Progress {
        // Ordinary frames follow this step at once, so it cannot wait for the host thread.
        if let Some(Step::GiveUp(cause)) = self.waiting.back() {
            return self.do_without(&format!("the peer reports: {cause}"), cx);
        }
        if cx.now() - self.began > cx.settings.connect_timeout {
            let error = unreachable("the peer did not finish setting up RDMA within the connect_timeout");
            return self.fail(PathFailure::Unavailable(error), cx);
        }
        match self.take_steps(cx) {
            Ok(progress) => progress,
            Err(violation) if violation.kind() == ErrorKind::Protocol => {
                self.fail(PathFailure::Violation(violation), cx)
            }
            Err(cause) => {
                self.say(Step::GiveUp(cause.to_string()), cx);
                self.do_without(&cause.to_string(), cx)
            }
        }
    }

    fn take_steps(&mut self, cx: &mut Cx) -> Result<Progress> {
        let mut progress = Progress::Waiting;
        if let Some(taken) = self.taking.as_ref().and_then(Pending::take) {
            self.taking = None;
            let (steps, next) = taken?;
            self.steps.insert(steps).ports().try_for_each(|port| cx.links.watch_nic(port.nic.clone()))?;
            if let Some(step) = next {
                self.say(step, cx);
            }
            progress = Progress::Advanced;
        }
        if let Some((ours, theirs)) = self.steps.as_mut().and_then(|steps| steps.poll_probes(cx.now())) {
            self.say(ours, cx);
            if let Some(step) = theirs {
                self.waiting.push_front(step);
            }
            progress = Progress::Advanced;
        }
        let Some(steps) = &mut self.steps else { return Ok(progress) };
        match self.waiting.pop_front() {
            None => Ok(progress),
            Some(Step::Switch) => steps.finish().map(|connected| self.switch(connected, cx)),
            Some(step) => {
                self.taking = self.steps.take().map(|mut steps| {
                    let take =
                        move |may_block: &MayBlock| steps.take(step, may_block).map(|next| (steps, next));
                    cx.events.run_blocking(&HOST_THREAD, STEP_TAKEN, take)
                });
                Ok(Progress::Advanced)
            }
        }
    }

    fn say(&self, step: Step, cx: &mut Cx) {
        cx.links[self.peer].send_while_paused(&Frame::Rdma(step));
    }

    fn switch(&self, Connected { channel, rails, ports, reach_gpus }: Connected, cx: &mut Cx) -> Progress {
        let link = &mut cx.links[self.peer];
        let names: Vec<_> = ports.iter().map(Port::name).collect();
        log!(INFO, "Endpoint({}) has RDMA through {}", link.id.serial(), names.join(", "));
        link.placement.over_rdma = true;
        link.placement.nics_reach_gpus = reach_gpus;
        if let Some(tcp) = link.tcp() {
            tcp.switch_to(channel);
        }
        link.resume();
        Progress::Working(rails, ports)
    }

    /// Goes on by TCP, if the settings allow that.
    fn do_without(&self, cause: &str, cx: &mut Cx) -> Progress {
        let account = format!("a connection goes by TCP, not by RDMA: {cause}");
        let error = match cx.links[self.peer].placement.switches {
            Switches { tcp: false, .. } => {
                unreachable(&format!("transports switches TCP off, and RDMA does not work: {cause}"))
            }
            Switches { strict: true, .. } => Error::slow_path(&account),
            _ => {
                warn_if_new(format!("slow path: {account}"));
                cx.links[self.peer].resume();
                return Progress::Abandoned;
            }
        };
        self.fail(PathFailure::Unavailable(error), cx)
    }

    /// The link stays paused, so that nothing which was queued leaves before the connection closes.
    fn fail(&self, failure: PathFailure, cx: &mut Cx) -> Progress {
        cx.events.push(Event::PathFailed(self.peer, failure));
        Progress::Abandoned
    }
}
