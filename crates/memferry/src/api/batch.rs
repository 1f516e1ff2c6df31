//! Many copies as one operation.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::tensor::{self, TensorLayout};
use crate::error::Result;
use crate::memory::ids::{are_equal, narrow};
use crate::protocol::frame::Place;
use crate::protocol::ids::Ids;
use crate::protocol::shape::{Blocks, Layout, MAX_ITEMS, Run, Shape, Side, Size};
use crate::rma::{Entry, Plan, id_out_of_range};
use crate::sys::blocking::MayBlock;
use crate::{BlockIds, Error, Region, RemoteRegion, View};

/// The most entries in a batch. With `MAX_ITEMS`, this keeps a batch within `MAX_FRAME`, in case the peer has to make
/// the copies.
const MAX_ENTRIES: usize = 1 << 20;

/// One contiguous copy in a [`Batch`]. Offsets count from the start of each side's view.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The offset on our side.
    pub local: u64,
    /// The offset on the peer's side.
    pub remote: u64,
    /// The length in bytes.
    pub length: u64,
}

/// Copies between our regions and those of one peer, made by one [get](crate::Endpoint::get) or
/// [put](crate::Endpoint::put) and, between two GPU buffers, by one kernel launch. With regions of our own
/// in the peer's place, it is a batch for [`Worker::copy`](crate::Worker::copy).
///
/// A batch can be submitted again and again, in either direction. A mistake in it fails the request that
/// submits it, before any byte moves. Where destinations overlap, the bytes there are unspecified.
#[derive(Clone, Default)]
#[must_use]
pub struct Batch {
    plan: Arc<Plan>,
    /// The remote regions that the batch names, which stay open for as long as it exists.
    keep_open: Vec<RemoteRegion>,
    /// The first error in building the batch. Submitting the batch reports it.
    mistake: Option<Error>,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds blocks of `block_size` bytes: block `local_ids[i]` of one view pairs with `remote_ids[i]` of the
    /// other. Ids are integers of any type, from 0 to 2³² - 1.
    pub fn blocks<'a, B: Send + 'static, I: Copy + TryInto<u32>, J: Copy + TryInto<u32>>(
        self,
        local: impl Into<View<'a, Region<B>>>,
        local_ids: &[I],
        remote: impl Into<View<'a, RemoteRegion>>,
        remote_ids: &[J],
        block_size: u64,
    ) -> Self {
        let (local, remote) = (local.into(), remote.into());
        let earlier = self.plan.entries.last().and_then(|entry| entry.shape.as_blocks());
        let shape = convert_ids(Side::Initiator, local.first_part(), local_ids, earlier).and_then(|ours| {
            let theirs = convert_ids(Side::Target, remote.first_part(), remote_ids, earlier)?;
            blocks_of(local, ours, remote, theirs, block_size)
        });
        self.add_pair(local, remote, shape)
    }

    /// Like [`blocks`](Self::blocks), with lists of ids that were made beforehand, and that may be on a GPU.
    ///
    /// Ids on a GPU stay there if our kernel makes the copy. Any other path fetches them in the background.
    pub fn blocks_with_ids<'a, B: Send + 'static>(
        self,
        local: impl Into<View<'a, Region<B>>>,
        local_ids: &BlockIds,
        remote: impl Into<View<'a, RemoteRegion>>,
        remote_ids: &BlockIds,
        block_size: u64,
    ) -> Self {
        let (local, remote) = (local.into(), remote.into());
        let shape = local_ids.for_side(Side::Initiator, local.first_part()).and_then(|ours| {
            let theirs = remote_ids.for_side(Side::Target, remote.first_part())?;
            blocks_of(local, ours, remote, theirs, block_size)
        });
        self.add_pair(local, remote, shape)
    }

