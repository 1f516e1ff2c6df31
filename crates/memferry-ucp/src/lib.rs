//! `libucp.so.0`: the UCP interface of UCX 1.13 to 1.22, on memferry's public API. It has no Rust API.
//!
//! Every exported function relies on its caller keeping UCP's contract. That promise is carried by the types of its
//! arguments, in `ffi` and `abi`, which only C can make. So the functions themselves are mostly safe code.
//!
//! - `config`, `context`, `memory`, `key`, `sealed`: what belongs to a context, and what travels out of band
//! - `worker`, `progress`, `wakeup`: a worker, and its queue of things to tell the program
//! - `call`, `request`, `operation`, `posted`, `datatype`: one operation, from its parameters to its callback
//! - `endpoint`, `listener`, `flush`, `overdue`: connections
//! - `tag`, `active`, `stream`, `rma`, `gather`, `promise`, `atomic`: the operations
//! - `legacy`, `device`, `ucs`, `aliases`: older forms, what is unsupported, and what the loader needs

#[macro_use]
mod log;

mod abi;
mod active;
mod aliases;
mod atomic;
mod call;
mod config;
mod context;
mod datatype;
mod device;
mod endpoint;
mod ffi;
mod flush;
mod gather;
mod key;
mod legacy;
mod listener;
mod memory;
mod operation;
mod order;
mod overdue;
mod posted;
mod progress;
mod promise;
mod request;
mod rma;
mod sealed;
mod sockaddr;
mod status;
mod stream;
mod tag;
mod ucs;
mod wakeup;
mod worker;
