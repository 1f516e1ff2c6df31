//! `libmemferry_hooks.so`, which `memferry run --hooks` preloads to hear of a program's CUDA allocations.
//!
//! A program reaches the driver by linking to it, by `dlsym` or by `cuGetProcAddress`, and a CUDA runtime, static
//! or not, by the last two. We define all three, and hand out wrappers. No machine code is patched.

#![allow(non_snake_case, reason = "the driver's names")]

mod events;
mod lookup;
mod wrappers;
