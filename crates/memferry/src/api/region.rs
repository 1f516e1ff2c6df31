//! Memory that peers can get from and put into.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::{inspect, signals};
use crate::device::Device;
use crate::error::Result;
use crate::memory::{Local, read_only};
use crate::peer_id::PeerId;
use crate::peers::Loopback;
use crate::protocol::frame::Rights;
use crate::protocol::sealed::{self, ANY_WORKER, Key, RegionId};
use crate::runtime::Runtime;
use crate::sys::blocking::MayBlock;
use crate::{CudaStream, Done, Endpoint, Error, Failure, Lease, Memory, Request, View, sys};

/// The most buffers under one key.
const MAX_PARTS: usize = 1 << 20;

/// What a peer that holds a region's key may do. The owner's own gets and puts are not restricted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// The peer may get from the region.
    Read,
    /// The peer may put into the region.
    Write,
    /// The peer may get and put.
    ReadWrite,
}

impl Access {
    fn rights(self, writable: bool) -> Result<Rights> {
        let rights = Rights { read: self != Self::Write, write: self != Self::Read };
        if rights.write && !writable { Err(read_only()) } else { Ok(rights) }
    }
}

struct Registration {
    runtime: Arc<Runtime>,
    id: RegionId,
    key: Vec<u8>,
    lengths: Vec<u64>,
    parts: Arc<[Arc<Local>]>,
    writable: bool,
    /// The region as the destination of `Worker::copy`: a lease that the worker has opened on itself. The lease lifts
    /// the limits that `Access` sets for peers.
    destination: OnceLock<(RemoteRegion, Lease)>,
    /// Stands in for `destination` whenever that cannot be opened, as for lack of descriptors.
    failed_destination: OnceLock<RemoteRegion>,
}

/// One or many registered buffers, its *parts*, under one key. Dropping it revokes it.
///
/// Transfers may change the bytes at any time, so a region gives out no references to them. Copy with
/// [`read`](Self::read) and [`write`](Self::write), or [`revoke`](Self::revoke) it to get the buffer back.
pub struct Region<B: Send + 'static> {
    registration: Registration,
    buffer: Option<B>,
}

