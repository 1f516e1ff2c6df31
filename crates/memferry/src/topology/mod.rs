//! Where this process is: its host, its network interfaces and its RDMA ports.

mod host;
mod interfaces;
pub(crate) mod rdma;

pub(crate) use host::{host_id, own_site};
pub(crate) use interfaces::{Interface, interfaces, order_routes, parallel_routes, usable};
