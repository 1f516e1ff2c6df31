//! Staging on the GPU. The source packs *parcels* into its pool, and the other side maps that and unpacks them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use memferry_cuda::{Context, any_stream_waits};
use rustc_hash::FxHashMap;

use super::gpu::Launch;
use super::jobs::{Job, Work};
use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::memory::{Local, Reached};
use crate::mover::pool::{Pool, Room};
use crate::protocol::frame::{Exposure, Frame, Setback};

/// A pool in which nothing has moved for this long is freed or, if a peer sits on it, gone around.
const PATIENCE: Duration = Duration::from_secs(1);

/// A context's id, and whether the pool is for other hosts.
type DepotId = (u64, bool);

struct Depot {
    pool: Pool,
    /// The jobs that have bytes left to pack, oldest first.
    packers: VecDeque<u64>,
    last_use: Instant,
}

struct Parcel {
    peer: Peer,
    depot: DepotId,
    rooms: Vec<Room>,
    sent: bool,
}

#[derive(Default)]
pub(super) struct Parcels {
    depots: FxHashMap<DepotId, Depot>,
    out: FxHashMap<u64, Parcel>,
}

impl Engine {
    pub(super) fn start_packing_parcels(&mut self, peer: Peer, context: &'static Context, job: u64) {
        let id @ (_, on_fabric) = (context.id(), !self.connections[peer].placement.is_on_one_host());
        let new = || Depot {
            pool: Pool::new(context, on_fabric, self.settings.gpu_staging),
            packers: VecDeque::new(),
            last_use: Instant::now(),
        };
        self.parcels.depots.entry(id).or_insert_with(new).packers.push_back(job);
        self.schedule_sweep();
        self.pack_parcels(id);
    }

    fn pack_parcels(&mut self, id: DepotId) {
        while let Some(depot) = self.parcels.depots.get_mut(&id)
            && let Some(&job) = depot.packers.front()
        {
            let Some(&Job { peer, work: Work::GpuStaged(ref stager), .. }) = self.jobs.get(&job) else {
                depot.packers.pop_front();
                continue;
            };
            match depot.pool.take(stager.left) {
                Ok(rooms) if rooms.is_empty() => return,
                Ok(rooms) => {
                    depot.last_use = Instant::now();
                    let ranges: Vec<_> =
                        rooms.iter().map(|room| room.address..room.address + room.length).collect();
                    let parcel = self.fresh_id();
                    self.parcels.out.insert(parcel, Parcel { peer, depot: id, rooms, sent: false });
                    // SAFETY: the rooms hold no more than is left, and are ours until the parcel is freed.
                    unsafe { self.advance_stager(job, &ranges, Launch::Pack { job, parcel }) };
                }
                Err(error) => self.set_back(job, Setback::Refused(Some(error.to_string()))),
            }
        }
    }

    pub(super) fn on_packed(&mut self, job: u64, parcel: u64, succeeded: bool) {
        let label = self.label_for_peer(job).filter(|_| succeeded);
        let (Some((job, from_initiator)), Some(out)) = (label, self.parcels.out.get_mut(&parcel)) else {
            return self.free_parcel(parcel);
        };
        out.sent = true;
        let (peer, rooms) = (out.peer, self.rooms_of(parcel));
        let expose = |(room, slab): (Room, Arc<Local>)| Exposure {
            address: room.address,
            length: room.length,
            ..self.expose(peer, &slab)
        };
        let memory = rooms.into_iter().map(expose).collect();
        self.post(peer, &Frame::Parcel { job, from_initiator, parcel, memory });
    }

    /// Each with its slab.
    fn rooms_of(&self, parcel: u64) -> Vec<(Room, Arc<Local>)> {
        let Parcel { depot, rooms, .. } = &self.parcels.out[&parcel];
        rooms.iter().map(|&room| (room, self.parcels.depots[depot].pool.slab_of(room))).collect()
    }

