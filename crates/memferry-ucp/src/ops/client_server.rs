//! Listeners, and the handshake by which a client is accepted.
//!
//! The core admits a client at once, but in UCP the server's program decides. So the client sends `Hello` and holds its
//! operations until it gets one of three answers:
//!
//! - `Accepted`, if the program made an endpoint on the listener's worker.
//! - `Rejected`.
//! - `Redirect`, if the program made the endpoint on another worker. A connection cannot move between core workers, so
//!   that worker opens a port. The client connects there and sends `Arrived` with the cookie that it was given.

use std::ffi::c_uint;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::rc::Rc;

use memferry::{Endpoint, ErrorKind};
use rustix::rand::{GetRandomFlags, getrandom};

use super::control::{self, Control, Handshake, Hello};
use super::{connection, submit};
use crate::abi::*;
use crate::ffi::args::Handle;
use crate::ffi::sockaddr;
use crate::ffi::status::{Result, Status};
use crate::state::ep::{Ep, Origin, SocketAddresses};
use crate::state::link::Link;
use crate::state::listeners::{Cookie, ListenerHandler, Redirect};
use crate::state::tasks::Task;
use crate::state::wakeup::RECHECK_INTERVAL;
use crate::state::work::Work;
use crate::state::worker::Worker;

fn send_control(connection: &Endpoint, message: Handshake) -> Work {
    control::send(connection, &Control::Handshake(message))
}

fn send_rejection(connection: &Endpoint) {
    drop(send_control(connection, Handshake::Rejected));
    drop(connection.close());
}

/// A `ucp_conn_request_h`. The program owns it until it accepts or rejects it.
pub(crate) struct ConnRequest {
    /// The listener's worker. It is only compared and never followed, because another thread may own that worker.
    worker: Pointer,
    connection: Endpoint,
    listener_ip: IpAddr,
    hello: Hello,
}

impl ConnRequest {
    pub(crate) fn client_address(&self) -> SocketAddr {
        self.hello.client
    }

    pub(crate) fn client_id(&self) -> Option<u64> {
        self.hello.client_id
    }

    /// Rejects the client. This needs no worker's lock.
    pub(crate) fn reject(self) {
        send_rejection(&self.connection);
    }
}

/// Opens a listener, and returns the pointer by which the program knows it.
pub(crate) fn listen(worker: &Worker, address: SocketAddr, handler: ListenerHandler) -> Result<Pointer> {
    let listener = worker.core().listen(&address.to_string()).map_err(|error| {
        // Programs try ports until one is free, and expect `BUSY` for a taken one. The core's error does not tell a
        // taken port from other failures.
        let is_taken = error.kind() == ErrorKind::System
            && TcpListener::bind(address).is_err_and(|cause| cause.kind() == std::io::ErrorKind::AddrInUse);
        if is_taken { Status(UCS_ERR_BUSY) } else { error.into() }
    })?;
    Ok(worker.add_listener(listener, handler))
}

/// Makes a client's endpoint, which holds its operations until the server accepts it.
pub(crate) fn connect(
    worker: &Worker,
    server: SocketAddr,
    sends_client_id: bool,
    handles_errors: bool,
) -> Result<Rc<Ep>> {
    let (client, _port) = sockaddr::source_towards(server);
    let origin = Origin::Socket { addresses: SocketAddresses { local: client, remote: server }, _port };
    let connection = match worker.core().connect(server.to_string()).map_err(Status::from) {
        // Programs expect a refusal through the error handler, however soon it comes.
        Err(Status(UCS_ERR_UNREACHABLE)) => {
            let status = Status(UCS_ERR_NOT_CONNECTED);
            let ep = worker.add_ep(Link::failed(status), origin);
            submit::queue(worker, Task::FailEp(ep.clone(), status));
            return Ok(ep);
        }
        connection => connection?,
    };
    let client_id = sends_client_id.then_some(worker.client_id());
    let hello = Handshake::Hello(Hello { client, server, client_id, handles_errors });
    connection::check_connected(worker, &connection, send_control(&connection, hello));
    Ok(worker.add_ep(Link::awaiting_accept(connection), origin))
}

