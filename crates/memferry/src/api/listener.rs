//! Listening at a `host:port`, and connecting to one.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::error::Result;
use crate::logging;
use crate::peer_id::PeerId;
use crate::runtime::Runtime;
use crate::sys::process::with_signals_blocked;
use crate::{Error, ErrorKind};

/// A port at which workers that have the token can [connect](crate::Worker::connect). Each connection is reported as an
/// [`Event::Joined`](crate::Event::Joined). Dropping the listener closes the port, but not those connections.
#[must_use = "dropping it closes the port"]
pub struct Listener {
    runtime: Arc<Runtime>,
    id: u64,
    address: SocketAddr,
}

impl Listener {
    pub(crate) fn open(runtime: &Arc<Runtime>, name: &str) -> Result<Self> {
        let name = host_and_port(name.as_bytes())
            .ok_or_else(|| not_host_and_port(name.as_bytes(), "a host:port"))?;
        let addresses = resolve(name, ErrorKind::InvalidAddress)?;
        let (id, address) = runtime.lock()?.listen(name, &addresses)?;
        Ok(Self { runtime: runtime.clone(), id, address })
    }

    /// The listening address. If port 0 was asked for, this has the port that the system chose.
    pub fn local_address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.runtime.clean_up(|engine| engine.peers.stop_listening(self.id));
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

/// The trimmed text, if the bytes have the form `host:port`.
pub(crate) fn host_and_port(bytes: &[u8]) -> Option<&str> {
    let text = std::str::from_utf8(bytes).ok()?.trim();
    let (host, port) = text.rsplit_once(':')?;
    let is_name =
        !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    ((is_name && port.parse::<u16>().is_ok()) || text.parse::<SocketAddr>().is_ok()).then_some(text)
}

/// The error for bytes that are no `host:port`. It never quotes them, because they may be a token, or an address or
/// key in some other encoding.
pub(crate) fn not_host_and_port(bytes: &[u8], expected: &str) -> Error {
    let subject = match std::str::from_utf8(bytes) {
        Ok(text) => format!("this text of {} characters is", text.chars().count()),
        Err(_) => format!("these {} bytes are", bytes.len()),
    };
    Error::new(
        ErrorKind::InvalidAddress,
        format!("{subject} not {expected}, such as node7:7000 or [::1]:7000"),
    )
}

fn resolve(name: &str, kind: ErrorKind) -> Result<Vec<SocketAddr>> {
    let addresses = name.to_socket_addrs().map(Iterator::collect);
    addresses.map_err(|cause| Error::new(kind, format!("cannot find the host of {name}: {cause}")))
}

/// Starts connecting to a `host:port`. Resolving a host name blocks, so it runs on a thread of its own.
pub(super) fn connect(runtime: &Arc<Runtime>, name: &str) -> Result<PeerId> {
    let endpoint = runtime.lock()?.connect_to_listener(name)?;
    if let Ok(address) = name.parse() {
        return runtime.lock()?.handle_resolved(endpoint, Ok(vec![address])).map(|()| endpoint);
    }
    const THREAD_NAME: &str = "memferry-lookup";
    let thread = std::thread::Builder::new().name(THREAD_NAME.into());
    let name = name.to_owned();
    let weak_runtime = Arc::downgrade(runtime);
    let look_up = move || {
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let addresses = resolve(&name, ErrorKind::Unreachable);
            // An error can be ignored here, because the endpoint's requests report it.
            if let Some(runtime) = weak_runtime.upgrade() {
                let _ = runtime.lock_for_service().handle_resolved(endpoint, addresses);
            }
        }));
        if let Err(panic) = outcome {
            logging::report_panic(THREAD_NAME, panic);
            if let Some(runtime) = weak_runtime.upgrade() {
                runtime.lock_for_service().fail("the lookup of a host name");
            }
        }
    };
    match with_signals_blocked(|| thread.spawn(look_up)) {
        Ok(_) => Ok(endpoint),
        Err(cause) => runtime
            .lock()?
            .handle_resolved(endpoint, Err(Error::system("start a thread", cause)))
            .map(|()| endpoint),
    }
}
