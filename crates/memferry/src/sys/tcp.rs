//! TCP sockets.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use super::process::{self, MAX_RANGES};
use super::socket::{FLAGS, Socket};

impl Socket {
    fn tcp(address: SocketAddr) -> Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = Self::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))?;
        // Sockets that a listener accepts inherit this option.
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(socket)
    }

    /// Listens at an address. The unspecified IPv6 address accepts IPv4 callers too.
    pub(crate) fn listen_tcp(address: SocketAddr) -> Result<Self> {
        let socket = Self::tcp(address)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // A restarted listener needs `SO_REUSEADDR` on both its old and its new socket. With port 0 it is set only
        // after the bind, or two sockets could get the same port.
        sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(socket)
    }

    /// Starts connecting. Sends fail with `AGAIN` until the connection is made, or with the cause once it has failed.
    pub(crate) fn dial_tcp(address: SocketAddr) -> Result<Self> {
        let socket = Self::tcp(address)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => Ok(socket),
            Err(cause) => Err(cause),
        }
    }

    pub(crate) fn local_address(&self) -> Result<SocketAddr> {
        net::getsockname(self)?.try_into()
    }

    /// The other end's IP address, or `None` for a Unix socket.
    pub(crate) fn peer_ip(&self) -> Option<IpAddr> {
        SocketAddr::try_from(net::getpeername(self).ok()??).ok().map(|address| address.ip().to_canonical())
    }

    /// Makes an idle socket fail once the other host has been silent for `timeout`, which must be from 2 s to 9 h.
    pub(crate) fn keep_alive(&self, timeout: Duration) -> Result<()> {
        // The socket idles for the first half of the timeout, and sends probes during the second.
        let interval = (timeout.as_secs() / 10).max(1);
        let probes = timeout.as_secs() / 2 / interval;
        sockopt::set_tcp_keepidle(self, Duration::from_secs(timeout.as_secs() - probes * interval))?;
        sockopt::set_tcp_keepintvl(self, Duration::from_secs(interval))?;
        sockopt::set_tcp_keepcnt(self, probes as u32)?;
        sockopt::set_socket_keepalive(self, true)
    }

    /// The bytes that were written and that the other host has not acknowledged.
    pub(crate) fn unacknowledged(&self) -> usize {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request, which is also `SIOCOUTQ`, writes an int.
        unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
        bytes as usize
    }

    #[inline]
    pub(crate) fn write(&self, bytes: &[u8]) -> Result<usize> {
        retry_on_intr(|| net::send(self, bytes, SendFlags::NOSIGNAL))
    }

    /// Returns the number of bytes read. 0 is the end of the stream.
    #[inline]
    pub(crate) fn read(&self, buffer: &mut [u8]) -> Result<usize> {
        retry_on_intr(|| net::recv(self, &mut *buffer, RecvFlags::empty())).map(|(length, _)| length)
    }

    /// Sends from these ranges, or receives into them, as far as the socket allows. Returns the number of bytes moved.
    ///
    /// # Safety
    ///
    /// Ranges that are received into must be free to be written.
    pub(crate) unsafe fn transfer<'a>(
        &self,
        sends: bool,
        ranges: impl Iterator<Item = &'a Range<u64>>,
    ) -> Result<u64> {
        let mut list: Vec<_> = ranges
            .take(MAX_RANGES)
            .map(|range| process::range(range.start, range.end - range.start))
            .collect();
        // SAFETY: zeros are a valid header, the list has that length, and the kernel checks the ranges, for which
        // the caller vouches.
        retry_on_intr(|| unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (list.as_mut_ptr(), list.len() as _);
            let moved = match sends {
                true => libc::sendmsg(self.as_fd().as_raw_fd(), &header, libc::MSG_NOSIGNAL),
                false => libc::recvmsg(self.as_fd().as_raw_fd(), &mut header, 0),
            };
            u64::try_from(moved).map_err(|_| super::last_error())
        })
    }
}
