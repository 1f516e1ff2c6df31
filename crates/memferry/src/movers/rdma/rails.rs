//! A connection's rails: which there could be, which suit a transfer, and the queue pairs that have been opened on them.
//!
//! A queue pair is opened when it is first needed, so a connection costs the same however many ports the hosts have.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::bulk_pair::BulkPair;
use super::nics::{OpenPort, Survey, unreachable, warn_of_lost_port};
use super::opening::{Opening, Progress};
use crate::cx::Cx;
use crate::device::{Device, Gpu};
use crate::error::{Error, Result};
use crate::logging::warn_if_new;
use crate::nic::Destination;
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{Frame, JobError};
use crate::protocol::rails::{
    Cost, MAX_PORTS, MAX_QUEUE_PAIRS, PairId, PairStep, PortInfo, Rail, RailPlan, Step,
};
use crate::sys::blocking::HOST_THREAD;

const ACROSS_SOCKETS: &str = "the nearest NIC that reaches the peer is on another processor socket than the GPU, and \
                              direct transfers between sockets are slow: let net_devices name a NIC beside each GPU";

/// Puts our value and the peer's in the order of a rail's two sides.
fn in_order<T>(side: usize, ours: T, theirs: T) -> [T; 2] {
    if side == 0 { [ours, theirs] } else { [theirs, ours] }
}

pub(super) struct Rails {
    peer: PeerIndex,
    /// 0 if we have the lower worker id, and otherwise 1.
    side: usize,
    survey: Arc<Survey>,
    /// What the two sides said of their ports.
    ports: [Vec<PortInfo>; 2],
    plan: RailPlan,
    /// The first packet sequence number of every queue pair.
    sequence: u32,
    /// How well our ports suit host memory, or a GPU, by the id of its context.
    costs: FxHashMap<Option<u64>, Vec<Cost>>,
    pub(super) open: Vec<BulkPair>,
    opening: FxHashMap<PairId, Opening>,
    /// The queue pairs that could not be opened, each with the cause.
    lost: FxHashMap<PairId, String>,
    /// The queue pairs that have been opened or lost since the last `take_settled`.
    settled: Vec<PairId>,
}

impl Rails {
    pub(super) fn new(
        peer: PeerIndex,
        survey: Arc<Survey>,
        [ours, theirs]: [Vec<PortInfo>; 2],
        sequence: u32,
        cx: &Cx,
    ) -> Result<Self> {
        if theirs.len() > MAX_PORTS {
            return Err(Error::protocol("it lists too many RDMA ports"));
        }
        let side = usize::from(Some(cx.worker) > cx.links[peer].worker);
        let ports = in_order(side, ours, theirs);
        let plan = RailPlan::new([&ports[0], &ports[1]]);
        if plan.aligned.is_empty() {
            return Err(unreachable(&why_unreachable(&ports[side], &ports[1 - side])));
        }
        for (index, ours) in survey.ports.iter().enumerate() {
            if !plan.aligned.iter().any(|rail| rail.port(side) == index) {
                let cause = why_unreachable(&ports[side][index..=index], &ports[1 - side]);
                warn_of_lost_port(&format!("{}: {cause}", ours.port.name()));
            }
        }
        let (costs, open, opening, lost, settled) = Default::default();
        Ok(Self { peer, side, survey, ports, plan, sequence, costs, open, opening, lost, settled })
    }

    pub(super) fn our_port(&self, rail: Rail) -> &OpenPort {
        &self.survey.ports[rail.port(self.side)]
    }

    pub(super) fn their_port(&self, rail: Rail) -> &PortInfo {
        &self.ports[1 - self.side][rail.port(1 - self.side)]
    }

    pub(super) fn destination(&self, rail: Rail, number: u32) -> Destination {
        self.our_port(rail).destination(self.their_port(rail), number, self.sequence)
    }

    pub(super) fn contains(&self, rail: Rail) -> bool {
        self.plan.contains(rail)
    }

