//! How operations fail.

use std::fmt;
use std::sync::Arc;

/// The cause of an [`Error`], for programs to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a setting makes no sense, or is past a stated limit.
    InvalidArgument,
    /// The bytes are not a worker's address, or were damaged.
    InvalidAddress,
    /// The bytes are not a key, were damaged, or are the key of another worker's region.
    InvalidKey,
    /// The address, key or peer comes from a memferry with another wire format.
    VersionMismatch,
    /// No worker answers at the address: it has exited, no route leads there, or time ran out.
    Unreachable,
    /// A block or span lies outside its buffer.
    OutOfBounds,
    /// The region or buffer may not be read, or may not be written; or a listener has another token.
    AccessDenied,
    /// The region was revoked, so its key is stale.
    Revoked,
    /// The message is longer than the receive buffer. It is consumed, and the buffer is unchanged.
    Truncated,
    /// The request was cancelled.
    Cancelled,
    /// A CUDA stream that waited for the request timed out, and resumed before the request had finished.
    TimedOut,
    /// The connection or the worker was closed, by either side, or was inherited through `fork`.
    Closed,
    /// The peer's process died, or the network to it broke.
    PeerLost,
    /// A raw pointer does not point to as much memory as was claimed.
    BadPointer,
    /// The peer broke the protocol, and the connection was closed.
    Protocol,
    /// In [strict](crate::WorkerBuilder::strict) mode, only a slow path was left.
    SlowPath,
    /// The CUDA driver is missing or reported an error.
    Cuda,
    /// A system call failed.
    System,
    /// A block's [checksum](crate::Checksums) is not the expected one, or differs between the two ends.
    ChecksumMismatch,
}

/// A failure: its [kind](Self::kind), and a message that names the cause.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
    truncated: Option<(u64, u64)>,
    /// The peer has reported the error, so its cause lies there.
    is_from_peer: bool,
    /// The message already ends with the peer that it concerns.
    names_peer: bool,
}

impl Details {
    fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message, truncated: None, is_from_peer: false, names_peer: false }
    }
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details::new(kind, message.into())))
    }

    #[cold]
    pub(crate) fn truncation(tag: u64, length: u64, room: u64) -> Self {
        let message =
            format!("the message with tag {tag} has {length} bytes, but the receive buffer only {room}");
        Self(Arc::new(Details {
            truncated: Some((tag, length)),
            ..Details::new(ErrorKind::Truncated, message)
        }))
    }

    pub(crate) fn reported_by_peer(kind: ErrorKind, message: &str) -> Self {
        let message = format!("the peer reports: {message}");
        Self(Arc::new(Details { is_from_peer: true, ..Details::new(kind, message) }))
    }

    /// False if the cause lies in this process alone, so that naming a peer would mislead.
    pub(crate) fn concerns_peer(&self) -> bool {
        use ErrorKind::{BadPointer, Cancelled, Cuda, InvalidArgument, System, TimedOut};
        self.0.is_from_peer
            || !matches!(self.kind(), BadPointer | Cancelled | Cuda | InvalidArgument | System | TimedOut)
    }

    /// Ends the message with the peer that it concerns, unless it names one already.
    pub(crate) fn naming_peer(self, peer: impl fmt::Display) -> Self {
        if self.0.names_peer {
            return self;
        }
        Self(Arc::new(Details { message: format!("{self} [peer {peer}]"), names_peer: true, ..*self.0 }))
    }

    pub(crate) fn system(doing: &str, cause: impl Into<std::io::Error>) -> Self {
        Self::new(ErrorKind::System, format!("cannot {doing}: {}", cause.into()))
    }

    pub(crate) fn protocol(violation: &str) -> Self {
        Self::new(ErrorKind::Protocol, format!("the peer broke the protocol: {violation}"))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn slow_path(explanation: &str) -> Self {
        Self::new(ErrorKind::SlowPath, format!("strict mode refuses a slow path: {explanation}"))
    }

    pub(crate) fn no_such_part(side: &str, part: u64, count: usize) -> Self {
        Self::new(ErrorKind::OutOfBounds, format!("the {side} region has no part {part}: it has {count}"))
    }

    pub(crate) fn worker_dropped() -> Self {
        Self::new(ErrorKind::Closed, "the worker was dropped or closed")
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorKind::Cancelled, "the request was cancelled")
    }

    /// The cause, for programs to act on.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The tag and the length of the message that was [too long](ErrorKind::Truncated).
    pub fn truncated(&self) -> Option<(u64, u64)> {
        self.0.truncated
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// An error, and the buffer that the failed operation gives back. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failure<B = ()> {
    /// What went wrong.
    pub error: Error,
    /// The operation's buffer, which nothing touches any more. A destination may have been partly written.
    pub buffer: B,
}

impl<B> Failure<B> {
    /// The kind of the error.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind()
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failure<B> {}
