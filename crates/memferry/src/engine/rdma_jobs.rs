//! Jobs that the network cards copy. The side that starts one asks once for windows on the peer's buffers, and then
//! reads or writes them without the peer's processor.

use memferry_cuda::Context;
use memferry_verbs::Access;

use super::dispatch::unknown_job;
use super::jobs::{Job, Owner, Work};
use super::rdma::Rdma;
use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::memory::pins::pin;
use crate::memory::remote::Purpose;
use crate::mover::Leg;
use crate::mover::rails::{BOUNCE_SIZE, CardCopy, Stripe};
use crate::protocol::frame::{Fault, Frame, Rights, Setback, Target};
use crate::protocol::rails::{Cost, Window, nearest};
use crate::protocol::shape::{Direction, Shape};

/// A smaller transfer stays on one rail.
const STRIPE_FROM: u64 = 1 << 20;

fn purpose_of(leg: &Leg) -> Purpose {
    (leg.context().map(Context::id), leg.bytes() >= STRIPE_FROM)
}

fn malformed() -> Error {
    Error::protocol("what it says of windows does not fit its rails")
}

impl Engine {
    pub(super) fn begin_card_copy(&mut self, id: u64) -> Result<(), Setback> {
        let Some(Job { peer, leg, work, pins, owner: Owner::Transfer { id: transfer, .. }, .. }) =
            self.jobs.get_mut(&id)
        else {
            return Ok(());
        };
        let (peer, purpose, direction) = (*peer, purpose_of(leg), leg.direction);
        let rdma = self.connections[peer].rdma.as_deref_mut().ok_or(Setback::Refused(None))?;
        let windows: Vec<_> = leg.pieces.iter().map(|piece| piece.far.window(purpose, direction)).collect();
        let lacking: Vec<_> = (0..windows.len()).filter(|&piece| windows[piece].is_none()).collect();
        if !lacking.is_empty() {
            let (targets, costs) = (
                lacking.iter().map(|&piece| leg.pieces[piece].target).collect(),
                rdma.costs(leg.context()).to_vec(),
            );
            *work = Work::Exposing(lacking);
            self.post(peer, &Frame::Expose { job: id, direction, targets, costs, stripes: purpose.1 });
            return Ok(());
        }
        let windows: Vec<_> = windows.into_iter().flatten().collect();
        let is_in_regions =
            self.transfers.get(transfer).is_some_and(|transfer| !transfer.local_regions().is_empty());
        let bounces = !is_in_regions
            && leg.context().is_none()
            && leg.bytes() <= BOUNCE_SIZE
            && matches!(&leg.pieces[..], [only] if matches!(only.shape, Shape::One(_)));
        let (access, mut stripes) =
            (Access { local_write: direction == Direction::Get, ..Access::default() }, Vec::new());
        for &(rail, _) in windows[0].keys.iter().take(if purpose.1 { usize::MAX } else { 1 }) {
            let key_of =
                |window: &Window| window.keys.iter().find(|(of, _)| *of == rail).map(|(_, key)| *key);
            let Some(theirs) = windows.iter().map(key_of).collect::<Option<Vec<_>>>() else { continue };
            let (rail, mut keys) = (usize::from(rail), Vec::with_capacity(theirs.len()));
            let domain = &rdma.rails.get(rail).ok_or_else(|| Setback::Failed(malformed()))?.domain;
            for (piece, theirs) in leg.pieces.iter().zip(theirs) {
                let (offset, length) = match piece.shape {
                    Shape::One(run) => (run.offsets[0], run.length),
                    _ => (0, piece.near.length),
                };
                let range = piece.near.address + offset..piece.near.address + offset + length;
                let ours = match (bounces, is_in_regions) {
                    (true, _) => 0,
                    // SAFETY: a region is unpinned before it goes back to the application.
                    (_, true) => unsafe { rdma.pins.pin((rail, domain), &piece.near, access) }?.local_key(),
                    // SAFETY: the job holds the buffer for longer than the registration.
                    _ => pins.push_mut(unsafe { pin(domain, &piece.near, range, access) }?).local_key(),
                };
                keys.push([ours, theirs]);
            }
            let may_be_overtaken = rdma.rails.len() > 1 || leg.pieces[0].far.class().context().is_some();
            let reads_back = direction == Direction::Put
                && may_be_overtaken
                && windows.iter().all(|window| window.rights.read);
            stripes.push(Stripe { rail, keys, reads_back });
        }
        if stripes.is_empty() {
            return Err(Setback::Refused(Some("the batch mixes write-only regions with others".to_owned())));
        }
        *work = Work::OnRails(Box::new(CardCopy::new(leg, stripes, bounces)));
        rdma.queue.push_back(id);
        self.post_chains(peer);
        Ok(())
    }

    pub(super) fn on_expose(
        &mut self,
        peer: Peer,
        job: u64,
        direction: Direction,
        targets: &[Target],
        costs: &[Cost],
        stripes: bool,
    ) -> Result<()> {
        self.working_rdma(peer).filter(|rdma| rdma.rails.len() == costs.len()).ok_or_else(malformed)?;
        let windows = targets.iter().map(|&target| self.open_window(peer, direction, target, costs, stripes));
        let outcome =
            windows.collect::<Result<_, _>>().map_err(|setback| setback.map(|error| Fault::from(&error)));
        self.post(peer, &Frame::Exposed { job, outcome });
        Ok(())
    }