    pub(super) fn is_crossed(&self, rail: Rail) -> bool {
        !self.plan.aligned.contains(&rail)
    }

    pub(super) fn aligned(&self) -> Vec<Rail> {
        self.plan.aligned.clone()
    }

    pub(super) fn is_lost(&self, rail: Rail) -> bool {
        self.lost.contains_key(&rail.first_pair())
    }

    /// How many queue pairs could not be opened. It only grows.
    pub(super) fn loss_count(&self) -> usize {
        self.lost.len()
    }

    /// Names our port of a queue pair that could not be opened, and gives the cause.
    pub(super) fn describe_loss(&self, id: PairId) -> String {
        format!("{}: {}", self.our_port(id.rail).port.name(), self.lost.get(&id).map_or("", |cause| cause))
    }

    /// The aligned rail that is not lost and best suits the memory that the two processes used when they connected.
    pub(super) fn best_for_link(&self) -> Option<Rail> {
        let costs = self.ports.each_ref().map(|ports| Vec::from_iter(ports.iter().map(|port| port.cost)));
        let is_usable = |rail| !self.is_crossed(rail) && !self.is_lost(rail);
        self.plan.nearest([&costs[0], &costs[1]], is_usable).first().copied()
    }

    /// How well each of our ports suits a GPU, or else host memory.
    pub(super) fn costs(&mut self, gpu: Option<Gpu>) -> &[Cost] {
        self.costs.entry(gpu.map(Device::id)).or_insert_with(|| self.survey.costs(gpu))
    }

    /// Whether there is one cost for each of the peer's ports.
    pub(super) fn are_peers_costs(&self, costs: &[Cost]) -> bool {
        costs.len() == self.ports[1 - self.side].len()
    }

    /// The rails for a transfer between our memory on this GPU and a buffer of the peer's, the best first.
    pub(super) fn choose(
        &mut self,
        gpu: Option<Gpu>,
        theirs: &[Cost],
        may_cross: bool,
    ) -> Result<Vec<Rail>, JobError> {
        // This fills the cache that the next line borrows from.
        self.costs(gpu);
        let costs = in_order(self.side, &self.costs[&gpu.map(Device::id)][..], theirs);
        let mut rails =
            self.plan.nearest(costs, |rail| !self.is_lost(rail) && (may_cross || !self.is_crossed(rail)));
        rails.retain(|rail| (0..2).all(|side| !costs[side][rail.port(side)].crosses_sockets));
        if rails.is_empty() { Err(JobError::refused(ACROSS_SOCKETS)) } else { Ok(rails) }
    }

    /// How many queue pairs it takes to fill a rail.
    pub(super) fn full_width(&self, rail: Rail) -> u8 {
        let [first, second] = [0, 1].map(|side| self.ports[side][rail.port(side)].queue_pairs);
        first.max(second).clamp(1, MAX_QUEUE_PAIRS)
    }

    pub(super) fn bytes_in_flight(&self, rail: Rail) -> u64 {
        self.open.iter().filter(|pair| pair.id.rail == rail).map(|pair| pair.bytes_in_flight).sum()
    }

    /// Begins to open a queue pair, unless that has been done. Returns whether it is still being opened.
    pub(super) fn ensure(&mut self, id: PairId, cx: &mut Cx) -> bool {
        if self.open.iter().any(|pair| pair.id == id) || self.lost.contains_key(&id) {
            return false;
        }
        if !self.opening.contains_key(&id) {
            let ends = (self.our_port(id.rail).clone(), *self.their_port(id.rail));
            self.opening.insert(id, Opening::begin(self.peer, id, ends, self.sequence, cx));
        }
        true
    }

    pub(super) fn is_opening(&self) -> bool {
        !self.opening.is_empty()
    }

    pub(super) fn has_deadlines(&self) -> bool {
        self.opening.values().any(Opening::has_deadline)
    }