/// Accepts a client on a worker, which need not be the listener's, and makes the server's endpoint.
pub(crate) fn accept(worker: &Worker, request: ConnRequest) -> Result<Rc<Ep>> {
    let ConnRequest { connection, listener_ip, hello, .. } = request;
    let add_ep = |link| {
        let addresses = SocketAddresses { local: hello.server, remote: hello.client };
        let ep = worker.add_ep(link, Origin::Socket { addresses, _port: None });
        // The server's endpoint takes the client's mode.
        if hello.handles_errors {
            ep.enable_error_handling();
        }
        ep
    };
    if request.worker == worker.handle() {
        connection::check_connected(worker, &connection, send_control(&connection, Handshake::Accepted));
        return Ok(add_ep(Link::up(connection)));
    }

    let (port, cookie) =
        open_redirect_port(worker, listener_ip).inspect_err(|_| send_rejection(&connection))?;
    drop(send_control(&connection, Handshake::Redirect { port: port.local_address().port(), cookie }));
    let disconnect_probe = connection.read(vec![0u8]);
    let ep = add_ep(Link::awaiting_accept(connection));
    worker.listeners.add_redirect(Redirect { cookie, ep: ep.clone(), disconnect_probe, _port: port });
    worker.wakeup.wake_after(RECHECK_INTERVAL);
    Ok(ep)
}

fn open_redirect_port(worker: &Worker, ip: IpAddr) -> Result<(memferry::Listener, Cookie)> {
    let mut cookie = Cookie::default();
    getrandom(&mut cookie, GetRandomFlags::empty())?;
    Ok((worker.core().listen(&SocketAddr::new(ip, 0).to_string())?, cookie))
}

/// Handles a message of the handshake. An answer that no endpoint waits for is ignored.
pub(super) fn handle_handshake(worker: &Worker, sender: &Endpoint, message: Handshake) {
    let waiting = worker.eps.first_on(sender).filter(|ep| !ep.link.is_up());
    match (message, waiting) {
        (Handshake::Hello(hello), _) => handle_hello(worker, sender, hello),
        (Handshake::Accepted, Some(ep)) => connection::release_held(worker, &ep, Ok(sender.clone())),
        (Handshake::Rejected, Some(_)) => {
            connection::fail_connection(worker, sender, Status(UCS_ERR_REJECTED))
        }
        (Handshake::Redirect { port, cookie }, Some(ep)) => {
            follow_redirect(worker, &ep, sender, port, cookie)
        }
        (Handshake::Arrived { cookie }, _) => handle_arrival(worker, sender, cookie),
        _ => {}
    }
}

/// Tells the program of a new client, through the handler of the listener that the client connected to.
fn handle_hello(worker: &Worker, client: &Endpoint, hello: Hello) {
    let Some(listener) = worker.listeners.find(hello.server) else { return send_rejection(client) };
    let request = ConnRequest {
        worker: worker.handle(),
        connection: client.clone(),
        listener_ip: listener.address().ip(),
        hello,
    };
    match listener.handler() {
        ListenerHandler::Request(ucp_listener_conn_handler_t { cb: Some(callback), arg }) => {
            // SAFETY: the program registered this handler with this argument, and it takes over the boxed request.
            unsafe { callback(Handle::boxed(request).pointer(), arg) }
        }
        ListenerHandler::Accept(ucp_listener_accept_handler_t { cb: Some(callback), arg }) => {
            if let Ok(ep) = accept(worker, request) {
                // SAFETY: the program registered this handler with this argument, and the endpoint is open.
                unsafe { callback(ep.handle(), arg) }
            }
        }
        _ => request.reject(),
    }
}

/// Moves a client's endpoint from its first connection to the port that the server named.
fn follow_redirect(worker: &Worker, ep: &Ep, first: &Endpoint, port: u16, cookie: Cookie) {
    let Some(SocketAddresses { remote: mut server, .. }) = ep.socket_addresses() else { return };
    server.set_port(port);
    match worker.core().connect(server.to_string()) {
        Ok(second) => {
            connection::check_connected(
                worker,
                &second,
                send_control(&second, Handshake::Arrived { cookie }),
            );
            connection::release_held(worker, ep, Ok(second));
        }
        Err(error) => {
            drop(first.close());
            connection::fail_connection(worker, first, error.into());
        }
    }
}

/// Moves the server's endpoint to the connection on which its redirected client has arrived.
fn handle_arrival(worker: &Worker, second: &Endpoint, cookie: Cookie) {
    if let Some(ep) = worker.listeners.take_redirect(cookie)
        && let Some(first) = ep.link.connection()
    {
        drop(first.close());
        connection::release_held(worker, &ep, Ok(second.clone()));
    } else {
        drop(second.close());
    }
}

/// Fails the endpoints whose redirected clients left before they arrived, and returns how many there were.
///
/// The first connection belongs to the listener's worker, so this worker gets no event when it ends.
#[inline]
pub(super) fn fail_abandoned_redirects(worker: &Worker) -> c_uint {
    // A queued task may be the client's arrival.
    if !worker.listeners.has_redirects() || worker.tasks.has_message(control::CONTROL_ID) {
        return 0;
    }
    let mut count = 0;
    for first in worker.listeners.take_abandoned_redirects().iter().filter_map(|ep| ep.link.connection()) {
        connection::fail_connection(worker, &first, Status(UCS_ERR_CONNECTION_RESET));
        count += 1;
    }
    count
}
