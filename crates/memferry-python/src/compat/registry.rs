//! The ranges that this node has registered.

use std::collections::BTreeMap;
use std::sync::Arc;

use memferry::{Access, Done, Memory, RawBuffer, Region, Request, Worker};
use parking_lot::RwLock;

use super::metadata::{ListedRange, Metadata};
use super::table::{AddressRange, Entry, Table};

/// A range's region. It is `None` once the range has been deregistered, although prepared lists may still name it.
pub(super) type LocalRegion = RwLock<Option<Region<RawBuffer>>>;
/// A range that this node has registered.
pub(super) type LocalEntry = Entry<LocalRegion>;

/// Each range is a region of its own, because callers deregister any subset of what they registered together.
#[derive(Default)]
pub(super) struct Registry {
    pub(super) table: Table<LocalRegion>,
    /// How often each range in the table is registered. Its region lasts until the last of those is withdrawn.
    counts: BTreeMap<AddressRange, usize>,
    revision: u64,
}

/// Makes the regions for [`Registry::insert`]. This is outside the registry's lock, as the first GPU region is slow.
pub(super) fn make_regions(
    worker: &Worker,
    ranges: &[AddressRange],
) -> Result<Vec<Region<RawBuffer>>, memferry::Error> {
    let register = |range: &AddressRange| {
        // SAFETY: NIXL and Mooncake demand of their callers that registered memory stays valid until it is
        // deregistered, and that they leave the bytes of a transfer alone while it runs.
        let buffer = unsafe { RawBuffer::new(Memory::new(range.address as _, range.length as usize)) };
        Ok(worker.register(buffer, Access::ReadWrite)?)
    };
    ranges.iter().map(register).collect()
}

impl Registry {
    pub(super) fn insert(&mut self, range: AddressRange, region: Region<RawBuffer>) {
        *self.counts.entry(range).or_default() += 1;
        self.table.entry(range).or_insert_with(|| {
            self.revision += 1;
            let key = region.key().to_vec();
            Arc::new(Entry { range, serial: self.revision, key, region: RwLock::new(Some(region)) })
        });
    }

    /// Starts to revoke the ranges. If one of them is not registered, that is the error and nothing changes.
    pub(super) fn remove(
        &mut self,
        ranges: &[AddressRange],
    ) -> Result<Vec<Request<Done<RawBuffer>>>, AddressRange> {
        if let Some(missing) = ranges.iter().find(|range| !self.table.contains_key(range)) {
            return Err(*missing);
        }
        let mut revocations = Vec::new();
        for range in ranges {
            match self.counts.get_mut(range) {
                Some(count) if *count > 1 => *count -= 1,
                _ => {
                    self.counts.remove(range);
                    self.revision += 1;
                    let region = self.table.remove(range).and_then(|entry| entry.region.write().take());
                    revocations.extend(region.map(Region::revoke));
                }
            }
        }
        Ok(revocations)
    }

    /// Describes the whole table.
    pub(super) fn metadata<'a>(&'a self, name: &'a str, address: &'a [u8]) -> Metadata<'a> {
        let ranges = self.table.values().map(|entry| listed(entry)).collect();
        Metadata { name, address, revision: self.revision, is_complete: true, ranges }
    }

    /// Describes only these ranges. The error is one that is not registered.
    pub(super) fn partial_metadata<'a>(
        &'a self,
        name: &'a str,
        address: &'a [u8],
        ranges: &[AddressRange],
    ) -> Result<Metadata<'a>, AddressRange> {
        let describe = |range: &AddressRange| self.table.get(range).map(|entry| listed(entry)).ok_or(*range);
        let ranges = ranges.iter().map(describe).collect::<Result<_, _>>()?;
        Ok(Metadata { name, address, revision: self.revision, is_complete: false, ranges })
    }
}

fn listed(entry: &LocalEntry) -> ListedRange<'_> {
    ListedRange { range: entry.range, serial: entry.serial, key: &entry.key }
}