    /// Adds spans of any length and alignment. The views may have an offset but no strides.
    pub fn spans<'a, B: Send + 'static>(
        self,
        local: impl Into<View<'a, Region<B>>>,
        remote: impl Into<View<'a, RemoteRegion>>,
        spans: impl IntoIterator<Item = Span>,
    ) -> Self {
        let (local, remote) = (local.into(), remote.into());
        let run =
            |span: Span| Run { offsets: [local.at(span.local), remote.at(span.remote)], length: span.length };
        let shape = match local.is_strided() || remote.is_strided() {
            true => Err(Error::invalid("strides apply to blocks, not to spans")),
            false => {
                let runs: Arc<[Run]> = spans.into_iter().take(MAX_ITEMS as usize + 1).map(run).collect();
                Ok(if let [only] = *runs { Shape::One(only) } else { Shape::Runs(runs) })
            }
        };
        self.add_pair(local, remote, shape)
    }

    /// Adds a tensor of this `shape`, whose first element on each side is at the start of the view. The views may have an
    /// offset but no strides. Nothing between the elements is written.
    ///
    /// If the types differ, the copy casts, rounding to the nearest and ties to even. The narrower type is what crosses a
    /// network, and what the request's length counts. Every element must be aligned to its size.
    pub fn tensor<'a, B: Send + 'static>(
        mut self,
        local: impl Into<View<'a, Region<B>>>,
        local_layout: TensorLayout<'_>,
        remote: impl Into<View<'a, RemoteRegion>>,
        remote_layout: TensorLayout<'_>,
        shape: &[u64],
    ) -> Self {
        let (local, remote) = (local.into(), remote.into());
        let shapes = match local.is_strided() || remote.is_strided() {
            true => Err(Error::invalid("a tensor's strides are in its layout, not in its view")),
            false => tensor::shapes(shape, [local.at(0), remote.at(0)], [local_layout, remote_layout]),
        };
        match shapes {
            Ok(shapes) => {
                shapes.into_iter().fold(self, |batch, shape| batch.add_pair(local, remote, Ok(shape)))
            }
            Err(error) => {
                self.mistake.get_or_insert(error);
                self
            }
        }
    }

