//! One get, put or atomic of ours, and the stages that it goes through once its turn has come.
//!
//! A get or put waits for its signal, moves its bytes, compares their checksums, has its lease confirmed, and sets its
//! signal, in that order. It skips each stage that it does not need.

use std::sync::Arc;

use super::checksummer::{Checksummer, Summand};
use super::checksums::{ChecksumCell, Verification};
use super::opened::OpenedRegions;
use super::prepared::PreparedCell;
use super::regions::Regions;
use super::{Entry, Plan};
use crate::cx::Cx;
use crate::device::GPU_THREAD;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, Pending, TransferId, TransferOwner};
use crate::memory::{Local, read_only};
use crate::movers::{Piece, SummingLaunch};
use crate::peer_id::PeerIndex;
use crate::protocol::fair_queue::Flow;
use crate::protocol::frame::{Frame, Target};
use crate::protocol::sealed::RegionId;
use crate::protocol::shape::{Direction, Side};
use crate::protocol::update::Update;
use crate::requests::{Report, RequestKey};
use crate::transfers::{NewTransfer, Transfers};

/// What an operation does with the bytes that its plan names.
pub(crate) enum Action {
    Copy,
    CopyAndNotify(Vec<u8>),
    Atomic(Update),
    /// A copy of [gathered puts](super::gathering), which have this request already.
    CopyGathered(RequestKey),
    /// Copies nothing, and only makes the checksums of our side.
    Sum,
    Prepare(Arc<PreparedCell>),
}

impl Action {
    /// What a profile calls the operation, or `None` if it moves no bytes.
    pub(super) fn transfer_name(&self, direction: Direction) -> Option<&'static str> {
        match (self, direction) {
            (Self::Sum | Self::Prepare(_), _) => None,
            (Self::Atomic(_), _) => Some("atomic"),
            (_, Direction::Get) => Some("get"),
            (_, Direction::Put) => Some("put"),
        }
    }
}

/// What a get or put may do besides copying. The signals are those of the plan's one remote region.
#[derive(Clone, Default)]
pub(crate) struct Options {
    pub(crate) after_signal: Option<u64>,
    pub(crate) checksums: Option<Arc<ChecksumCell>>,
    pub(crate) then_signal: Option<u64>,
}

/// The rest of the worker, as an operation needs it.
pub(super) struct Env<'a> {
    pub(super) regions: &'a mut Regions,
    pub(super) opened: &'a mut OpenedRegions,
    pub(super) checksummer: &'a mut Checksummer,
    pub(super) transfers: &'a mut Transfers,
    pub(super) cx: &'a mut Cx,
}

impl Env<'_> {
    /// Whether this is a get through a lease, which succeeds only if the lease outlasts it.
    pub(super) fn reads_through_lease(&self, peer: PeerIndex, plan: &Plan, direction: Direction) -> bool {
        let is_lease = |&region| self.opened.get(peer, region).is_some_and(|opened| opened.is_lease());
        direction == Direction::Get && plan.remote_regions.iter().any(is_lease)
    }

    pub(super) fn hold_regions(&mut self, operation: u64, peer: PeerIndex, plan: &Plan) {
        plan.local_regions.iter().for_each(|&region| self.regions.hold_for_operation(region, peer));
        plan.remote_regions
            .iter()
            .for_each(|&region| self.opened.add_operation(peer, region, operation, self.cx));
    }

    pub(super) fn release_regions(
        &mut self,
        operation: u64,
        peer: PeerIndex,
        plan: &Plan,
        has_started: bool,
    ) {
        for &region in &plan.local_regions {
            self.regions.release_for_operation(region, peer, self.transfers, self.cx);
        }
        for &region in &plan.remote_regions {
            self.opened.remove_operation(peer, region, operation, has_started, self.cx);
        }
    }
}

pub(super) enum Stage {
    Waiting {
        for_turn: bool,
        for_streams: usize,
    },
    /// The owner has been asked to say when the signal is set.
    AwaitingSignal,
    /// The GPU thread is fetching the plan's ids, because what comes next needs them on the host.
    FetchingIds(Pending<Result<Plan>>),
    Transferring(TransferId),
    Verifying(Box<Verification>),
    /// The owner has been asked whether the lease still stands.
    Confirming,
    /// The owner has been asked to set the signal.
    Signalling,
    /// The owner has been asked to update the word.
    AwaitingAtomic,
}

/// What is known once the bytes have landed.
#[derive(Clone, Copy)]
pub(super) struct Landed {
    pub(super) report: Report,
    pub(super) was_copied_twice: bool,
}

