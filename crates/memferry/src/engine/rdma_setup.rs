//! Moving a new TCP connection to RDMA, by the steps of `protocol::rails`, or finding out why that cannot be done.

use std::time::{Duration, Instant};

use memferry_cuda::Context;
use memferry_verbs::Destination;

use super::rdma::{OpenPort, Rdma, costs_of, warn_of_loss};
use super::{Engine, Peer};
use crate::error::Result;
use crate::link::channel::Channel;
use crate::mover::rails::Rail;
use crate::protocol::frame::Frame;
use crate::protocol::placement::Switches;
use crate::protocol::rails::{Fabric, MAX_PORTS, PortCard, Step, pair_up};
use crate::topology::rdma::reach_gpus;
use crate::{Error, ErrorKind, sys};

/// How long the first rail has to answer, which allows for two lost packets, and how long the others have after it.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
const OTHER_ANSWERS: Duration = Duration::from_millis(250);

/// What we wait for.
enum Stage {
    Ports,
    Pairs,
    Connected,
    /// Whether each of our probes has come back, and the peer's verdict.
    Probes {
        answers: Vec<Option<bool>>,
        until: Instant,
        theirs: Option<Vec<bool>>,
    },
    Verdict(Vec<bool>),
    Link(Channel),
    Switch(Channel),
}

pub(super) struct Setup {
    began: Instant,
    stage: Stage,
    ours: Vec<(OpenPort, PortCard)>,
    /// The two ends of each rail.
    ends: Vec<(OpenPort, PortCard)>,
    /// Ours and then, once that is known, mixed with the peer's.
    sequence: u32,
    reach_gpus: [bool; 2],
    traffic_class: u8,
    /// Both sides list the rails as the one with the lower id sees them.
    is_first: bool,
}

fn unreachable(cause: &str) -> Error {
    Error::new(ErrorKind::Unreachable, cause)
}

impl Setup {
    fn destination(&self, rail: usize, number: u32) -> Destination {
        let (ours, theirs) = &self.ends[rail];
        Destination {
            number,
            sequence: self.sequence,
            lid: theirs.lid,
            gid: (theirs.gid.fabric != Fabric::InfiniBand).then_some((theirs.gid.bytes, ours.gid.1)),
            traffic_class: self.traffic_class,
            mtu: ours.limits.mtu.min(theirs.mtu),
            max_reads: ours.limits.max_reads.min(theirs.max_reads),
        }
    }

    /// Takes the peer's step, and gives our next one if that is due.
    fn take(&mut self, step: Step, rails: &mut Vec<Rail>) -> Result<Option<Step>> {
        let (stage, next) = match (std::mem::replace(&mut self.stage, Stage::Ports), step) {
            (Stage::Ports, Step::Ports { ports, reaches_gpus, sequence }) if ports.len() <= MAX_PORTS => {
                (self.reach_gpus[1], self.sequence) = (reaches_gpus, self.sequence ^ sequence);
                *rails = self.lay_rails(&ports)?;
                (Stage::Pairs, Some(Step::Pairs(rails.iter().map(Rail::number).collect())))
            }
            (Stage::Pairs, Step::Pairs(numbers)) if numbers.len() == rails.len() => {
                // On RoCE, connecting fails where there is no route.
                let connect = |(index, rail): (usize, &mut Rail)| {
                    rail.connect(&self.destination(index, numbers[index])).err()
                };
                let failures: Vec<_> = rails.iter_mut().enumerate().filter_map(connect).collect();
                failures
                    .first()
                    .filter(|_| failures.len() == rails.len())
                    .map_or(Ok(()), |error| Err(error.clone()))?;
                (Stage::Connected, Some(Step::Connected))
            }
            (Stage::Connected, Step::Connected) => {
                let answers = rails.iter_mut().map(|rail| rail.probe().err().map(|_| false)).collect();
                (Stage::Probes { answers, until: Instant::now() + FIRST_ANSWER, theirs: None }, None)
            }
            (Stage::Probes { answers, until, theirs: None }, Step::Verdict(theirs)) => {
                (Stage::Probes { answers, until, theirs: Some(theirs) }, None)
            }
            (Stage::Verdict(ours), Step::Verdict(theirs)) if theirs.len() == ours.len() => {
                let works = || ours.iter().zip(&theirs).map(|(ours, theirs)| ours & theirs);
                let (mut of_rails, mut of_ends) = (works(), works());
                rails.retain(|_| of_rails.next() == Some(true));
                self.ends.retain(|_| of_ends.next() == Some(true));
                let silence = "no packet passes between the two sides' RDMA ports: check their GIDs, their routes, the MTU of each switch, and any firewall";
                let (first, _) = self.ends.first().ok_or_else(|| unreachable(silence))?;
                for name in self.ours.iter().map(|(ours, _)| ours.port.name()) {
                    if !self.ends.iter().any(|(ours, _)| ours.port.name() == name) {
                        warn_of_loss(&format!("{name}: no packet passes between it and a peer"));
                    }
                }
                let channel = Channel::new(&first.device, first.port.number)?;
                let number = channel.number();
                (Stage::Link(channel), Some(Step::Link(number)))
            }
            (Stage::Link(mut channel), Step::Link(number)) => {
                channel.connect(&self.destination(0, number))?;
                (Stage::Switch(channel), Some(Step::Switch))
            }
            _ => return Err(Error::protocol("its steps towards RDMA are malformed or out of order")),
        };
        self.stage = stage;
        Ok(next)
    }