    /// Adds every part of one region, paired with the same part of the other. Their lengths must agree.
    pub fn whole<B: Send + 'static>(mut self, local: &Region<B>, remote: &impl AnyRegion) -> Self {
        let remote = remote.as_remote();
        let (ours, theirs) = (local.lengths(), remote.lengths());
        if let Err(error) = remote.check_contiguous() {
            self.mistake.get_or_insert(error);
        }
        if ours.len() != theirs.len() {
            let message =
                format!("the local region has {} parts but the remote one {}", ours.len(), theirs.len());
            self.mistake.get_or_insert(Error::invalid(message));
        }
        for (part, (&length, &other)) in ours.iter().zip(theirs).enumerate() {
            let shape = match length == other {
                true => Ok(Shape::One(Run { offsets: [0, 0], length })),
                false => Err(Error::invalid(format!(
                    "part {part} has {length} bytes here but {other} at the peer"
                ))),
            };
            self = self.add_pair(local.view().part(part), remote.view().part(part), shape);
        }
        self
    }

    /// How many blocks and spans the batch has and how many bytes, or the first error in building it. It is for the
    /// Python package, and may change in any release.
    #[doc(hidden)]
    pub fn size(&self) -> Result<(u64, u64)> {
        self.plan().map(|plan| (plan.items, plan.bytes))
    }

    /// The batch for `get_into`, `put_from` or an atomic. In a strided view, the buffer pairs with the first block.
    pub(crate) fn single(length: u64, remote: View<'_, RemoteRegion>) -> Self {
        let shape = if remote.is_every_part() {
            Err(Error::invalid("a single buffer or word pairs with one part, not with every part"))
        } else if remote.is_strided() {
            let first_block = Arc::new(Ids::new(vec![0]));
            let local = Layout {
                offset: 0,
                block_stride: 0,
                row_size: length,
                row_stride: 0,
                ids: first_block.clone(),
            };
            let blocks = remote
                .layout(length, first_block)
                .map(|remote| Blocks { size: length, layouts: [local, remote] });
            blocks.map(|blocks| Shape::Blocks(Arc::new(blocks)))
        } else if let (false, Err(error)) = (remote.is_explicit(), remote.region.check_contiguous()) {
            Err(error)
        } else {
            Ok(Shape::One(Run { offsets: [0, remote.at(0)], length }))
        };
        Self::new().try_add(|batch| {
            let shape = shape?;
            batch.add_entry(None, remote, shape.measure()?, shape)
        })
    }

    /// A batch of the block with id 0 in each part. A prepared batch computes the other blocks' addresses from it.
    pub(super) fn first_blocks<B: Send + 'static>(
        local: View<'_, Region<B>>,
        remote: View<'_, RemoteRegion>,
        block_size: u64,
    ) -> Self {
        Self::new().try_add(|batch| {
            if block_size == 0 {
                return Err(Error::invalid("the blocks of a prepared batch cannot be empty"));
            }
            let first = Arc::new(Ids::new(vec![0]));
            let shape = blocks_of(local, first.clone(), remote, first, block_size)?;
            batch.add_parts(local, remote, shape, false)
        })
    }

    /// The batch for `Worker::sum_blocks`. Both sides of each entry are the same local blocks, so it names no remote
    /// region.
    pub(super) fn in_place<B: Send + 'static>(
        view: View<'_, Region<B>>,
        ids: &BlockIds,
        block_size: u64,
    ) -> Self {
        Self::new().try_add(|batch| {
            let parts = view.parts(view.region.lengths().len());
            let ids = ids.for_side(Side::Initiator, parts.start)?;
            let shape = blocks_of(view, ids.clone(), view, ids, block_size)?;
            let size = shape.measure()?;
            parts.map(|part| Place { region: view.region.id(), part: part as u64 }).try_for_each(|place| {
                push_entry(
                    Arc::make_mut(&mut batch.plan),
                    Entry { local: Some(place), remote: place, shape: shape.clone(), size },
                )
            })
        })
    }

    pub(crate) fn plan(&self) -> Result<&Arc<Plan>> {
        self.mistake.clone().map_or(Ok(&self.plan), Err)
    }

    fn add_pair<B: Send + 'static>(
        self,
        local: View<'_, Region<B>>,
        remote: View<'_, RemoteRegion>,
        shape: Result<Shape>,
    ) -> Self {
        self.try_add(|batch| batch.add_parts(local, remote, shape?, true))
    }

    /// Calls `add` unless an earlier call has failed. The first error is kept for when the batch is submitted.
    fn try_add(mut self, add: impl FnOnce(&mut Self) -> Result<()>) -> Self {
        if self.mistake.is_none() {
            self.mistake = add(&mut self).err();
        }
        self
    }

    /// Adds the shape for each pair of parts that the views stand for.
    fn add_parts<B: Send + 'static>(
        &mut self,
        local: View<'_, Region<B>>,
        remote: View<'_, RemoteRegion>,
        shape: Shape,
        refuses_overlap: bool,
    ) -> Result<()> {
        let (ours, theirs) =
            (local.parts(local.region.lengths().len()), remote.parts(remote.region.lengths().len()));
        if ours.len() != theirs.len() {
            let (ours, theirs) = (ours.len(), theirs.len());
            return Err(Error::invalid(format!(
                "the local view stands for {ours} parts but the remote one for {theirs}"
            )));
        }
        let size = shape.measure()?;
        for (ours, theirs) in ours.zip(theirs) {
            let place = Place { region: local.region.id(), part: ours as u64 };
            self.add_entry(Some(place), remote.part(theirs), size, shape.clone())?;
            if refuses_overlap
                && let Some(destination) = remote.region.own_range_of(theirs)
                && let Some(source) = local.region.range_of(ours)
            {
                Arc::make_mut(&mut self.plan).check_overlap_of_last(source, destination)?;
            }
        }
        Ok(())
    }

    fn add_entry(
        &mut self,
        local: Option<Place>,
        remote: View<'_, RemoteRegion>,
        size: Size,
        shape: Shape,
    ) -> Result<()> {
        let plan = Arc::make_mut(&mut self.plan);
        remote.region.check_opened()?;
        let peer = remote.region.endpoint().id();
        if *plan.peer.get_or_insert(peer) != peer {
            return Err(Error::invalid(
                "a batch names the regions of one peer, and this one names two peers'",
            ));
        }
        let region = remote.region.id();
        push_entry(plan, Entry { local, remote: Place { region, part: remote.part as u64 }, shape, size })?;
        if plan.remote_regions.last() != Some(&region) {
            plan.remote_regions.push(region);
            self.keep_open.push(remote.region.clone());
        }
        Ok(())
    }
}

