//! The boundary with C: typed arguments, statuses, logging, and the guard that stops panics.

pub(crate) mod args;
pub(crate) mod blob;
pub(crate) mod guard;
pub(crate) mod log;
pub(crate) mod sockaddr;
pub(crate) mod status;
