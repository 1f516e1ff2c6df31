//! Copies that one side makes at the other's request.

use std::sync::Arc;

use memferry_cuda::Context;

use super::dispatch::unknown_job;
use super::jobs::Owner;
use super::regions::stale_key;
use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::memory::Local;
use crate::mover::{Leg, Piece};
use crate::protocol::frame::{Assist, Errand, Exposure, Fault, Frame, Reach, Setback, Target};
use crate::protocol::placement::Placement;
use crate::protocol::select::Mover;
use crate::protocol::shape::{Direction, Side};

impl Engine {
    /// What asks the peer to do its part of a leg.
    pub(super) fn describe_job(
        &mut self,
        job: u64,
        peer: Peer,
        transfer: u64,
        mover: Mover,
        leg: &Leg,
        expose: fn(&mut Self, Peer, &Local) -> Exposure,
    ) -> Assist {
        let is_mapped = matches!(mover, Mover::Mapped | Mover::CudaIpc);
        let errand = |Piece { near, target, shape, .. }: &Piece| Errand {
            target: *target,
            memory: match mover {
                _ if is_mapped => expose(self, peer, near),
                Mover::ProcessVm => {
                    Exposure { address: near.address, length: near.length, reach: Reach::Heap }
                }
                _ => Exposure { address: 0, length: near.length, reach: Reach::Heap },
            },
            shape: shape.clone(),
        };
        let pieces = leg.pieces.iter().map(errand).collect();
        if is_mapped {
            let regions = self.transfers.get(&transfer).map(|transfer| transfer.local_regions().to_vec());
            regions.into_iter().flatten().for_each(|region| self.note_helper(region, peer));
        }
        Assist { job, direction: leg.direction, mover, pieces }
    }

    pub(super) fn on_assisted(
        &mut self,
        peer: Peer,
        job: u64,
        outcome: Result<(), Setback<Fault>>,
    ) -> Result<()> {
        if !self.jobs.get(&job).is_some_and(|job| job.peer == peer && job.awaits_peer) {
            // A connection that is ending may have given the job up.
            return self.connections[peer].ending.as_ref().map(drop).ok_or_else(unknown_job);
        }
        self.on_peer_finished(job, outcome.map_err(|setback| setback.map(Error::from)));
        Ok(())
    }

    pub(super) fn on_assist(&mut self, peer: Peer, assist: Assist) -> Result<()> {
        let Assist { job: number, direction, mover, pieces: errands } = assist;
        let connection = &mut self.connections[peer];
        if let Some(piping) = &mut connection.piping {
            piping.last_assist = piping.last_assist.max(number);
        }
        let Placement { over_tcp, over_rdma, switches, .. } = connection.placement;
        let is_possible = match mover {
            Mover::InProcess | Mover::Rdma => false,
            Mover::CudaIpc | Mover::GpuStaged => switches.cuda_ipc,
            Mover::Mapped | Mover::ProcessVm | Mover::Staged => !over_tcp,
            Mover::RdmaStaged => over_rdma,
            Mover::Tcp => over_tcp,
        };
        if !is_possible || errands.is_empty() || connection.assists.contains_key(&number) {
            return Err(Error::protocol("its request for a copy is malformed"));
        }
        let pieces = errands.into_iter().map(|errand| self.check_errand(peer, direction, errand));
        let pieces: Vec<_> = match pieces.collect() {
            Ok(pieces) => pieces,
            Err(error) => {
                self.answer(peer, number, Some(Setback::Failed(error)));
                return Ok(());
            }
        };
        let context_of = |piece: &Piece| piece.near.context().map(Context::id);
        if pieces.iter().any(|piece| context_of(piece) != context_of(&pieces[0])) {
            return Err(Error::protocol("it asks for one copy in two CUDA contexts"));
        }
        for piece in &pieces {
            match piece.target {
                Target::Region(place) => self.use_region(place.region),
                Target::Offer(offer) => {
                    self.connections[peer].offers.entry(offer).and_modify(|offer| offer.assists += 1);
                }
            }
        }
        let id = self.fresh_id();
        self.connections[peer].assists.insert(number, id);
        self.start_job(
            id,
            peer,
            Owner::Peer(number),
            Leg { side: Side::Target, direction, pieces },
            Some(mover),
            false,
        );
        Ok(())
    }

    /// The peer has checked all this too, but our memory does not rest on that.
    fn check_errand(
        &mut self,
        peer: Peer,
        direction: Direction,
        Errand { target, memory, shape }: Errand,
    ) -> Result<Piece> {
        let (near, far, size) =
            (self.target_buffer(peer, direction, target)?, self.resolve(peer, memory)?, shape.measure()?);
        size.check(Side::Target, near.length)?;
        size.check(Side::Initiator, far.length)?;
        if size.bytes == 0 {
            return Err(Error::protocol("it asks for an empty copy"));
        }
        Ok(Piece { near, far: Arc::new(far), target, shape, bytes: size.bytes })
    }

    pub(super) fn target_buffer(
        &self,
        peer: Peer,
        direction: Direction,
        target: Target,
    ) -> Result<Arc<Local>> {
        match target {
            Target::Region(place) => {
                let region = self.live_region(place.region).ok_or_else(stale_key)?;
                region.rights.check(direction)?;
                region.part("remote", place).cloned()
            }
            Target::Offer(offer) => {
                let offer = self.connections[peer].offers.get(&offer).filter(|_| direction == Direction::Get);
                offer
                    .map(|offer| offer.local.clone())
                    .ok_or_else(|| Error::protocol("it names a message that was not offered"))
            }
        }
    }

    pub(super) fn on_abort(&mut self, peer: Peer, number: u64) {
        if let Some(&job) = self.connections[peer].assists.get(&number) {
            self.stop_job(job, Error::cancelled());
        }
    }

    pub(super) fn finish_assist(&mut self, peer: Peer, number: u64, leg: Leg, setback: Option<Setback>) {
        self.connections[peer].assists.remove(&number);
        for piece in leg.pieces {
            match piece.target {
                Target::Region(place) => self.stop_using_region(place.region),
                Target::Offer(offer) => {
                    self.connections[peer].offers.entry(offer).and_modify(|offer| offer.assists -= 1);
                }
            }
        }
        self.answer(peer, number, setback);
    }

    fn answer(&mut self, peer: Peer, job: u64, setback: Option<Setback>) {
        let outcome = setback.map_or(Ok(()), |setback| Err(setback.map(|error| Fault::from(&error))));
        self.post(peer, &Frame::Assisted { job, outcome });
    }
}