    fn lay_rails(&mut self, theirs: &[PortCard]) -> Result<Vec<Rail>> {
        let (cards, side): (Vec<_>, _) =
            (self.ours.iter().map(|(_, card)| *card).collect(), usize::from(!self.is_first));
        let pairs = pair_up(if self.is_first { [&cards, theirs] } else { [theirs, &cards] });
        self.ends =
            pairs.iter().map(|pair| (self.ours[pair[side]].0.clone(), theirs[pair[1 - side]])).collect();
        if self.ends.is_empty() {
            return Err(unreachable(
                "the two sides' RDMA ports are on different networks: compare their GIDs in `memferry info`",
            ));
        }
        let lay = |(ours, theirs): &(OpenPort, PortCard)| {
            Rail::new(
                &ours.device,
                ours.port.number,
                &ours.limits,
                ours.limits.max_message.min(theirs.max_message),
            )
        };
        self.ends.iter().map(lay).collect()
    }

    /// Once the probes are over: our verdict, and the peer's if that came first.
    fn hear_probes(&mut self, rails: &mut [Rail]) -> Option<(Vec<bool>, Option<Vec<bool>>)> {
        let Stage::Probes { answers, until, theirs } = &mut self.stage else { return None };
        for (answer, rail) in answers.iter_mut().zip(rails).filter(|(answer, _)| answer.is_none()) {
            *answer = rail.poll().map_or(Some(false), |chain| chain.map(|_| true));
            if *answer == Some(true) {
                *until = (Instant::now() + OTHER_ANSWERS).min(*until);
            }
        }
        if answers.contains(&None) && Instant::now() < *until {
            return None;
        }
        let (ours, theirs): (Vec<_>, _) =
            (answers.iter().map(|answer| *answer == Some(true)).collect(), theirs.take());
        self.stage = Stage::Verdict(ours.clone());
        Some((ours, theirs))
    }
}

impl Engine {
    pub(super) fn begin_rdma(&mut self, peer: Peer) {
        let (ports, sequence) = match self.open_ports().and_then(|ports| Ok((ports, sys::random()? as u32))) {
            Ok(found) => found,
            Err(cause) => return self.give_up_rdma(peer, &cause),
        };
        let plain: Vec<_> = ports.iter().map(|open| open.port.clone()).collect();
        let card = |(open, cost): (OpenPort, _)| {
            let memferry_verbs::Limits { lid, mtu, max_message, max_reads, .. } = open.limits;
            let card = PortCard { gid: open.gid.0, lid, mtu, max_message, max_reads, cost };
            (open, card)
        };
        let ours: Vec<_> = ports.into_iter().zip(costs_of(&plain, Context::any())).map(card).collect();
        let reaches_gpus = reach_gpus(&plain);
        let step =
            Step::Ports { ports: ours.iter().map(|(_, card)| *card).collect(), reaches_gpus, sequence };
        let setup = Setup {
            began: Instant::now(),
            stage: Stage::Ports,
            ours,
            ends: Vec::new(),
            sequence,
            reach_gpus: [reaches_gpus, false],
            traffic_class: self.settings.ib_traffic_class.unwrap_or(0),
            is_first: Some(self.card.whereabouts.worker) < self.connections[peer].worker,
        };
        self.connections[peer].rdma.get_or_insert_default().setup = Some(setup);
        self.say_step(peer, step);
        self.schedule_sweep();
    }

