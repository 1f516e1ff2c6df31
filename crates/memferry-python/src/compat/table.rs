//! Finding the registered range that an address lies in.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use crate::errors::invalid;

/// A range of addresses. The table is sorted by these fields, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct AddressRange {
    /// NIXL's memory type. Like the device, it only has to equal the one that was registered.
    pub(super) kind: u8,
    pub(super) device: u64,
    pub(super) address: u64,
    pub(super) length: u64,
}

impl AddressRange {
    /// From a descriptor that starts with the address, the length and the device.
    pub(super) fn from_row(kind: u8, row: &[i64]) -> Self {
        Self { kind, address: row[0] as u64, length: row[1] as u64, device: row[2] as u64 }
    }

    pub(super) fn covers(&self, other: &Self) -> bool {
        let room = other.address.checked_sub(self.address).and_then(|offset| self.length.checked_sub(offset));
        (self.kind, self.device) == (other.kind, other.device)
            && room.is_some_and(|room| other.length <= room)
    }
}

impl fmt::Display for AddressRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} bytes at {:#x}", self.length, self.address)?;
        if self.device != 0 {
            write!(f, " on device {}", self.device)?;
        }
        Ok(())
    }
}

/// Splits a flat array into descriptors of `width` numbers.
pub(super) fn rows(numbers: &[i64], width: usize) -> PyResult<std::slice::ChunksExact<'_, i64>> {
    if width < 3 || !numbers.len().is_multiple_of(width) {
        return Err(invalid(format!("{} numbers are not descriptors of {width} each", numbers.len())));
    }
    Ok(numbers.chunks_exact(width))
}

/// A registered range, ours or a peer's, and the region that stands for it.
pub(super) struct Entry<R> {
    pub(super) range: AddressRange,
    /// The owner's revision when it was registered, which differs for each registration of the same range.
    pub(super) serial: u64,
    pub(super) key: Vec<u8>,
    pub(super) region: R,
}

/// Registered ranges, which may overlap.
pub(super) type Table<R> = BTreeMap<AddressRange, Arc<Entry<R>>>;

/// Looks many ranges up in one table. Neighbours usually lie in the same entry, so that is tried first.
pub(super) struct Finder<'a, R> {
    table: &'a Table<R>,
    latest: Option<&'a Arc<Entry<R>>>,
}

impl<'a, R> Finder<'a, R> {
    pub(super) fn new(table: &'a Table<R>) -> Self {
        Self { table, latest: None }
    }

    /// The entry that covers all of `wanted`, and how far into it that starts.
    pub(super) fn find(&mut self, wanted: &AddressRange) -> Option<(&'a Arc<Entry<R>>, u64)> {
        let entry = match self.latest {
            Some(latest) if latest.range.covers(wanted) => latest,
            _ => self.search(wanted)?,
        };
        self.latest = Some(entry);
        Some((entry, wanted.address - entry.range.address))
    }

    fn search(&self, wanted: &AddressRange) -> Option<&'a Arc<Entry<R>>> {
        let first = AddressRange { address: 0, length: 0, ..*wanted };
        let last = AddressRange { length: u64::MAX, ..*wanted };
        let mut nearest_first = self.table.range(first..=last).rev().map(|(_, entry)| entry);
        nearest_first.find(|entry| entry.range.covers(wanted))
    }
}
