//! A list of block ids.

use std::any::Any;
use std::ops::Deref;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zerocopy::IntoBytes;

/// Somewhere other than the heap to keep ids, such as memory that a GPU can read.
pub(crate) trait IdStorage: Any + Send + Sync {
    fn ids(&self) -> &[u32];
}

enum Storage {
    Heap(Vec<u32>),
    Other(Box<dyn IdStorage>),
}

pub(crate) struct Ids {
    storage: Storage,
    highest: u32,
}

impl Ids {
    pub(crate) fn new(ids: Vec<u32>) -> Self {
        let highest = ids.iter().copied().max().unwrap_or(0);
        Self::on_heap(ids, highest)
    }

    /// Like `new`, for a caller that already knows the highest id.
    pub(crate) fn on_heap(ids: Vec<u32>, highest: u32) -> Self {
        Self { storage: Storage::Heap(ids), highest }
    }

    pub(crate) fn stored_in(storage: impl IdStorage, highest: u32) -> Self {
        Self { storage: Storage::Other(Box::new(storage)), highest }
    }

    /// The storage that was given to `stored_in`, if it was of this type.
    pub(crate) fn storage<T: IdStorage>(&self) -> Option<&T> {
        let Storage::Other(storage) = &self.storage else { return None };
        (&**storage as &dyn Any).downcast_ref()
    }

    pub(crate) fn highest(&self) -> u32 {
        self.highest
    }
}

impl Deref for Ids {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match &self.storage {
            Storage::Heap(ids) => ids,
            Storage::Other(storage) => storage.ids(),
        }
    }
}

impl AsRef<[u32]> for Ids {
    fn as_ref(&self) -> &[u32] {
        self
    }
}

/// Ids are encoded as fixed-size words. A varint for each would take longer than the GPU takes to copy its block.
impl Serialize for Ids {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_bytes())
    }
}

impl<'a> Deserialize<'a> for Ids {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        match <&[u8]>::deserialize(deserializer)?.as_chunks() {
            (words, []) => Ok(Self::new(words.iter().map(|word| u32::from_le_bytes(*word)).collect())),
            _ => Err(D::Error::custom("a list of ids ends in the middle of one")),
        }
    }
}