    pub(super) fn on_parcel(
        &mut self,
        peer: Peer,
        label: (u64, bool),
        parcel: u64,
        memory: Vec<Exposure>,
    ) -> Result<()> {
        let job = self.job_with_label(peer, label)?.map(|id| (id, &self.jobs[&id]));
        let Some((job, Job { work: Work::GpuStaged(stager), leg, .. })) = job else {
            // The job was stopped while the parcel was on its way.
            self.post(peer, &Frame::ParcelFree { parcel });
            return Ok(());
        };
        let length = memory.iter().fold(0u64, |length, room| length.saturating_add(room.length));
        let Some(context) = leg.context().filter(|_| !stager.packs && length <= stager.left) else {
            return Err(Error::protocol("a staged parcel does not fit its copy"));
        };
        let (exporter, mut ranges, mut imports) =
            (self.connections[peer].process.incarnation, Vec::new(), Vec::new());
        for room in memory {
            let length = room.length;
            let reached = self.resolve(peer, room)?.import(exporter, context);
            match reached {
                Ok(Reached::At(address, held)) => {
                    ranges.push(address..address + length);
                    imports.push(held);
                }
                Ok(Reached::Partly(..)) => return Err(Error::protocol("its staging pool has no IPC handle")),
                Err(cause) => {
                    drop(imports);
                    self.post(peer, &Frame::ParcelFree { parcel });
                    self.set_back(job, Setback::Refused(Some(cause)));
                    return Ok(());
                }
            }
        }
        // SAFETY: the launch holds the mappings, which have those bytes, and no more than are left.
        unsafe { self.advance_stager(job, &ranges, Launch::Unpack { job, peer, parcel, imports }) };
        Ok(())
    }

    pub(super) fn on_parcel_free(&mut self, peer: Peer, parcel: u64) {
        if self.parcels.out.get(&parcel).is_some_and(|out| out.peer == peer && out.sent) {
            self.rooms_of(parcel).iter().for_each(|(_, slab)| self.watch_for_free(peer, slab));
            self.free_parcel(parcel);
        }
    }

    fn free_parcel(&mut self, parcel: u64) {
        let Some(Parcel { depot, rooms, .. }) = self.parcels.out.remove(&parcel) else { return };
        self.parcels.depots.entry(depot).and_modify(|depot| {
            rooms.into_iter().for_each(|room| depot.pool.give_back(room));
            depot.last_use = Instant::now();
        });
        self.pack_parcels(depot);
    }

    /// The peer has let go of everything.
    pub(super) fn free_parcels_of(&mut self, peer: Peer) {
        let theirs = self.parcels.out.iter().filter(|(_, parcel)| parcel.peer == peer);
        for parcel in theirs.map(|(&parcel, _)| parcel).collect::<Vec<_>>() {
            self.free_parcel(parcel);
        }
    }

    /// Says whether any pool is left.
    pub(super) fn sweep_pools(&mut self) -> bool {
        let Parcels { depots, out } = &mut self.parcels;
        let is_still = |depot: &Depot| depot.last_use.elapsed() >= PATIENCE;
        // While a stream waits the free would be postponed, and the next transfer would allocate a second pool.
        depots.retain(|_, depot| !(is_still(depot) && depot.pool.is_unused()) || any_stream_waits());
        // A peer that is stopped with the whole pool in its hands must not stop the others.
        let is_blameless = |job: &Job| out.values().all(|parcel| parcel.peer != job.peer);
        let packers = depots.values().filter(|depot| is_still(depot)).flat_map(|depot| &depot.packers);
        let stuck = |id: &&u64| self.jobs.get(id).is_some_and(is_blameless);
        for job in packers.filter(stuck).copied().collect::<Vec<_>>() {
            self.set_back(job, Setback::Refused(Some("a stalled peer holds the staging pool".to_owned())));
        }
        !self.parcels.depots.is_empty()
    }
}