impl<B: Send + 'static> Region<B> {
    /// `parts` describes the memory of `buffer`. Each flag is true if that part is writable. `shared_id` is the id
    /// that was given to `Worker::register_as`.
    pub(crate) fn register(
        runtime: &Arc<Runtime>,
        buffer: B,
        parts: &[(Memory, bool)],
        access: Access,
        shared_id: Option<RegionId>,
    ) -> Result<Self, Failure<B>> {
        match Registration::new(runtime, parts, access, shared_id) {
            Ok(registration) => Ok(Self { registration, buffer: Some(buffer) }),
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    /// The bytes with which a peer [opens](Endpoint::open) the region. They cannot be guessed.
    pub fn key(&self) -> &[u8] {
        &self.registration.key
    }

    /// The [key](Self::key) as text, for JSON. It is just as secret.
    pub fn key_text(&self) -> String {
        sealed::to_text(self.key())
    }

    /// Makes another key to the region, with rights of its own, that can be revoked alone.
    pub fn lease(&self, access: Access) -> Result<Lease> {
        let Registration { runtime, id: region, lengths, writable, .. } = &self.registration;
        let id = sys::random()?;
        let rights = access.rights(*writable)?;
        runtime.lock()?.lease(*region, id, rights);
        Ok(Lease::new(
            runtime.clone(),
            id,
            Key { worker: runtime.id, region: id, lengths: lengths.clone() }.seal(),
        ))
    }

    /// Sets one of the key's [signals](crate::Transfer), which lets the gets and puts that wait for it start. With a
    /// stream, that happens once the work that is queued on it has finished, and needs no further call.
    pub fn signal(&self, signal: u64, after: Option<CudaStream>) -> Request {
        signals::set(&self.registration.runtime, self.id(), signal, after)
    }

    /// Finishes when one of the key's [signals](crate::Transfer) is set, as by a peer's put. A stream can
    /// [wait for](CudaStream::wait_for) that. It belongs to no connection, so it stays pending if that peer dies.
    pub fn signalled(&self, signal: u64) -> Request {
        signals::wait_for(&self.registration.runtime, self.id(), signal)
    }

    /// The length of each part in bytes.
    pub fn lengths(&self) -> &[u64] {
        &self.registration.lengths
    }

    /// The start of the first part, from which to choose another part, an offset or strides.
    pub fn view(&self) -> View<'_, Self> {
        self.into()
    }

    /// Copies bytes out of a part, on the host or a GPU, and waits for the copy. Bytes that a transfer writes meanwhile
    /// may be old or new.
    pub fn read(&self, part: usize, offset: u64, out: &mut [u8]) -> Result<()> {
        // SAFETY: the region keeps its parts valid.
        unsafe { self.part(part, offset, out.len())?.read(offset, out, &MayBlock::OUTSIDE_LOCK) }
    }

    /// Copies bytes into a part, on the host or a GPU, and waits for the copy. A transfer that reads them meanwhile may
    /// see old or new bytes.
    pub fn write(&self, part: usize, offset: u64, bytes: &[u8]) -> Result<()> {
        if !self.registration.writable {
            return Err(read_only());
        }
        // SAFETY: the region keeps its parts valid, they are writable, and it gives out no references to them.
        unsafe { self.part(part, offset, bytes.len())?.write(offset, bytes, &MayBlock::OUTSIDE_LOCK) }
    }

    /// Withdraws the key and every lease, and fails peers' unfinished gets and puts with
    /// [`ErrorKind::Revoked`](crate::ErrorKind::Revoked).
    ///
    /// The request gives the buffer back when our own batches on the region have finished, and every peer that used the
    /// region has released it and unmapped its GPU memory, or died. Peers' applications take no part, but a stopped process
    /// holds the request up until it resumes: [`Request::held_up_by`] names it, and so does a warning.
    /// [`Request::wait_quiesced`] does not wait for such a peer unless it is in the middle of a copy.
    pub fn revoke(mut self) -> Request<Done<B>> {
        let buffer = self.buffer.take().expect("only revoking takes the buffer");
        self.registration.revoke(buffer)
    }

    pub(crate) fn id(&self) -> RegionId {
        self.registration.id
    }

    /// The region as the destination of `Worker::copy`. If it cannot be one, a batch that names the result fails.
    pub(super) fn as_destination(&self) -> &RemoteRegion {
        let Registration { runtime, destination, failed_destination, .. } = &self.registration;
        if let Some((opened, _)) = destination.get() {
            return opened;
        }
        match self.open_on_own_worker() {
            Ok(opened) => &destination.get_or_init(|| opened).0,
            Err(error) => failed_destination.get_or_init(|| {
                let key = Key { worker: runtime.id, region: 0, lengths: self.lengths().to_vec() };
                let endpoint = Endpoint::new(runtime.clone(), PeerId::NOBODY);
                RemoteRegion(Arc::new(Opened {
                    endpoint,
                    key,
                    failure: Some(error),
                    has_strides: false,
                    own_addresses: Vec::new(),
                }))
            }),
        }
    }

    fn open_on_own_worker(&self) -> Result<(RemoteRegion, Lease)> {
        let runtime = &self.registration.runtime;
        let lease = self.lease(Access::ReadWrite)?;
        let loopback = runtime.loopback(Loopback::Private, &MayBlock::OUTSIDE_LOCK)?;
        let key = Key::unseal(lease.key())?;
        runtime.lock()?.open_region(loopback, &key)?;
        let opened = Opened {
            endpoint: Endpoint::new(runtime.clone(), loopback),
            key,
            failure: None,
            has_strides: false,
            own_addresses: self.registration.parts.iter().map(|part| part.address).collect(),
        };
        Ok((RemoteRegion(Arc::new(opened)), lease))
    }

    /// The addresses of a part, if there is such a part.
    pub(super) fn range_of(&self, part: usize) -> Option<Range<u64>> {
        self.registration.parts.get(part).map(|part| part.range())
    }

    /// A part that has `length` bytes at `offset`.
    fn part(&self, part: usize, offset: u64, length: usize) -> Result<&Arc<Local>> {
        self.registration.runtime.generation.check()?;
        let parts = &self.registration.parts;
        let local = parts.get(part).ok_or_else(|| Error::no_such_part("local", part as u64, parts.len()))?;
        let name_part = |error: Error| Error::new(error.kind(), format!("part {part}: {error}"));
        local.at(offset, length).map(|_| local).map_err(name_part)
    }
}