    /// Past the outbox, which waits. So little fits any socket.
    fn say_step(&mut self, peer: Peer, step: Step) {
        if let Some(link) = &mut self.connections[peer].link {
            link.send_frame(&Frame::Rdma(step).encode(), true);
            link.push();
        }
    }

    pub(super) fn on_rdma_step(&mut self, peer: Peer, step: Step) -> Result<()> {
        let connection = &mut self.connections[peer];
        // We gave up while it was on its way.
        let Some(Rdma { setup: Some(setup), rails, ports, .. }) = connection.rdma.as_deref_mut() else {
            return Ok(());
        };
        match step {
            Step::GiveUp(cause) => self.do_without_rdma(peer, &format!("the peer reports: {cause}")),
            Step::Switch
                if let Stage::Switch(channel) = std::mem::replace(&mut setup.stage, Stage::Ports) =>
            {
                *ports = setup.ends.iter().map(|(ours, _)| ours.port.clone()).collect();
                let names: Vec<_> = ports.iter().map(|port| port.name()).collect();
                log!(INFO, "Endpoint({}) has RDMA through {}", connection.id.serial(), names.join(", "));
                (connection.placement.over_rdma, connection.placement.cards_reach_gpus) =
                    (true, setup.reach_gpus);
                connection.rdma.iter_mut().for_each(|rdma| rdma.setup = None);
                connection
                    .tcp()
                    .into_iter()
                    .zip([channel])
                    .for_each(|(link, channel)| link.switch_to(channel));
            }
            step => match setup.take(step, rails) {
                Ok(next) => next.into_iter().for_each(|step| self.say_step(peer, step)),
                Err(violation) if violation.kind() == ErrorKind::Protocol => return Err(violation),
                Err(cause) => self.give_up_rdma(peer, &cause),
            },
        }
        Ok(())
    }

    /// Says whether anything happened.
    pub(super) fn advance_rdma_setup(&mut self, peer: Peer) -> bool {
        let Some(Rdma { setup: Some(setup), rails, .. }) = self.connections[peer].rdma.as_deref_mut() else {
            return false;
        };
        if setup.began.elapsed() > self.settings.connect_timeout {
            self.end(peer, unreachable("the peer did not finish setting up RDMA within the connect_timeout"));
            return true;
        }
        let Some((ours, theirs)) = setup.hear_probes(rails) else { return false };
        self.say_step(peer, Step::Verdict(ours));
        if let Some(Err(violation)) = theirs.map(|theirs| self.on_rdma_step(peer, Step::Verdict(theirs))) {
            self.break_off(peer, violation);
        }
        true
    }

    /// Their deadlines need the service thread to wake. Says whether any is under way.
    pub(super) fn has_rdma_setups(&self) -> bool {
        self.network.peers.iter().any(|&peer| self.connections[peer].is_setting_up())
    }

    fn give_up_rdma(&mut self, peer: Peer, cause: &Error) {
        self.say_step(peer, Step::GiveUp(cause.to_string()));
        self.do_without_rdma(peer, &cause.to_string());
    }

    fn do_without_rdma(&mut self, peer: Peer, cause: &str) {
        let connection = &mut self.connections[peer];
        connection.rdma = None;
        let (switches, account) =
            (connection.placement.switches, format!("a connection goes by TCP, not by RDMA: {cause}"));
        let error = match switches {
            Switches { tcp: false, .. } => {
                unreachable(&format!("transports switches TCP off, and RDMA does not work: {cause}"))
            }
            Switches { strict: true, .. } => Error::slow_path(&account),
            _ => return crate::settings::warn_of(vec![format!("slow path: {account}")]),
        };
        // Ending would first send what it can.
        self.discard_outbox(peer, &error);
        self.end(peer, error);
    }
}
