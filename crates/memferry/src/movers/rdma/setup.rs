//! Moving a new TCP connection to RDMA, or finding out why that cannot be done.
//!
//! Both sides list their ports, and open a queue pair on the best rail. Only if that fails do they try the other aligned
//! rails, all at once. The link gets its own queue pair on the best rail that works.

use std::sync::Arc;
use std::time::Instant;

use super::nics::{Nics, Survey, unreachable};
use super::opening::{CONNECT_ATTEMPTS, run_on_host_thread};
use super::rails::{Rails, send_step};
use crate::cx::Cx;
use crate::device::Gpu;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, PathFailure, Pending, Wakeup};
use crate::link::RdmaChannel;
use crate::logging::warn_if_new;
use crate::nic::Destination;
use crate::peer_id::PeerIndex;
use crate::protocol::placement::Switches;
use crate::protocol::rails::{PortInfo, Rail, Step};
use crate::sys::{self, blocking::MayBlock};

pub(super) enum Progress {
    Waiting,
    Advanced,
    /// The link has switched to RDMA.
    Working(Box<Rails>),
    /// The connection goes on by TCP, or is about to close.
    Abandoned,
}

/// What a side says in its first step.
struct Ports {
    ports: Vec<PortInfo>,
    reaches_gpus: bool,
    sequence: u32,
}

enum Stage {
    Surveying(Pending<Result<(Arc<Survey>, Ports)>>),
    Surveyed(Arc<Survey>, Ports),
    /// Queue pairs are being opened. The first was on this rail.
    Probing(Rail),
    CreatingLink(Rail, Pending<Result<RdmaChannel>>),
    CreatedLink(Rail, RdmaChannel),
    ConnectingLink(Rail, Pending<Result<RdmaChannel>>),
    ConnectedLink(Rail, RdmaChannel),
}

/// The peer's steps, which may come before we can take them.
#[derive(Default)]
struct Heard {
    ports: Option<Ports>,
    link: Option<u32>,
    has_switched: bool,
    cause_of_giving_up: Option<String>,
}

/// One connection's move to RDMA. It owns queue pairs, so the host thread should drop it.
pub(super) struct Setup {
    peer: PeerIndex,
    began: Instant,
    /// `None` once the set-up is over.
    stage: Option<Stage>,
    heard: Heard,
    /// Known from `Stage::Probing` on.
    rails: Option<Box<Rails>>,
    /// Whether our NICs, and the peer's, can reach GPU memory.
    reach_gpus: [bool; 2],
}

pub(super) fn out_of_order() -> Error {
    Error::protocol("its steps towards RDMA are out of order")
}

impl Setup {
    pub(super) fn begin(peer: PeerIndex, nics: &Nics, cx: &mut Cx) -> Self {
        let (nics, settings, gpu_address) = (nics.clone(), cx.settings.clone(), Gpu::pci_address_of_any());
        let survey = move |may_block: &MayBlock| {
            let survey = nics.survey(&settings, may_block)?;
            let (ports, reaches_gpus) = (survey.describe(gpu_address.as_deref()), survey.reaches_gpus);
            Ok((survey, Ports { ports, reaches_gpus, sequence: sys::random()? as u32 }))
        };
        let stage = Some(Stage::Surveying(run_on_host_thread(peer, cx, survey)));
        cx.events.request(Wakeup::Sweep);
        Self { peer, began: cx.now(), stage, heard: Heard::default(), rails: None, reach_gpus: [false; 2] }
    }

    /// [`advance`](Self::advance) must follow.
    pub(super) fn handle_step(&mut self, step: Step, cx: &mut Cx) -> Result<()> {
        match (step, &mut self.rails) {
            (Step::Ports { ports, reaches_gpus, sequence }, None) => {
                self.heard.ports = Some(Ports { ports, reaches_gpus, sequence });
            }
            (Step::Pair(id, step), Some(rails)) if self.heard.link.is_none() => {
                rails.handle_step(id, step, cx)?
            }
            (Step::Link(number), Some(_)) => self.heard.link = Some(number),
            (Step::Switch, Some(_)) if self.heard.link.is_some() => self.heard.has_switched = true,
            (Step::GiveUp(cause), _) => self.heard.cause_of_giving_up = Some(cause),
            _ => return Err(out_of_order()),
        }
        Ok(())
    }

    pub(super) fn arm(&mut self) {
        // A queue pair that is open has no work yet, so this cannot fail.
        self.rails.iter_mut().for_each(|rails| drop(rails.arm()));
    }

    pub(super) fn advance(&mut self, cx: &mut Cx) -> Progress {
        // Ordinary frames follow the peer's `GiveUp` at once, so handling it cannot wait for the host thread.
        if let Some(cause) = &self.heard.cause_of_giving_up {
            return self.fall_back_to_tcp(&format!("the peer reports: {cause}"), cx);
        }
        if cx.now() - self.began > cx.settings.connect_timeout {
            let error = unreachable("the peer did not finish setting up RDMA within the connect_timeout");
            return self.fail(PathFailure::Unavailable(error), cx);
        }
        let mut progress = Progress::Waiting;
        loop {
            match self.take_step(cx) {
                Ok(Progress::Waiting) => return progress,
                Ok(Progress::Advanced) => progress = Progress::Advanced,
                Ok(over) => return over,
                Err(violation) if violation.kind() == ErrorKind::Protocol => {
                    return self.fail(PathFailure::Violation(violation), cx);
                }
                Err(cause) => {
                    send_step(self.peer, Step::GiveUp(cause.to_string()), cx);
                    return self.fall_back_to_tcp(&cause.to_string(), cx);
                }
            }
        }
    }