pub(super) struct Operation {
    pub(super) peer: PeerIndex,
    pub(super) request: RequestKey,
    pub(super) direction: Direction,
    pub(super) priority: i8,
    pub(super) plan: Arc<Plan>,
    /// How many of the plan's remote regions, from the first, are known to be past opening.
    pub(super) opened_regions: usize,
    pub(super) buffer: Option<Arc<Local>>,
    pub(super) action: Action,
    /// Each option is taken out when its stage begins.
    pub(super) options: Options,
    pub(super) needs_confirming: bool,
    pub(super) stage: Stage,
    /// Where the transfer's launch leaves the checksums, if one launch of ours makes all of the copy.
    pub(super) summing_launch: Option<Arc<SummingLaunch>>,
    pub(super) landed: Option<Landed>,
    /// Why it fails, once nothing touches its buffers any more.
    pub(super) error: Option<Error>,
}

impl Operation {
    /// Whether any of the plan's remote regions is still being opened. The scan resumes where the last call stopped,
    /// because it is repeated after the answer for each region.
    pub(super) fn awaits_a_region(&mut self, is_opening: impl Fn(RegionId) -> bool) -> bool {
        let rest = &self.plan.remote_regions[self.opened_regions..];
        self.opened_regions += rest.iter().take_while(|&&region| !is_opening(region)).count();
        self.opened_regions < self.plan.remote_regions.len()
    }

    /// Checks what could not be checked when the get or put was submitted, so that a mistake moves no byte.
    pub(super) fn check_at_start(&mut self, env: &Env<'_>) -> Result<()> {
        if !self.plan.gpu_ids.is_empty() {
            self.plan = Arc::new(self.plan.with_highest_ids()?);
            for entry in &self.plan.entries {
                entry.check_bounds(
                    Side::Initiator,
                    self.local_of(entry, env)?.map_or(0, |local| local.length),
                )?;
            }
        }
        for &region in &self.plan.remote_regions {
            let check = |direction, what: &str| match env.opened.rights(self.peer, region)?.check(direction) {
                Err(error) => Err(Error::new(error.kind(), format!("{what}, but {error}"))),
                allowed => allowed,
            };
            if self.options.checksums.is_some() {
                check(Direction::Get, "checksums take the right to read")?;
            }
            if self.options.then_signal.is_some() {
                check(Direction::Put, "setting a signal takes the right to write")?;
            }
        }
        self.needs_confirming = env.reads_through_lease(self.peer, &self.plan, self.direction);
        Ok(())
    }

    /// Begins the next stage of a get or put. If there is none, this returns its report.
    pub(super) fn advance(&mut self, id: u64, env: &mut Env<'_>) -> Result<Option<Report>> {
        let (peer, region) = (self.peer, self.plan.remote_regions.first().copied().unwrap_or_default());
        let is_done = self.landed.is_some() && !self.has_stages_after_landing();
        if let (false, Some(reason)) = (is_done, env.cx.links[peer].closing()) {
            return Err(reason.clone());
        }
        self.stage = match self.landed {
            None => match self.options.after_signal.take() {
                Some(signal) => {
                    env.cx.post(peer, &Frame::AwaitSignal { operation: id, region, signal });
                    Stage::AwaitingSignal
                }
                None if !self.plan.may_overlap.is_empty() => {
                    self.fetch_ids(id, env);
                    return Ok(None);
                }
                None => Stage::Transferring(self.start_transfer(id, env)?),
            },
            Some(landed) if self.options.checksums.is_some() => return self.verify(id, landed, env),
            Some(_) if std::mem::take(&mut self.needs_confirming) => {
                env.cx.post(peer, &Frame::Confirm { operation: id });
                Stage::Confirming
            }
            Some(Landed { report, .. }) => {
                let Some(signal) = self.options.then_signal.take() else { return Ok(Some(report)) };
                env.cx.post(peer, &Frame::SetSignal { operation: id, region, signal });
                Stage::Signalling
            }
        };
        Ok(None)
    }

    /// Whether the operation follows a signal that may still be unset.
    pub(super) fn awaits_signal(&self) -> bool {
        self.options.after_signal.is_some() || matches!(self.stage, Stage::AwaitingSignal)
    }

    fn has_stages_after_landing(&self) -> bool {
        self.options.checksums.is_some() || self.needs_confirming || self.options.then_signal.is_some()
    }

    pub(super) fn fetch_ids(&mut self, id: u64, env: &mut Env<'_>) {
        let plan = self.plan.clone();
        self.stage = Stage::FetchingIds(env.cx.events.run_blocking(
            &GPU_THREAD,
            Event::IdsFetched(id),
            move |may_block| plan.with_ids_on_host(may_block),
        ));
    }

