//! One side's state in the exchange of [`Step`]s that moves a new TCP connection to RDMA.

use std::time::{Duration, Instant};

use super::nics::{OpenPort, costs_of, warn_of_lost_port};
use super::rail::Rail;
use crate::device::Gpu;
use crate::error::{Error, ErrorKind, Result};
use crate::link::RdmaChannel;
use crate::nic::{Destination, Limits};
use crate::protocol::rails::{Fabric, MAX_PORTS, PortInfo, Step, pair_up};
use crate::sys::{self, blocking::MayBlock};
use crate::topology::rdma::{Port, reach_gpus};

/// How long the first rail has to answer its probe, which allows for two lost packets.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
/// How long the other rails have after that.
const OTHER_ANSWERS: Duration = Duration::from_millis(250);

/// Which step of the peer's we wait for.
enum Stage {
    Ports,
    Pairs,
    Connected,
    /// We wait for our own probes. Each answer says whether one came back, and `theirs` is the peer's verdict.
    Probes {
        answers: Vec<Option<bool>>,
        until: Instant,
        theirs: Option<Vec<bool>>,
    },
    Verdict(Vec<bool>),
    Link(RdmaChannel),
    Switch(RdmaChannel),
}

/// What a set-up that worked has made.
pub(super) struct Connected {
    pub(super) channel: RdmaChannel,
    pub(super) rails: Vec<Rail>,
    /// Our port of each rail.
    pub(super) ports: Vec<Port>,
    /// Whether our NICs, and the peer's, can reach GPU memory.
    pub(super) reach_gpus: [bool; 2],
}

pub(super) struct Steps {
    stage: Stage,
    /// Our ports, each with what the peer is told of it.
    ours: Vec<(OpenPort, PortInfo)>,
    rails: Vec<Rail>,
    /// Our port and the peer's, for each rail.
    ends: Vec<(OpenPort, PortInfo)>,
    /// The first packet sequence number: ours, and then ours mixed with the peer's.
    sequence: u32,
    reach_gpus: [bool; 2],
    traffic_class: u8,
    /// We have the lower worker id. Both sides list the rails as that side sees them.
    is_first: bool,
}

pub(super) fn unreachable(cause: &str) -> Error {
    Error::new(ErrorKind::Unreachable, cause)
}

fn out_of_order() -> Error {
    Error::protocol("its steps towards RDMA are malformed or out of order")
}

impl Steps {
    /// Also returns our first step. `gpu` is the one that the application works on, if any.
    pub(super) fn new(
        ports: Vec<OpenPort>,
        gpu: Option<Gpu>,
        traffic_class: u8,
        is_first: bool,
    ) -> Result<(Self, Step)> {
        let plain: Vec<_> = ports.iter().map(|open| open.port.clone()).collect();
        let describe = |(open, cost): (OpenPort, _)| {
            let Limits { lid, mtu, max_message, max_reads, .. } = open.limits;
            let info = PortInfo { gid: open.gid.0, lid, mtu, max_message, max_reads, cost };
            (open, info)
        };
        let ours: Vec<_> = ports.into_iter().zip(costs_of(&plain, gpu)).map(describe).collect();
        let reaches_gpus = reach_gpus(&plain);
        let sequence = sys::random()? as u32;
        let first =
            Step::Ports { ports: ours.iter().map(|(_, info)| *info).collect(), reaches_gpus, sequence };
        let steps = Self {
            stage: Stage::Ports,
            ours,
            rails: Vec::new(),
            ends: Vec::new(),
            sequence,
            reach_gpus: [reaches_gpus, false],
            traffic_class,
            is_first,
        };
        Ok((steps, first))
    }

    pub(super) fn ports(&self) -> impl Iterator<Item = &OpenPort> {
        self.ours.iter().map(|(port, _)| port)
    }

    /// Takes a step of the peer's other than the last, and returns our next one if that is due.
    pub(super) fn take(&mut self, step: Step, may_block: &MayBlock) -> Result<Option<Step>> {
        let (stage, next) = match (std::mem::replace(&mut self.stage, Stage::Ports), step) {
            (Stage::Ports, Step::Ports { ports, reaches_gpus, sequence }) if ports.len() <= MAX_PORTS => {
                self.reach_gpus[1] = reaches_gpus;
                self.sequence ^= sequence;
                self.create_rails(&ports, may_block)?;
                (Stage::Pairs, Some(Step::Pairs(self.rails.iter().map(Rail::number).collect())))
            }
            (Stage::Pairs, Step::Pairs(numbers)) if numbers.len() == self.rails.len() => {
                self.connect_rails(&numbers, may_block)?;
                (Stage::Connected, Some(Step::Connected))
            }
            (Stage::Connected, Step::Connected) => {
                let answers = self.rails.iter_mut().map(|rail| rail.probe().err().map(|_| false)).collect();
                (Stage::Probes { answers, until: Instant::now() + FIRST_ANSWER, theirs: None }, None)
            }
            (Stage::Probes { answers, until, theirs: None }, Step::Verdict(theirs)) => {
                (Stage::Probes { answers, until, theirs: Some(theirs) }, None)
            }
            (Stage::Verdict(ours), Step::Verdict(theirs)) if theirs.len() == ours.len() => {
                let first = self.keep_working_rails(&ours, &theirs)?;
                let channel = RdmaChannel::new(&*first.nic, first.port.number, may_block)?;
                let number = channel.number();
                (Stage::Link(channel), Some(Step::Link(number)))
            }
            (Stage::Link(mut channel), Step::Link(number)) => {
                channel.connect(&self.destination(0, number), may_block)?;
                (Stage::Switch(channel), Some(Step::Switch))
            }
            _ => return Err(out_of_order()),
        };
        self.stage = stage;
        Ok(next)
    }

