//! The byte stream beneath a network link: a TCP socket or an RDMA channel.

use rustix::io::Errno;

use crate::sys::socket::Socket;

/// An ordered, reliable stream of bytes each way. No call blocks: each fails with `AGAIN` instead.
pub(crate) trait ByteChannel {
    /// Writes at least one of the bytes, and returns how many it wrote.
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Errno>;

    /// Returns how many bytes it read. 0 is the end of the stream.
    fn read(&mut self, into: &mut [u8]) -> Result<usize, Errno>;

    /// The bytes that were written and that the other host has not acknowledged.
    fn undelivered(&self) -> usize;
}

impl ByteChannel for Socket {
    fn write(&mut self, bytes: &[u8]) -> Result<usize, Errno> {
        Socket::write(self, bytes)
    }

    fn read(&mut self, into: &mut [u8]) -> Result<usize, Errno> {
        Socket::read(self, into)
    }

    fn undelivered(&self) -> usize {
        self.unacknowledged()
    }
}

#[cfg(test)]
mod suite;
