//! Transfers between raw addresses, which the stand-ins for NIXL and Mooncake are built on.
//!
//! Those libraries name memory by its address, where memferry names it by a region and an offset. So each side keeps a
//! table of its registered ranges, peers get a copy with the keys, and everything that is done for each block is here
//! rather than in Python.

mod block_list;
mod builder;
mod directory;
mod fault;
mod metadata;
mod node;
mod peer;
mod registry;
mod runs;
mod table;
mod transfer;

pub(crate) use block_list::BlockList;
pub(crate) use node::Node;
pub(crate) use peer::Peer;
pub(crate) use transfer::Transfer;
