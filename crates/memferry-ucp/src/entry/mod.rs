//! The functions that the library exports, grouped as in UCP's headers. Their contracts are those of `ucp.h`, so the
//! comments here give only what is particular to memferry.

mod active;
mod aliases;
mod atomic;
mod compat;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod listener;
mod locked;
mod memory;
mod request;
mod rma;
mod scatter_gather;
mod stream;
mod tag;
mod ucs;
mod worker;
