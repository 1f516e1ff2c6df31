//! Collecting the copies of one transfer into a batch.

use std::collections::HashMap;

use memferry::{Batch, Endpoint, RawBuffer, Region, RemoteRegion, Span};

use super::fault::Fault;
use super::peer::RemoteEntry;
use super::registry::LocalEntry;

/// The spans between one of our ranges and one of the peer's.
struct Group<'a> {
    local: &'a LocalEntry,
    remote: &'a RemoteEntry,
    spans: Vec<Span>,
}

/// A batch, with the figures that NIXL's telemetry reports of it.
#[derive(Default)]
pub(super) struct Plan {
    pub(super) batch: Batch,
    pub(super) bytes: u64,
    /// Blocks and spans that adjoin on both sides count as one.
    pub(super) descriptor_count: u64,
}

/// Blocks of one size, at `offset + id * stride` on each side. Ours come first.
pub(super) struct Blocks<'a> {
    pub(super) ids: [&'a [u32]; 2],
    pub(super) offsets: [u64; 2],
    pub(super) strides: [u64; 2],
    pub(super) size: u64,
}

/// An entry of a batch costs as much as dozens of spans, so spans are gathered by the ranges that they join.
pub(super) struct Builder<'a> {
    endpoint: &'a Endpoint,
    plan: Plan,
    groups: Vec<Group<'a>>,
    /// Where each group is, by the serials of its two ranges.
    positions: HashMap<(u64, u64), usize>,
    latest: Option<((u64, u64), usize)>,
}

impl<'a> Builder<'a> {
    pub(super) fn new(endpoint: &'a Endpoint) -> Self {
        Self { endpoint, plan: Plan::default(), groups: Vec::new(), positions: HashMap::new(), latest: None }
    }

    /// Adds a span, or lengthens the previous one between these ranges if it follows that on both sides.
    pub(super) fn add_span(&mut self, local: &'a LocalEntry, remote: &'a RemoteEntry, span: Span) {
        let pair = (local.serial, remote.serial);
        let position = match self.latest {
            Some((latest, position)) if latest == pair => position,
            _ => *self.positions.entry(pair).or_insert_with(|| {
                self.groups.push(Group { local, remote, spans: Vec::new() });
                self.groups.len() - 1
            }),
        };
        self.latest = Some((pair, position));
        self.plan.bytes = self.plan.bytes.saturating_add(span.length);
        let spans = &mut self.groups[position].spans;
        match spans.last_mut() {
            Some(last)
                if (last.local + last.length, last.remote + last.length) == (span.local, span.remote) =>
            {
                last.length += span.length;
            }
            _ => spans.push(span),
        }
    }

    /// Adds blocks, of which `pieces` do not follow their predecessor on both sides.
    pub(super) fn add_blocks(
        &mut self,
        local: &LocalEntry,
        remote: &RemoteEntry,
        Blocks { ids, offsets, strides, size }: Blocks<'_>,
        pieces: usize,
    ) -> Result<(), Fault> {
        self.plan.bytes = self.plan.bytes.saturating_add(size.saturating_mul(ids[0].len() as u64));
        self.plan.descriptor_count += pieces as u64;
        self.extend(local, remote, |batch, ours, theirs| {
            let here = ours.view().offset(offsets[0]).block_stride(strides[0]);
            let there = theirs.view().offset(offsets[1]).block_stride(strides[1]);
            batch.blocks(here, ids[0], there, ids[1], size)
        })
    }

    pub(super) fn finish(mut self) -> Result<Plan, Fault> {
        for Group { local, remote, spans } in std::mem::take(&mut self.groups) {
            self.plan.descriptor_count += spans.len() as u64;
            self.extend(local, remote, |batch, ours, theirs| batch.spans(ours, theirs, spans))?;
        }
        Ok(self.plan)
    }

    fn extend(
        &mut self,
        local: &LocalEntry,
        remote: &RemoteEntry,
        add: impl FnOnce(Batch, &Region<RawBuffer>, &RemoteRegion) -> Batch,
    ) -> Result<(), Fault> {
        let theirs = remote.open(self.endpoint)?;
        let ours = local.region.read();
        let ours = ours.as_ref().ok_or(Fault::NotRegistered(local.range))?;
        self.plan.batch = add(std::mem::take(&mut self.plan.batch), ours, theirs);
        Ok(())
    }
}
