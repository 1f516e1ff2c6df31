//! TCP sockets.

use std::net::{IpAddr, SocketAddr};
use std::ops::{Range, RangeInclusive};
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketType, sockopt};

use super::process::{self, MAX_RANGES};
use super::socket::{FLAGS, Socket};

/// Linux has had this option since 6.15.
const TCP_RTO_MAX_MS: libc::c_int = 44;
/// The kernel's limits on the keep-alives that may go unanswered, and on the time between two retransmissions.
const MAX_PROBES: u64 = 127;
const MAX_RETRANSMISSION_INTERVAL: Duration = Duration::from_secs(120);

/// What the kernel knows about the other host.
#[derive(Clone, Copy)]
pub(crate) struct Health {
    /// The time since data or an acknowledgement last came.
    pub(crate) silence: Duration,
    /// The retransmissions and probes since the last acknowledgement.
    pub(crate) unanswered: u32,
}

/// The time between two keep-alives: a tenth of the timeout, but short enough for NATs to remember the flow.
pub(crate) fn probe_interval(timeout: Duration) -> Duration {
    let seconds = timeout.as_secs();
    Duration::from_secs((seconds / 10).clamp(1, 60).max(seconds.div_ceil(MAX_PROBES - 1)))
}

/// The address from which this host would reach `destination`, if it has a route. No packet is sent.
pub(crate) fn source_for(destination: SocketAddr) -> Option<IpAddr> {
    let socket = net::socket_with(family_of(destination), SocketType::DGRAM, FLAGS, None).ok()?;
    net::connect(&socket, &destination).ok()?;
    SocketAddr::try_from(net::getsockname(&socket).ok()?).ok().map(|address| address.ip())
}

fn family_of(address: SocketAddr) -> AddressFamily {
    if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 }
}

impl Socket {
    fn tcp(address: SocketAddr) -> Result<Self> {
        let socket = Self::open(|| net::socket_with(family_of(address), SocketType::STREAM, FLAGS, None))?;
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

    /// Listens at the first free port of a range. Port 0 is one that the system chooses.
    pub(crate) fn listen_tcp_within(ip: IpAddr, ports: RangeInclusive<u16>) -> Result<Self> {
        let mut attempts = ports.map(|port| Self::listen_tcp((ip, port).into()));
        attempts.find(|attempt| !matches!(attempt, Err(Errno::ADDRINUSE))).unwrap_or(Err(Errno::ADDRINUSE))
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

    /// The other end's address, or `None` for a Unix socket.
    pub(crate) fn peer_address(&self) -> Option<SocketAddr> {
        SocketAddr::try_from(net::getpeername(self).ok()??).ok()
    }

    pub(crate) fn peer_ip(&self) -> Option<IpAddr> {
        self.peer_address().map(|address| address.ip().to_canonical())
    }

    /// Makes an idle socket fail once the other host has been unreachable for `timeout`, which must be from 2 s to 9 h.
    pub(crate) fn keep_alive(&self, timeout: Duration) -> Result<()> {
        let interval = probe_interval(timeout);
        // An outage may begin just before the first probe, so the last one goes a whole timeout after that.
        let probes = timeout.as_secs().div_ceil(interval.as_secs()) + 1;
        sockopt::set_tcp_keepidle(self, interval)?;
        sockopt::set_tcp_keepintvl(self, interval)?;
        sockopt::set_tcp_keepcnt(self, probes as u32)?;
        // Retransmissions back off no further than this, so a socket with data in flight finds the end of an outage as
        // soon as an idle one does. The kernel gives up after 15 of them, which is longer than the timeout. Older
        // kernels refuse the option.
        let retry = (timeout / 10).clamp(Duration::from_secs(1), MAX_RETRANSMISSION_INTERVAL);
        let _ = self.set_tcp_option(TCP_RTO_MAX_MS, retry.as_millis() as libc::c_int);
        sockopt::set_socket_keepalive(self, true)
    }

    /// Makes the socket refuse more data while this many bytes are waiting to be sent. Those in flight do not count.
    pub(crate) fn limit_unsent(&self, bytes: u32) -> Result<()> {
        self.set_tcp_option(libc::TCP_NOTSENT_LOWAT, bytes as libc::c_int)
    }

    fn set_tcp_option(&self, option: libc::c_int, value: libc::c_int) -> Result<()> {
        let (descriptor, size) = (self.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
        // SAFETY: the value has that size.
        let status = unsafe {
            libc::setsockopt(descriptor, libc::IPPROTO_TCP, option, (&raw const value).cast(), size)
        };
        if status == 0 { Ok(()) } else { Err(super::last_error()) }
    }

    pub(crate) fn health(&self) -> Result<Health> {
        // SAFETY: zeros are a valid `tcp_info`.
        let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
        let (descriptor, mut size) = (self.as_fd().as_raw_fd(), size_of_val(&info) as libc::socklen_t);
        // SAFETY: the kernel writes at most `size` bytes.
        let status = unsafe {
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut size)
        };
        let silence = Duration::from_millis(info.tcpi_last_ack_recv.min(info.tcpi_last_data_recv).into());
        let unanswered = u32::from(info.tcpi_retransmits) + u32::from(info.tcpi_probes);
        if status == 0 { Ok(Health { silence, unanswered }) } else { Err(super::last_error()) }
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
