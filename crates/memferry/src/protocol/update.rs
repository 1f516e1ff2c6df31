//! What an atomic does to a word.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::Result;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Operation {
    Add,
    And,
    Or,
    Xor,
    Swap,
    SwapIf(u64),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Update {
    pub(crate) operation: Operation,
    pub(crate) operand: u64,
    /// True for a 64-bit word, false for a 32-bit one.
    pub(crate) is_wide: bool,
}

impl Update {
    pub(crate) fn width(self) -> u64 {
        if self.is_wide { 8 } else { 4 }
    }

    /// The word's new value. For a 32-bit word, the caller keeps the low half.
    pub(crate) fn apply(self, word: u64) -> u64 {
        match self.operation {
            Operation::Add => word.wrapping_add(self.operand),
            Operation::And => word & self.operand,
            Operation::Or => word | self.operand,
            Operation::Xor => word ^ self.operand,
            Operation::SwapIf(expected) if word != expected => word,
            Operation::Swap | Operation::SwapIf(_) => self.operand,
        }
    }

    pub(crate) fn check_alignment(self, address: u64) -> Result<()> {
        let width = self.width();
        match address % width {
            0 => Ok(()),
            excess => Err(Error::invalid(format!(
                "an atomic on {width} bytes needs a word at a multiple of {width} in its owner's memory, and this one is {excess} past that"
            ))),
        }
    }
}
