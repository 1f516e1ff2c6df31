//! Copies that go element by element: casts between floating-point types, and transpositions.
//!
//! Their length is counted in *wire bytes*, as if every element had the narrower of its two types, because that is the
//! type in which staging slots and networks carry them.

use serde::{Deserialize, Serialize};

use super::shape::{Run, Side};
use crate::error::{Error, Result};

/// A variant's position is its code on the wire, so a new one goes last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Element {
    /// These four are copied as they are.
    Bits8,
    Bits16,
    Bits32,
    Bits64,
    F16,
    Bf16,
    F32,
}

impl Element {
    /// The element that is copied as it is and has this many bytes, if there is one.
    pub(crate) fn opaque(size: u64) -> Option<Self> {
        [Self::Bits8, Self::Bits16, Self::Bits32, Self::Bits64]
            .into_iter()
            .find(|element| element.size() == size)
    }

    pub(crate) fn size(self) -> u64 {
        match self {
            Self::Bits8 => 1,
            Self::Bits16 | Self::F16 | Self::Bf16 => 2,
            Self::Bits32 | Self::F32 => 4,
            Self::Bits64 => 8,
        }
    }

    fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32)
    }
}

/// How the elements of a row lie on one side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Elements {
    pub(crate) kind: Element,
    /// The bytes from one element to the next.
    pub(crate) step: u64,
}

impl Elements {
    pub(crate) fn contiguous(kind: Element) -> Self {
        Self { kind, step: kind.size() }
    }
}

/// Equal matrices, each of which starts at its own pair of offsets.
#[derive(Serialize, Deserialize)]
pub(crate) struct Matrices {
    pub(crate) origins: Vec<[u64; 2]>,
    pub(crate) rows: u64,
    pub(crate) columns: u64,
    pub(crate) row_strides: [u64; 2],
    pub(crate) elements: [Elements; 2],
}

impl Matrices {
    /// The narrower type. Whichever it is, each element is rounded at most once on its way.
    pub(crate) fn wire_element(&self) -> Element {
        let [initiator, target] = self.elements.map(|elements| elements.kind);
        if initiator.size() <= target.size() { initiator } else { target }
    }

    /// The wire bytes of one row.
    pub(crate) fn row_bytes(&self) -> u64 {
        self.columns.saturating_mul(self.wire_element().size())
    }

    /// The rows of all matrices.
    pub(crate) fn row_count(&self) -> u64 {
        self.rows.saturating_mul(self.origins.len() as u64)
    }

    /// Describes each matrix as a single row, if on this side each row starts where the previous one ends. The other
    /// side's offsets in the result mean nothing.
    pub(crate) fn with_rows_joined(&self, side: Side) -> Option<Self> {
        let row_length = self.columns.checked_mul(side.of(&self.elements).step)?;
        let columns = self.columns.checked_mul(self.rows)?;
        (self.rows > 1 && *side.of(&self.row_strides) == row_length).then(|| {
            let mut elements = self.elements;
            // With no step, no offset of the other side can overflow.
            elements[side.other() as usize].step = 0;
            Self { origins: self.origins.clone(), rows: 1, columns, row_strides: [0; 2], elements }
        })
    }

    /// Checks that the types can be paired, and that every element is aligned if the buffers are.
    pub(super) fn validate(&self) -> Result<()> {
        let [initiator, target] = self.elements.map(|elements| elements.kind);
        if initiator != target && !(initiator.is_float() && target.is_float()) {
            return Err(Error::invalid("only floating-point types can be cast"));
        }
        for (side, Elements { kind, step }) in self.elements.into_iter().enumerate() {
            let origins = self.origins.iter().map(|origin| origin[side]);
            if !origins.chain([step, self.row_strides[side]]).all(|bytes| bytes.is_multiple_of(kind.size())) {
                let size = kind.size();
                return Err(Error::invalid(format!(
                    "the offset and strides of a tensor must be multiples of its elements' {size} bytes"
                )));
            }
        }
        Ok(())
    }

    /// How long one side's buffer must be, if the matrices are not empty. An overflow gives `u64::MAX`.
    pub(super) fn end(&self, side: Side) -> u64 {
        let Elements { kind, step } = *side.of(&self.elements);
        let last_origin = self.origins.iter().map(|origin| *side.of(origin)).max().unwrap_or(0);
        let last_row = (self.rows - 1).saturating_mul(*side.of(&self.row_strides));
        [last_row, (self.columns - 1).saturating_mul(step), kind.size()]
            .into_iter()
            .fold(last_origin, u64::saturating_add)
    }

    /// The rest of a row, from one of its wire bytes on. Rows are counted through all matrices.
    pub(super) fn run_at(&self, row: u64, byte: u64) -> Option<Run> {
        let origin = self.origins.get((row / self.rows) as usize)?;
        let column = byte / self.wire_element().size();
        let offset = |side: usize| {
            origin[side] + row % self.rows * self.row_strides[side] + column * self.elements[side].step
        };
        Some(Run { offsets: [0, 1].map(offset), length: self.row_bytes() - byte })
    }
}