/// Adds an entry to a plan, and records its local region and any of its ids that are on a GPU.
fn push_entry(plan: &mut Plan, entry: Entry) -> Result<()> {
    plan.items += entry.size.items;
    if plan.items > MAX_ITEMS || plan.entries.len() == MAX_ENTRIES {
        let message = format!(
            "a batch has at most {MAX_ITEMS} blocks and spans, added in at most {MAX_ENTRIES} calls or parts"
        );
        return Err(Error::invalid(message));
    }
    plan.bytes = plan.bytes.saturating_add(entry.size.bytes);
    if let Some(local) = entry.local.filter(|local| plan.local_regions.last() != Some(&local.region)) {
        plan.local_regions.push(local.region);
    }
    for Layout { ids, .. } in entry.shape.as_blocks().into_iter().flat_map(|blocks| &blocks.layouts) {
        // Consecutive entries mostly share their two lists.
        if ids.is_on_gpu() && !plan.gpu_ids.iter().rev().take(2).any(|known| Arc::ptr_eq(known, ids)) {
            plan.gpu_ids.push(ids.clone());
        }
    }
    plan.entries.push(entry);
    Ok(())
}

fn blocks_of<L, R>(
    local: View<'_, L>,
    local_ids: Arc<Ids>,
    remote: View<'_, R>,
    remote_ids: Arc<Ids>,
    size: u64,
) -> Result<Shape> {
    check_id_counts(local_ids.len(), remote_ids.len())?;
    let layouts = [local.layout(size, local_ids)?, remote.layout(size, remote_ids)?];
    Ok(Shape::Blocks(Arc::new(Blocks { size, layouts })))
}

pub(super) fn check_id_counts(local: usize, remote: usize) -> Result<()> {
    if local != remote {
        return Err(Error::invalid(format!("there are {local} local block ids but {remote} remote ones")));
    }
    Ok(())
}

/// The second side of [`Batch::whole`]: a [`RemoteRegion`], one of our own [`Region`]s, or a pointer to either. No other
/// type can implement this.
#[allow(private_bounds, reason = "it seals the trait")]
pub trait AnyRegion: AsRemote {}

impl<R: AsRemote + ?Sized> AnyRegion for R {}

trait AsRemote {
    fn as_remote(&self) -> &RemoteRegion;
}

impl AsRemote for RemoteRegion {
    fn as_remote(&self) -> &RemoteRegion {
        self
    }
}

impl<B: Send + 'static> AsRemote for Region<B> {
    fn as_remote(&self) -> &RemoteRegion {
        self.as_destination()
    }
}

/// A generic argument is not dereferenced by the compiler, so this lets callers pass `&Arc<RemoteRegion>` and the like.
impl<P: Deref<Target: AsRemote>> AsRemote for P {
    fn as_remote(&self) -> &RemoteRegion {
        (**self).as_remote()
    }
}

/// Converts one side's ids to 32 bits. If they equal the previous entry's (`earlier`), that list is shared, because all
/// layers of a paged cache use the same pages.
fn convert_ids<I: Copy + TryInto<u32>>(
    side: Side,
    part: usize,
    ids: &[I],
    earlier: Option<&Blocks>,
) -> Result<Arc<Ids>> {
    match earlier.map(|blocks| &side.of(&blocks.layouts).ids) {
        Some(earlier) if !earlier.is_on_gpu() && are_equal(ids, earlier) => Ok(earlier.clone()),
        _ => narrow(ids, &MayBlock::OUTSIDE_LOCK)
            .map(Arc::new)
            .map_err(|index| id_out_of_range(side, part as u64, index)),
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Batch");
        fields
            .field("items", &self.plan.items)
            .field("bytes", &self.plan.bytes)
            .field("mistake", &self.mistake)
            .finish()
    }
}
