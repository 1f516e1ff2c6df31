//! Links carry small ordered messages, wake-ups and the signs of life. Bulk data goes by a mover.

mod ring;
mod shm;

pub(crate) use ring::Wake;
pub(crate) use shm::{Incoming, ShmLink};
