//! The bytes that tell a peer how to reach a node and its registered ranges.

use pyo3::prelude::*;
use serde::{Deserialize, Serialize};

use super::table::AddressRange;
use crate::errors::raise;

const MAGIC: &[u8] = b"memferry-node";
const VERSION: u8 = 1;

/// A registered range, with its region's key.
#[derive(Serialize, Deserialize)]
pub(super) struct ListedRange<'a> {
    pub(super) range: AddressRange,
    pub(super) serial: u64,
    #[serde(with = "serde_bytes")]
    pub(super) key: &'a [u8],
}

#[derive(Serialize, Deserialize)]
pub(super) struct Metadata<'a> {
    pub(super) name: &'a str,
    /// The worker's address.
    #[serde(with = "serde_bytes")]
    pub(super) address: &'a [u8],
    /// Counts the changes to the node's table. Metadata may be loaded in any order, and the highest revision wins.
    pub(super) revision: u64,
    /// Whether `ranges` is the whole table.
    pub(super) is_complete: bool,
    pub(super) ranges: Vec<ListedRange<'a>>,
}

impl<'a> Metadata<'a> {
    /// The magic, the version, the fields and a checksum.
    pub(super) fn encode(&self) -> Vec<u8> {
        let header = [MAGIC, &[VERSION]].concat();
        let mut bytes = postcard::to_extend(self, header).expect("a vector takes any number of bytes");
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub(super) fn decode(bytes: &'a [u8]) -> PyResult<Self> {
        let Some([version, rest @ ..]) = bytes.strip_prefix(MAGIC) else {
            return Err(raise(
                "InvalidAddressError",
                "these bytes are not the metadata of a memferry stand-in",
            ));
        };
        if *version != VERSION {
            let message = format!("the metadata has version {version}, and this memferry {VERSION}");
            return Err(raise("VersionMismatchError", message));
        }
        let is_intact =
            |checksum: &[u8; 4]| crc32fast::hash(&bytes[..bytes.len() - 4]) == u32::from_le_bytes(*checksum);
        rest.split_last_chunk()
            .filter(|(_, checksum)| is_intact(checksum))
            .and_then(|(fields, _)| postcard::from_bytes(fields).ok())
            .ok_or_else(|| raise("InvalidAddressError", "the metadata is damaged or cut short"))
    }
}