    /// [`advance`](Self::advance) must follow.
    pub(super) fn handle_step(&mut self, id: PairId, step: PairStep, cx: &mut Cx) -> Result<()> {
        if !self.contains(id.rail) || id.index >= self.full_width(id.rail) {
            return Err(Error::protocol("it names a queue pair that there cannot be"));
        }
        // A step for a queue pair that is lost was on its way when we gave that up.
        if self.ensure(id, cx)
            && let Some(Err(cause)) = self.opening.get_mut(&id).map(|opening| opening.record_peers_step(step))
        {
            let opening = self.opening.remove(&id);
            HOST_THREAD.run(|_| drop(opening));
            self.lose(id, format!("the peer reports: {cause}"));
        }
        Ok(())
    }

    fn lose(&mut self, id: PairId, cause: String) {
        self.lost.insert(id, cause);
        self.settled.push(id);
    }

    /// Takes the queue pairs that are being opened as far as they can go, and returns whether any got further.
    pub(super) fn advance(&mut self, cx: &mut Cx) -> bool {
        let mut has_advanced = false;
        for (id, opening) in std::mem::take(&mut self.opening) {
            has_advanced |= self.advance_one(id, opening, cx);
        }
        has_advanced
    }

    fn advance_one(&mut self, id: PairId, opening: Opening, cx: &mut Cx) -> bool {
        match opening.advance(cx) {
            Ok(Progress::Waiting(opening)) => {
                self.opening.insert(id, opening);
                return false;
            }
            Ok(Progress::Advanced(opening, step)) => {
                step.into_iter().for_each(|step| send_step(self.peer, Step::Pair(id, step), cx));
                self.advance_one(id, opening, cx);
            }
            Ok(Progress::Open(pair)) => {
                self.open.push(pair);
                self.settled.push(id);
            }
            Err(cause) => {
                send_step(self.peer, Step::Pair(id, PairStep::Failed(cause.to_string())), cx);
                self.lose(id, cause.to_string());
            }
        }
        true
    }

    /// Returns the queue pairs that have been opened or lost since the last call, and tells the user of the losses.
    pub(super) fn take_settled(&mut self) -> Vec<PairId> {
        for &id in self.settled.iter().filter(|id| self.lost.contains_key(id)) {
            let account = self.describe_loss(id);
            match id.index {
                0 if self.is_crossed(id.rail) => {
                    log!(INFO, "RDMA goes without a crossed rail from {account}")
                }
                0 => warn_of_lost_port(&account),
                // If the rail's first queue pair is not open either, only its loss is worth a warning.
                _ if !self.open.iter().any(|pair| pair.id == id.rail.first_pair()) => {}
                _ => warn_if_new(format!("RDMA has too few queue pairs to fill {account}")),
            }
        }
        std::mem::take(&mut self.settled)
    }

    pub(super) fn arm(&mut self) -> Result<()> {
        self.opening.values_mut().for_each(Opening::arm);
        self.open.iter_mut().try_for_each(BulkPair::arm)
    }
}

/// Why none of our ports can reach any of the peer's.
fn why_unreachable(ours: &[PortInfo], theirs: &[PortInfo]) -> String {
    let mut pairs = ours.iter().flat_map(|ours| theirs.iter().map(move |theirs| (ours, theirs)));
    match pairs.find(|(ours, theirs)| ours.gid.may_reach(&theirs.gid)) {
        Some((ours, theirs)) => format!(
            "the partition keys {:#06x} and {:#06x} are of different partitions, or both of limited members: set ib_pkey",
            ours.pkey, theirs.pkey
        ),
        None => "the two sides' RDMA ports are on different networks: compare their GIDs in `memferry info`"
            .to_owned(),
    }
}

/// Sends a step. Those of the set-up go ahead of all other frames, which wait for its end.
pub(super) fn send_step(peer: PeerIndex, step: Step, cx: &mut Cx) {
    match cx.links[peer].is_paused() {
        true => cx.links[peer].send_while_paused(&Frame::Rdma(step)),
        false => cx.post(peer, &Frame::Rdma(step)),
    }
}
