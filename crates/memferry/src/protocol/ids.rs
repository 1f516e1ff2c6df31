//! A list of block ids.

use std::any::Any;
use std::ops::Deref;
use std::sync::Arc;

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
    /// The CPU cannot read these. `highest_at` is the index of the highest one.
    OnGpu {
        snapshot: Arc<dyn Any + Send + Sync>,
        length: usize,
        highest_at: usize,
    },
}

/// A list of block ids, with the highest of them. It dereferences to the ids, or to an empty slice if they are on a
/// GPU.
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

    /// Ids in GPU memory. The highest counts as 0, until `with_highest` says otherwise.
    pub(crate) fn on_gpu(snapshot: Arc<dyn Any + Send + Sync>, length: usize) -> Self {
        Self { storage: Storage::OnGpu { snapshot, length, highest_at: 0 }, highest: 0 }
    }

    /// The same ids, for a caller that has learnt the highest one and its index.
    pub(crate) fn with_highest(&self, highest: u32, highest_at: usize) -> Self {
        let Storage::OnGpu { snapshot, length, .. } = &self.storage else { return Self::new(self.to_vec()) };
        Self { storage: Storage::OnGpu { snapshot: snapshot.clone(), length: *length, highest_at }, highest }
    }

    /// The snapshot that was given to `on_gpu`, if it was of this type.
    pub(crate) fn snapshot<T: Any>(&self) -> Option<&T> {
        if let Storage::OnGpu { snapshot, .. } = &self.storage { snapshot.downcast_ref() } else { None }
    }

    #[inline]
    pub(crate) fn is_on_gpu(&self) -> bool {
        matches!(self.storage, Storage::OnGpu { .. })
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        if let Storage::OnGpu { length, .. } = self.storage { length } else { self.deref().len() }
    }

    pub(crate) fn highest(&self) -> u32 {
        self.highest
    }

    pub(crate) fn index_of_highest(&self) -> usize {
        match self.storage {
            Storage::OnGpu { highest_at, .. } => highest_at,
            _ => self.iter().position(|&id| id == self.highest).unwrap_or_default(),
        }
    }
}

impl Deref for Ids {
    type Target = [u32];

    fn deref(&self) -> &[u32] {
        match &self.storage {
            Storage::Heap(ids) => ids,
            Storage::Other(storage) => storage.ids(),
            Storage::OnGpu { .. } => &[],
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
