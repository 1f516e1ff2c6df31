//! `libmemferry_hooks.so`, which `memferry run --hooks` preloads to observe a program's CUDA allocations.
//!
//! A program reaches the driver by linking to it, by `dlsym` or by `cuGetProcAddress`. A CUDA runtime, static
//! or not, uses the last two. This library interposes on all three and returns wrappers. No machine code is
//! patched.

#![allow(non_snake_case, reason = "the driver's names")]

mod events;
mod lookup;
mod wrappers;