    fn open_window(
        &mut self,
        peer: Peer,
        direction: Direction,
        target: Target,
        costs: &[Cost],
        stripes: bool,
    ) -> Result<Window, Setback> {
        let buffer = self.target_buffer(peer, direction, target).map_err(Setback::Failed)?;
        let region = if let Target::Region(place) = target { self.live_region(place.region) } else { None };
        let rights = region.map_or(Rights { read: true, write: false }, |region| region.rights);
        let rdma = self.working_rdma(peer).ok_or(Setback::Refused(None))?;
        // Without a read, a write is sure to land before a later message only if both go through one card to the host.
        let rails = match rights.read {
            true => nearest([costs, rdma.costs(buffer.context())], stripes),
            false if buffer.is_on_gpu() => {
                return Err(Setback::Refused(Some("a region of GPU memory is write-only".to_owned())));
            }
            false => vec![0],
        };
        let access =
            Access { local_write: rights.write, remote_read: rights.read, remote_write: rights.write };
        let key = |rail: usize| {
            // SAFETY: the peer has these rights, and the buffer is unpinned before it goes back to the application.
            let registration = unsafe { rdma.pins.pin((rail, &rdma.rails[rail].domain), &buffer, access)? };
            Ok((rail as u8, registration.remote_key()))
        };
        Ok(Window { rights, keys: rails.into_iter().map(key).collect::<Result<_, Setback>>()? })
    }

    pub(super) fn on_exposed(
        &mut self,
        peer: Peer,
        id: u64,
        outcome: Result<Vec<Window>, Setback<Fault>>,
    ) -> Result<()> {
        let (leg, lacking) = match self.jobs.get(&id) {
            Some(job) if job.peer != peer => return Err(unknown_job()),
            Some(Job { leg, work: Work::Exposing(lacking), .. }) => (leg, lacking),
            // It was stopped meanwhile.
            _ => return Ok(()),
        };
        let is_sound =
            |window: &Window| !window.keys.is_empty() && window.rights.check(leg.direction).is_ok();
        let begun = match outcome {
            Ok(windows) if windows.len() != lacking.len() || !windows.iter().all(is_sound) => {
                return Err(malformed());
            }
            Ok(windows) => {
                let purpose = purpose_of(leg);
                lacking
                    .iter()
                    .zip(windows)
                    .for_each(|(&piece, window)| leg.pieces[piece].far.add_window(purpose, window));
                self.begin_card_copy(id)
            }
            Err(setback) => Err(setback.map(Error::from)),
        };
        begun.unwrap_or_else(|setback| self.set_back(id, setback));
        Ok(())
    }

    /// As many as the rails have room for.
    fn post_chains(&mut self, peer: Peer) {
        let Some(Rdma { rails, queue, failure, .. }) = self.connections[peer].rdma.as_deref_mut() else {
            return;
        };
        while let Some(&id) = queue.front().filter(|_| failure.is_none()) {
            let Some(job @ Job { work: Work::OnRails(_), .. }) = self.jobs.get_mut(&id) else {
                queue.pop_front();
                continue;
            };
            let Work::OnRails(copy) = &mut job.work else { continue };
            // SAFETY: the job does not end while it has chains on the rails.
            match unsafe { copy.post(id, rails) } {
                Ok(false) => break,
                Ok(true) if copy.left == 0 => job.work = Work::Done,
                Ok(true) => {}
                Err(error) => *failure = Some(error),
            }
            job.on_rails += 1;
            // The rail has yet to be armed.
            self.attention.left_over = true;
        }
    }

    /// Says whether anything happened.
    pub(super) fn serve_rdma(&mut self, peer: Peer) -> bool {
        let Some(rdma) = self.working_rdma(peer) else { return self.advance_rdma_setup(peer) };
        let mut ended = Vec::new();
        for rail in &mut rdma.rails {
            while let Some(outcome) = rdma.failure.is_none().then(|| rail.poll().transpose()).flatten() {
                outcome.map_or_else(|error| rdma.failure = Some(error), |job| ended.push(job));
            }
        }
        let failure = rdma.failure.take();
        let busy = failure.is_some() || !ended.is_empty();
        ended.into_iter().for_each(|job| self.on_chain_ended(job));
        match failure {
            Some(cause) => self.on_rail_failure(peer, &cause),
            None if busy => self.post_chains(peer),
            None => {}
        }
        busy
    }

    fn on_chain_ended(&mut self, id: u64) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| job.on_rails > 0) else { return };
        job.on_rails -= 1;
        let has_landed =
            job.on_rails == 0 && matches!(job.work, Work::Done) && job.leg.direction == Direction::Get;
        match job.leg.context().filter(|_| has_landed).map(Context::flush_remote_writes) {
            Some(Err(error)) => self.stop_job(id, Error::cuda(error)),
            _ => self.settle_job(id),
        }
    }

    /// Nobody knows what of a failed chain has landed or yet may, so the connection ends.
    fn on_rail_failure(&mut self, peer: Peer, cause: &Error) {
        // The link may know better why.
        self.read_link_now(peer);
        self.notice_hang_up(peer);
        let connection = &mut self.connections[peer];
        if let Some(error) =
            connection.ending.is_none().then(|| Some(connection.tcp()?.abort(&cause.to_string()))).flatten()
        {
            self.break_off(peer, error);
        }
    }
}
