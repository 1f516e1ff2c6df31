//! The puts and gets that an endpoint collects into one batch each, which between GPUs is one kernel launch.

use std::cell::RefCell;
use std::sync::Arc;

use memferry::{Access, Batch, Endpoint, Memory, RemoteRegion, Span};

use super::link::Link;
use super::request::Request;
use super::work::Work;
use crate::abi::*;
use crate::context::workers::CoreWorker;
use crate::ffi::status::{Result, Status};
use crate::memory::buffer::{Region, RegionBuffer};
use crate::memory::handle::MemoryHandle;
use crate::memory::key::RemoteKey;

/// The number of spans at which a batch is full. It is well within the core's limits.
const MAX_SPANS: usize = 1 << 19;

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Get,
    Put,
}

/// One contiguous copy, whose remote side has been checked against its key.
pub(crate) struct Segment<'a> {
    pub(crate) local: Memory,
    pub(crate) memory_handle: Option<&'a MemoryHandle>,
    pub(crate) key: &'a RemoteKey,
    pub(crate) remote_offset: u64,
}

/// Successive copies between the same local and remote regions.
struct Group {
    /// The serial numbers of the memory handle, or 0 without one, and of the remote key.
    serials: [u64; 2],
    /// `None` if the local memory has no handle. The group then uses the next of the batch's unregistered buffers.
    local: Option<Arc<Region>>,
    remote: RemoteRegion,
    spans: Vec<Span>,
}

/// The copies of one batch.
#[derive(Default)]
pub(crate) struct Copies {
    groups: Vec<Group>,
    /// Local buffers without a memory handle, which are registered together for this batch alone.
    unregistered: Vec<RegionBuffer>,
    span_count: usize,
}

impl Copies {
    /// Adds all the segments, or none of them if one is refused.
    #[inline]
    fn extend(&mut self, core: &Arc<CoreWorker>, link: &Link, segments: &[Segment<'_>]) -> Result<()> {
        let group_count = self.groups.len();
        let last_group_length = self.groups.last().map_or(0, |group| group.spans.len());
        let (unregistered_count, span_count) = (self.unregistered.len(), self.span_count);

        let added = segments.iter().try_for_each(|segment| self.push(core, link, segment));
        if added.is_err() {
            self.groups.truncate(group_count);
            if let Some(group) = self.groups.last_mut() {
                group.spans.truncate(last_group_length);
            }
            self.unregistered.truncate(unregistered_count);
            self.span_count = span_count;
        }
        added
    }

    #[inline]
    fn push(&mut self, core: &Arc<CoreWorker>, link: &Link, segment: &Segment<'_>) -> Result<()> {
        let Segment { local, memory_handle, key, remote_offset } = *segment;
        let mapped = memory_handle.and_then(|handle| Some((handle, handle.offset_of(local)?)));
        let serials = [mapped.map_or(0, |(handle, _)| handle.serial()), key.serial()];
        let span = Span {
            local: mapped.map_or(0, |(_, offset)| offset),
            remote: remote_offset,
            length: local.len() as u64,
        };
        match self.groups.last_mut() {
            Some(group) if group.serials == serials && mapped.is_some() => group.spans.push(span),
            _ => {
                let connection = link.accepted().ok_or(Status(UCS_ERR_NOT_CONNECTED))?;
                let remote = key.region_on(&connection)?.into_owned();
                let region = mapped.map(|(handle, _)| handle.region_in(core)).transpose()?;
                if region.is_none() {
                    self.unregistered.push(RegionBuffer::borrowed(local));
                }
                self.groups.push(Group { serials, local: region, remote, spans: vec![span] });
            }
        }
        self.span_count += 1;
        Ok(())
    }

    /// Hands the copies to the core as one request.
    pub(crate) fn start(
        self,
        core: &memferry::Worker,
        connection: &Endpoint,
        direction: Direction,
    ) -> Result<Work> {
        let Self { groups, unregistered, .. } = self;
        let temporary =
            (!unregistered.is_empty()).then(|| core.register_all(unregistered, Access::Read)).transpose()?;
        let mut parts = temporary.iter().flat_map(|region| (0..).map(|part| region.view().part(part)));
        let mut batch = Batch::new();
        for Group { local, remote, spans, .. } in &groups {
            let spans = spans.iter().copied();
            if let Some(region) = local {
                batch = batch.spans(&**region, remote, spans);
            } else if let Some(part) = parts.next() {
                batch = batch.spans(part, remote, spans);
            }
        }
        Ok(Work::Plain(match direction {
            Direction::Get => connection.get(&batch, None),
            Direction::Put => connection.put(&batch, None),
        }))
    }
}

#[derive(Default)]
struct PendingBatch {
    copies: Copies,
    /// The program's requests, which all complete with the batch.
    requests: Vec<Request>,
}

/// An endpoint's unsubmitted batches, indexed by [`Direction`].
#[derive(Default)]
pub(crate) struct PendingBatches(RefCell<[PendingBatch; 2]>);

impl PendingBatches {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.borrow().iter().all(|batch| batch.requests.is_empty())
    }

    /// Adds the segments of one operation, or none if one is refused. [`add_request`](Self::add_request) must follow.
    #[inline]
    pub(crate) fn add_segments(
        &self,
        direction: Direction,
        core: &Arc<CoreWorker>,
        link: &Link,
        segments: &[Segment<'_>],
    ) -> Result<()> {
        self.0.borrow_mut()[direction as usize].copies.extend(core, link, segments)
    }

    #[inline]
    pub(crate) fn add_request(&self, direction: Direction, request: Request) {
        self.0.borrow_mut()[direction as usize].requests.push(request);
    }

    #[inline]
    pub(crate) fn is_full(&self, direction: Direction) -> bool {
        self.0.borrow()[direction as usize].copies.span_count >= MAX_SPANS
    }

    /// Removes one direction's batch. Returns `None` if it has no request.
    pub(crate) fn take(&self, direction: Direction) -> Option<(Copies, Vec<Request>)> {
        let PendingBatch { copies, requests } = std::mem::take(&mut self.0.borrow_mut()[direction as usize]);
        (!requests.is_empty()).then_some((copies, requests))
    }
}