impl Registration {
    fn new(
        runtime: &Arc<Runtime>,
        parts: &[(Memory, bool)],
        access: Access,
        shared_id: Option<RegionId>,
    ) -> Result<Self> {
        if parts.len() > MAX_PARTS {
            return Err(Error::invalid(format!(
                "a region has at most {MAX_PARTS} buffers, not {}",
                parts.len()
            )));
        }
        let writable = parts.iter().all(|(_, writable)| *writable);
        let rights = access.rights(writable)?;
        let prepare = |(memory, _): &(Memory, bool)| {
            let local = inspect(*memory)?;
            local.fetch_handles(&MayBlock::OUTSIDE_LOCK);
            // Loading the copy kernel takes milliseconds, which the first batch should not have to wait for.
            if let Some(gpu) = local.gpu() {
                gpu.load_kernel(&MayBlock::OUTSIDE_LOCK)?;
            }
            Ok(local.into_shared())
        };
        let parts: Arc<[_]> = parts.iter().map(prepare).collect::<Result<_>>()?;
        let id = shared_id.map_or_else(sys::random, Ok)?;
        let worker = if shared_id.is_some() { ANY_WORKER } else { runtime.id };
        let lengths = parts.iter().map(|part| part.length).collect();
        let key = Key { worker, region: id, lengths };
        runtime.lock()?.register(id, parts.clone(), rights, writable);
        Ok(Self {
            runtime: runtime.clone(),
            id,
            key: key.seal(),
            lengths: key.lengths,
            parts,
            writable,
            destination: OnceLock::new(),
            failed_destination: OnceLock::new(),
        })
    }

    fn revoke<B: Send + 'static>(&self, buffer: B) -> Request<Done<B>> {
        let started = self.runtime.lock().map(|mut engine| engine.revoke(self.id));
        Request::new(&self.runtime, started, buffer)
    }
}

impl<B: Send + 'static> Drop for Region<B> {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            drop(self.registration.revoke(buffer));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("lengths", &self.lengths()).finish_non_exhaustive()
    }
}

struct Opened {
    endpoint: Endpoint,
    key: Key,
    /// Why one of our own regions could not be opened as a destination. A batch that names it reports this.
    failure: Option<Error>,
    /// The key came from the Python package, and at least one of its arrays is not C-contiguous.
    has_strides: bool,
    /// Where its parts start, if it is one of our own regions.
    own_addresses: Vec<u64>,
}

/// A peer's region. Its mappings stay open as long as this handle, a clone, or a batch that names it exists.
#[derive(Clone)]
pub struct RemoteRegion(Arc<Opened>);

impl RemoteRegion {
    pub(crate) fn new(endpoint: Endpoint, key: Key, has_strides: bool) -> Self {
        Self(Arc::new(Opened { endpoint, key, failure: None, has_strides, own_addresses: Vec::new() }))
    }

    #[inline]
    pub(super) fn has_strides(&self) -> bool {
        self.0.has_strides
    }

    /// Refuses a region of strided arrays. A call that treats a part as one run of bytes would scramble such an array,
    /// or overwrite its gaps.
    pub(super) fn check_contiguous(&self) -> Result<()> {
        if self.0.has_strides {
            return Err(Error::invalid(
                "the peer's region has strided arrays; have it register contiguous ones, or address its bytes with \
                 blocks, spans or a view that has an offset",
            ));
        }
        Ok(())
    }

    /// The length of each part in bytes.
    pub fn lengths(&self) -> &[u64] {
        &self.0.key.lengths
    }

    /// The start of the first part, from which to choose another part, an offset or strides.
    pub fn view(&self) -> View<'_, Self> {
        self.into()
    }

    pub(crate) fn id(&self) -> RegionId {
        self.0.key.region
    }

    #[inline]
    pub(super) fn id_ref(&self) -> &RegionId {
        &self.0.key.region
    }

    /// The addresses of a part, if this is one of our own regions and has such a part.
    pub(super) fn own_range_of(&self, part: usize) -> Option<Range<u64>> {
        self.0.own_addresses.get(part).map(|&address| address..address + self.lengths()[part])
    }

    pub(super) fn check_opened(&self) -> Result<()> {
        self.0.failure.clone().map_or(Ok(()), Err)
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        self.endpoint.runtime().clean_up(|engine| engine.close_region(self.endpoint.id(), self.key.region));
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteRegion")
            .field("peer", self.endpoint())
            .field("lengths", &self.lengths())
            .finish()
    }
}
