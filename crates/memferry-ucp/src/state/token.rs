//! The identifiers of pending operations, which the core reports back when their requests finish.

use std::num::NonZeroU64;

/// The two tables that hold pending operations. Each variant's value is its bit pattern in a token.
#[derive(Clone, Copy)]
#[repr(u32)]
pub(super) enum Table {
    Operations = 1 << 30,
    PostedReceives = 1 << 31,
}

/// A serial number in the upper half, and a table with an index into it in the lower half.
///
/// The serial number keeps a late report about a removed operation from being taken for the next one in its slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Token(NonZeroU64);

impl Token {
    #[inline(always)]
    pub(super) fn new(table: Table, index: usize, serial: u32) -> Self {
        let table = NonZeroU64::new(table as u64).expect("every table has a bit");
        Self(table | u64::from(serial) << 32 | index as u64)
    }

    /// The token's index in a table. For a token of the other table, the result is beyond any table's length.
    #[inline(always)]
    pub(super) fn index_in(self, table: Table) -> usize {
        (self.0.get() as u32 ^ table as u32) as usize
    }

    #[inline(always)]
    pub(super) fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }

    #[inline(always)]
    pub(super) fn bits(self) -> u64 {
        self.0.get()
    }
}
