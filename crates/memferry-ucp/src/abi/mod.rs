//! The layouts and constants of UCP, under their C names. `tests/layouts.rs` checks them against UCX's headers.

#![allow(non_camel_case_types, dead_code, reason = "it mirrors C, and the test of layouts uses all of it")]

mod constants;
pub(crate) mod declare;
mod fields;
mod structs;

pub(crate) use self::constants::*;
#[allow(unused_imports, reason = "the test of layouts includes this module, and reads no struct")]
pub(crate) use self::fields::{Field, Fields};
pub(crate) use self::structs::*;