    fn take_step(&mut self, cx: &mut Cx) -> Result<Progress> {
        if self.rails.as_mut().is_some_and(|rails| rails.advance(cx)) {
            return Ok(Progress::Advanced);
        }
        let (peer, Some(stage)) = (self.peer, self.stage.take()) else { return Ok(Progress::Waiting) };
        let next = match stage {
            Stage::Surveying(call) if let Some(surveyed) = call.take() => {
                let (survey, ours) = surveyed?;
                survey.ports.iter().try_for_each(|port| cx.links.watch_nic(port.nic.nic.clone()))?;
                let Ports { reaches_gpus, sequence, .. } = ours;
                send_step(peer, Step::Ports { ports: ours.ports.clone(), reaches_gpus, sequence }, cx);
                Stage::Surveyed(survey, ours)
            }
            Stage::Surveyed(survey, ours) if let Some(theirs) = self.heard.ports.take() => {
                self.reach_gpus = [ours.reaches_gpus, theirs.reaches_gpus];
                let sequence = ours.sequence ^ theirs.sequence;
                let rails = Rails::new(peer, survey, [ours.ports, theirs.ports], sequence, cx)?;
                let rails = self.rails.insert(Box::new(rails));
                let best = rails.best_for_link().ok_or_else(out_of_order)?;
                rails.ensure(best.first_pair(), cx);
                Stage::Probing(best)
            }
            Stage::Probing(first)
                if let Some(rails) = &mut self.rails
                    && !is_probing(first, rails, cx) =>
            {
                let rail = rails
                    .best_for_link()
                    .ok_or_else(|| unreachable(&rails.describe_loss(first.first_pair())))?;
                let ours = rails.our_port(rail).clone();
                let create =
                    move |may_block: &MayBlock| RdmaChannel::new(&*ours.nic.nic, &ours.port, may_block);
                Stage::CreatingLink(rail, run_on_host_thread(peer, cx, create))
            }
            Stage::CreatingLink(rail, call) if let Some(channel) = call.take() => {
                let channel = channel?;
                send_step(peer, Step::Link(channel.number()), cx);
                Stage::CreatedLink(rail, channel)
            }
            Stage::CreatedLink(rail, channel)
                if let (Some(rails), Some(number)) = (&self.rails, self.heard.link) =>
            {
                let destination = rails.destination(rail, number);
                Stage::ConnectingLink(
                    rail,
                    run_on_host_thread(peer, cx, move |may_block| connect(channel, &destination, may_block)),
                )
            }
            Stage::ConnectingLink(rail, call) if let Some(channel) = call.take() => {
                let channel = channel?;
                send_step(peer, Step::Switch, cx);
                Stage::ConnectedLink(rail, channel)
            }
            Stage::ConnectedLink(rail, channel)
                if let Some(rails) = self.rails.take_if(|_| self.heard.has_switched) =>
            {
                return Ok(self.switch(rails, rail, channel, cx));
            }
            stage => {
                self.stage = Some(stage);
                return Ok(Progress::Waiting);
            }
        };
        self.stage = Some(next);
        Ok(Progress::Advanced)
    }

    fn switch(&self, mut rails: Box<Rails>, rail: Rail, channel: RdmaChannel, cx: &mut Cx) -> Progress {
        let link = &mut cx.links[self.peer];
        log!(INFO, "Endpoint({}) has RDMA through {}", link.id.serial(), rails.our_port(rail).port.name());
        rails.take_settled();
        link.placement.over_rdma = true;
        link.placement.nics_reach_gpus = self.reach_gpus;
        if let Some(tcp) = link.tcp() {
            tcp.switch_to(channel);
        }
        link.resume();
        Progress::Working(rails)
    }

    /// Goes on by TCP, if the settings allow that.
    fn fall_back_to_tcp(&self, cause: &str, cx: &mut Cx) -> Progress {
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

/// Whether any rail is still being tried. Once the first has failed, this begins to try all the others.
fn is_probing(first: Rail, rails: &mut Rails, cx: &mut Cx) -> bool {
    if rails.is_lost(first) {
        for rail in rails.aligned() {
            rails.ensure(rail.first_pair(), cx);
        }
    }
    rails.is_opening()
}

/// Connects the link's queue pair. The rail's own queue pair has just found the neighbour, so this seldom has to try
/// again.
fn connect(mut channel: RdmaChannel, destination: &Destination, may_block: &MayBlock) -> Result<RdmaChannel> {
    let mut attempts = 1;
    loop {
        match channel.connect(destination, may_block) {
            Err(error) if error.kind() == ErrorKind::TimedOut && attempts < CONNECT_ATTEMPTS => attempts += 1,
            outcome => return outcome.map(|()| channel),
        }
    }
}