    fn start_transfer(&mut self, id: u64, env: &mut Env<'_>) -> Result<TransferId> {
        let &mut Self { peer, direction, priority, ref plan, .. } = self;
        let summing = self.options.checksums.is_some().then(Arc::<SummingLaunch>::default);
        let may_keep = summing.is_none() && plan.gpu_ids.is_empty();
        let kept = may_keep.then(|| env.opened.keep_launch(peer, plan, direction, env.cx)).flatten();
        let is_kept = kept.as_ref().is_some_and(|kept| kept.is_ready());
        let pieces = match plan.entries.iter().find(|entry| entry.size.bytes > 0).filter(|_| is_kept) {
            Some(first) => self
                .piece_of(first, env)?
                .map(|piece| Piece { bytes: plan.bytes, ..piece })
                .into_iter()
                .collect(),
            None => {
                let mut pieces = Vec::with_capacity(plan.entries.len());
                for entry in &plan.entries {
                    pieces.extend(self.piece_of(entry, env)?);
                }
                pieces
            }
        };
        let new = NewTransfer {
            peer,
            owner: TransferOwner::Operation(id),
            direction,
            priority,
            pieces,
            bytes: plan.bytes,
            is_in_regions: !plan.local_regions.is_empty(),
            kept,
            summing: summing.clone(),
        };
        self.summing_launch = summing;
        Ok(env.transfers.start(new, env.cx))
    }

    /// Gathers the checksums: from the launch that made the copy, or else by a pass over each side that needs one.
    fn verify(&mut self, id: u64, landed: Landed, env: &mut Env<'_>) -> Result<Option<Report>> {
        let from_launch = self.summing_launch.take();
        let ours = from_launch
            .as_ref()
            .and_then(|launch| launch.checksums())
            .map(|made| self.plan.with_empty_items(made));
        if ours.is_none() && !self.plan.gpu_ids.is_empty() {
            self.fetch_ids(id, env);
            return Ok(None);
        }
        let Some(cell) = self.options.checksums.take() else { return self.advance(id, env) };
        let (direction, asks_peer) = (self.direction, landed.was_copied_twice);
        let mut verification = Verification { cell, direction, ours, asks_peer, theirs: None };
        if let Some(verdict) = verification.conclude(&self.plan) {
            return verdict.and_then(|()| self.advance(id, env));
        }
        let mut summands = Vec::with_capacity(self.plan.entries.len());
        for entry @ Entry { shape, size, .. } in &self.plan.entries {
            let summand = |buffer: &Arc<Local>| Summand {
                buffer: buffer.clone(),
                shape: shape.clone(),
                items: size.items,
                bytes: size.bytes,
            };
            summands.extend(self.local_of(entry, env)?.map(summand));
        }
        if asks_peer {
            let items = self.plan.entries.iter().map(|entry| (entry.remote, entry.shape.clone())).collect();
            env.cx.post(self.peer, &Frame::Sum { operation: id, items });
        }
        let flow = Flow { peer: self.peer, priority: self.priority, bytes: self.plan.bytes };
        env.checksummer.start(id, flow, Side::Initiator, summands, env.cx);
        self.stage = Stage::Verifying(Box::new(verification));
        Ok(None)
    }

    fn local_of<'a>(&'a self, entry: &Entry, env: &'a Env<'_>) -> Result<Option<&'a Arc<Local>>> {
        Ok(entry.local.map(|place| env.regions.held_part(place)).transpose()?.or(self.buffer.as_ref()))
    }

    /// Checks an entry against the remote region. It has no piece if it has no bytes.
    fn piece_of(&self, entry: &Entry, env: &Env<'_>) -> Result<Option<Piece>> {
        let remote = env.opened.part(self.peer, entry.remote, self.direction)?;
        entry.check_bounds(Side::Target, remote.length)?;
        let local = self.local_of(entry, env)?;
        entry.shape.check_alignment(Side::Initiator, local.map_or(0, |local| local.address))?;
        entry.shape.check_alignment(Side::Target, remote.alignment_bits())?;
        Ok(local.filter(|_| entry.size.bytes > 0).map(|local| Piece {
            local: local.clone(),
            remote: remote.clone(),
            target: Target::Region(entry.remote),
            shape: entry.shape.clone(),
            bytes: entry.size.bytes,
        }))
    }
}

pub(super) fn check_local_side(
    peer: PeerIndex,
    plan: &Arc<Plan>,
    direction: Direction,
    env: &Env<'_>,
) -> Result<()> {
    let has_run = env.opened.kept_launch(peer, plan, direction).is_some();
    if has_run && plan.local_regions.iter().all(|&region| env.regions.live(region).is_some()) {
        return Ok(());
    }
    for entry in &plan.entries {
        let Some(place) = entry.local else { continue };
        let gone = || {
            Error::new(ErrorKind::Revoked, "a local region of the batch was revoked, or is another worker's")
        };
        let region = env.regions.live(place.region).ok_or_else(gone)?;
        if direction == Direction::Get && !region.writable {
            return Err(read_only());
        }
        let length = region.part("local", place)?.length;
        // The highest id of a list on a GPU is not known yet.
        if !entry.shape.has_ids_on_gpu() {
            entry.check_bounds(Side::Initiator, length)?;
        }
    }
    Ok(())
}