    /// Takes the peer's last step, `Switch`.
    pub(super) fn finish(&mut self) -> Result<Connected> {
        let Stage::Switch(channel) = std::mem::replace(&mut self.stage, Stage::Ports) else {
            return Err(out_of_order());
        };
        let ports = self.ends.iter().map(|(ours, _)| ours.port.clone()).collect();
        Ok(Connected { channel, rails: std::mem::take(&mut self.rails), ports, reach_gpus: self.reach_gpus })
    }

    /// Once our probes are over: our verdict, and the peer's if that came first.
    pub(super) fn poll_probes(&mut self, now: Instant) -> Option<(Step, Option<Step>)> {
        let Stage::Probes { answers, until, theirs } = &mut self.stage else { return None };
        for (answer, rail) in answers.iter_mut().zip(&mut self.rails).filter(|(answer, _)| answer.is_none()) {
            *answer = rail.poll().map_or(Some(false), |chain| chain.map(|_| true));
            if *answer == Some(true) {
                *until = (now + OTHER_ANSWERS).min(*until);
            }
        }
        if answers.contains(&None) && now < *until {
            return None;
        }
        let ours: Vec<_> = answers.iter().map(|answer| *answer == Some(true)).collect();
        let theirs = theirs.take().map(Step::Verdict);
        self.stage = Stage::Verdict(ours.clone());
        Some((Step::Verdict(ours), theirs))
    }

    /// A rail that cannot be armed has failed, which its probe shows.
    pub(super) fn arm(&mut self) {
        self.rails.iter_mut().for_each(|rail| drop(rail.arm()));
    }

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

    fn create_rails(&mut self, theirs: &[PortInfo], may_block: &MayBlock) -> Result<()> {
        let ours: Vec<_> = self.ours.iter().map(|(_, info)| *info).collect();
        let pairs = pair_up(if self.is_first { [&ours, theirs] } else { [theirs, &ours] });
        let side = usize::from(!self.is_first);
        self.ends =
            pairs.iter().map(|pair| (self.ours[pair[side]].0.clone(), theirs[pair[1 - side]])).collect();
        if self.ends.is_empty() {
            return Err(unreachable(
                "the two sides' RDMA ports are on different networks: compare their GIDs in `memferry info`",
            ));
        }
        let create = |(ours, theirs): &(OpenPort, PortInfo)| {
            let max_message = ours.limits.max_message.min(theirs.max_message);
            Rail::new(&*ours.nic, ours.port.number, &ours.limits, max_message, may_block)
        };
        self.rails = self.ends.iter().map(create).collect::<Result<_>>()?;
        Ok(())
    }

    /// On RoCE, connecting fails where there is no route. That is an error only if it does for every rail.
    fn connect_rails(&mut self, numbers: &[u32], may_block: &MayBlock) -> Result<()> {
        let mut failures = Vec::new();
        for (index, &number) in numbers.iter().enumerate() {
            let destination = self.destination(index, number);
            failures.extend(self.rails[index].connect(&destination, may_block).err());
        }
        if failures.len() == self.rails.len() { Err(failures.swap_remove(0)) } else { Ok(()) }
    }

    /// Drops the rails that either side's probe did not get through, and returns our port of the first that is left.
    fn keep_working_rails(&mut self, ours: &[bool], theirs: &[bool]) -> Result<&OpenPort> {
        let works = || ours.iter().zip(theirs).map(|(ours, theirs)| ours & theirs);
        let (mut of_rails, mut of_ends) = (works(), works());
        self.rails.retain(|_| of_rails.next() == Some(true));
        self.ends.retain(|_| of_ends.next() == Some(true));
        let Some((first, _)) = self.ends.first() else {
            return Err(unreachable(
                "no packet passes between the two sides' RDMA ports: check their GIDs, their routes, the MTU of each \
                 switch, and any firewall",
            ));
        };
        for name in self.ours.iter().map(|(ours, _)| ours.port.name()) {
            if !self.ends.iter().any(|(ours, _)| ours.port.name() == name) {
                warn_of_lost_port(&format!("{name}: no packet passes between it and a peer"));
            }
        }
        Ok(first)
    }
}
