//! Listeners, and the conversation by which a caller is accepted.
//!
//! The core admits a caller at once. It then says hello, and holds its operations back until the program has answered.
//! If that accepts it on another worker, the caller is sent on to a port which that one opens for it.

use std::cell::RefCell;
use std::ffi::c_uint;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use memferry::{Done, Endpoint, ErrorKind, Memory, Message};
use serde::{Deserialize, Serialize};

use crate::abi::*;
use crate::datatype::Data;
use crate::endpoint::{Ep, Link};
use crate::ffi::{Handle, Out, quietly, status_of};
use crate::operation::Work;
use crate::progress::Task;
use crate::sockaddr;
use crate::status::{Result, Status};
use crate::wakeup::LOOK_INTERVAL;
use crate::worker::Worker;

/// The id of our own active messages. No id of the program's maps to it.
pub(crate) const CONTROL: u64 = u64::MAX;

type Ticket = [u8; 16];

#[derive(Serialize, Deserialize)]
enum Control {
    /// The addresses are the caller's and the listener's, as the caller sees them.
    Hello {
        sockets: [SocketAddr; 2],
        client_id: Option<u64>,
    },
    Accepted,
    Rejected,
    GoTo {
        port: u16,
        ticket: Ticket,
    },
    Arrived {
        ticket: Ticket,
    },
}

fn say(endpoint: &Endpoint, control: &Control) -> Work {
    let header = postcard::to_stdvec(control).unwrap_or_default();
    Work::Send(endpoint.send_active(Data::Programs(Memory::host(std::ptr::null(), 0)), CONTROL, &header))
}

fn reject(endpoint: &Endpoint) {
    drop((say(endpoint, &Control::Rejected), endpoint.close()));
}

enum Handler {
    /// It is given an endpoint.
    Accept(ucp_listener_accept_handler_t),
    /// It is given a caller.
    Decide(ucp_listener_conn_handler_t),
}

struct Listener {
    worker: Handle<Worker>,
    core: memferry::Listener,
    handler: Handler,
}

/// A connection request. It is the program's until that accepts or rejects it.
pub(crate) struct Caller {
    /// Only ever compared.
    worker: Pointer,
    endpoint: Endpoint,
    listening_at: IpAddr,
    /// Ours, and the caller's.
    sockets: [SocketAddr; 2],
    client_id: Option<u64>,
}

/// A caller that another worker's listener has sent on to this one.
struct Expected {
    ticket: Ticket,
    ep: Rc<Ep>,
    /// It finishes when the first connection ends.
    vigil: memferry::Request<Done<Vec<u8>>>,
    _port: memferry::Listener,
}

#[derive(Default)]
pub(crate) struct Listeners {
    open: RefCell<Vec<Rc<Listener>>>,
    expected: RefCell<Vec<Expected>>,
}

impl Listeners {
    /// A forwarded port hides which one was called, unless there is only one.
    fn at(&self, called: SocketAddr) -> Option<Rc<Listener>> {
        let open = self.open.borrow();
        let likeness = |listener: &&Rc<Listener>| {
            let address = listener.core.local_address();
            (address.port() == called.port(), address.ip() == called.ip())
        };
        open.iter().max_by_key(likeness).filter(|best| likeness(best).0 || open.len() == 1).cloned()
    }
}

pub(crate) fn call(worker: Handle<Worker>, server: SocketAddr, sends_id: bool) -> Result<Rc<Ep>> {
    worker.member.note_reachable();
    let (endpoint, sockets) =
        (worker.core().connect(server.to_string()), [sockaddr::source_towards(server), server]);
    let endpoint = match endpoint.map_err(Status::from) {
        // Programs expect a refusal through the error callback, however soon it comes.
        Err(Status(UCS_ERR_UNREACHABLE)) => {
            let status = Status(UCS_ERR_NOT_CONNECTED);
            let ep = Ep::new(worker, Link::Never(status), Some(sockets));
            worker.queue(Task::Fail(ep.clone(), status));
            return Ok(ep);
        }
        endpoint => endpoint?,
    };
    let hello = Control::Hello { sockets, client_id: sends_id.then_some(worker.client_id) };
    worker.watch_connecting(&endpoint, say(&endpoint, &hello));
    Ok(Ep::new(worker, Link::Waiting(endpoint, Vec::new()), Some(sockets)))
}

/// # Safety
///
/// The caller must not have been accepted or rejected.
pub(crate) unsafe fn accept(worker: Handle<Worker>, caller: Handle<Caller>) -> Result<Rc<Ep>> {
    // SAFETY: it is still boxed.
    let caller =
        unsafe { caller.into_box() }.ok_or_else(|| Status::invalid("the connection request is null"))?;
    let Caller { endpoint, sockets, .. } = *caller;
    worker.member.note_reachable();
    if caller.worker == worker.pointer() {
        worker.watch_connecting(&endpoint, say(&endpoint, &Control::Accepted));
        return Ok(Ep::new(worker, Link::Up(endpoint), Some(sockets)));
    }
    let mut ticket = Ticket::default();
    let port =
        rustix::rand::getrandom(&mut ticket, rustix::rand::GetRandomFlags::empty()).map_err(Status::from);
    let port =
        port.and_then(|_| Ok(worker.core().listen(&SocketAddr::new(caller.listening_at, 0).to_string())?));
    let port = port.inspect_err(|_| reject(&endpoint))?;
    drop(say(&endpoint, &Control::GoTo { port: port.local_address().port(), ticket }));
    let (vigil, ep) =
        (endpoint.read(vec![0u8]), Ep::new(worker, Link::Waiting(endpoint, Vec::new()), Some(sockets)));
    worker.listeners.expected.borrow_mut().push(Expected { ticket, ep: ep.clone(), vigil, _port: port });
    worker.time_expected();
    Ok(ep)
}

impl Worker {
    pub(crate) fn on_control(&self, message: &Message) {
        let (sender, waiting) = (&message.envelope().peer, self.first_ep_on(&message.envelope().peer));
        match (postcard::from_bytes(message.header()), waiting.filter(|ep| !ep.is_up())) {
            (Ok(Control::Hello { sockets: [theirs, ours], client_id }), _) => match self.listeners.at(ours) {
                Some(listener) => listener.announce(sender.clone(), [ours, theirs], client_id),
                None => reject(sender),
            },
            (Ok(Control::Accepted), Some(ep)) => ep.settle(Ok(sender.clone())),
            (Ok(Control::Rejected), Some(_)) => self.lose(sender, Status(UCS_ERR_REJECTED)),
            (Ok(Control::GoTo { port, ticket }), Some(ep)) if let Some([_, mut server]) = ep.sockets => {
                server.set_port(port);
                match self.core().connect(server.to_string()) {
                    Ok(endpoint) => {
                        self.watch_connecting(&endpoint, say(&endpoint, &Control::Arrived { ticket }));
                        ep.settle(Ok(endpoint));
                    }
                    Err(error) => {
                        drop(sender.close());
                        self.lose(sender, error.into());
                    }
                }
            }
            (Ok(Control::Arrived { ticket }), _) => {
                let is_it = |expected: &mut Expected| expected.ticket == ticket;
                let expected = self.listeners.expected.borrow_mut().extract_if(.., is_it).next();
                match expected.map(|expected| expected.ep).filter(|ep| ep.connection().is_some()) {
                    Some(ep) => {
                        drop(ep.connection().map(|first| first.close()));
                        ep.settle(Ok(sender.clone()));
                    }
                    None => drop(sender.close()),
                }
            }
            _ => {}
        }
    }

    /// Fails those that have gone before they arrived, and counts them.
    #[inline]
    pub(crate) fn check_expected(&self) -> c_uint {
        let mut expected = self.listeners.expected.borrow_mut();
        if expected.is_empty() || !self.tasks.borrow().is_empty() {
            return 0;
        }
        let gone: Vec<_> = expected.extract_if(.., |expected| expected.vigil.is_finished()).collect();
        drop(expected);
        let firsts = gone.iter().filter_map(|expected| expected.ep.connection());
        firsts.map(|first| self.lose(&first, Status(UCS_ERR_CONNECTION_RESET))).count() as c_uint
    }

    pub(crate) fn time_expected(&self) {
        if !self.listeners.expected.borrow().is_empty() {
            self.wakeup.nudge_after(LOOK_INTERVAL);
        }
    }
}

impl Listener {
    fn announce(&self, endpoint: Endpoint, sockets: [SocketAddr; 2], client_id: Option<u64>) {
        let listening_at = self.core.local_address().ip();
        let caller = Handle::boxed(Caller {
            worker: self.worker.pointer(),
            endpoint,
            listening_at,
            sockets,
            client_id,
        });
        // SAFETY: the program asked for the call, and the caller is new.
        unsafe {
            match self.handler {
                Handler::Decide(ucp_listener_conn_handler_t { cb: Some(callback), arg }) => {
                    callback(caller.pointer(), arg)
                }
                Handler::Accept(ucp_listener_accept_handler_t { cb: Some(callback), arg }) => {
                    accept(self.worker, caller).iter().for_each(|ep| callback(ep.handle(), arg))
                }
                _ => drop(ucp_listener_reject(std::ptr::null_mut(), caller)),
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    worker: Handle<Worker>,
    params: Fields<ucp_listener_params_t>,
    out: Out<Pointer>,
) -> Status {
    status_of(|| {
        let _lock = worker.lock();
        let (address, handler) =
            match (params.sockaddr().get(), params.accept_handler().get(), params.conn_handler().get()) {
                (Some(address), Some(handler), None) => (address, Handler::Accept(handler)),
                (Some(address), None, Some(handler)) => (address, Handler::Decide(handler)),
                _ => return Err(Status::invalid("a listener needs a socket address, and one handler")),
            };
        // SAFETY: the field is a socket address.
        let address = unsafe { sockaddr::read(address)? };
        let core = worker.core().listen(&address.to_string()).map_err(|error| {
            // Programs try ports until they find a free one.
            let is_taken = error.kind() == ErrorKind::System
                && std::net::TcpListener::bind(address)
                    .is_err_and(|cause| cause.kind() == std::io::ErrorKind::AddrInUse);
            if is_taken { Status(UCS_ERR_BUSY) } else { error.into() }
        })?;
        worker.member.note_reachable();
        let listener = Rc::new(Listener { worker, core, handler });
        out.set(Rc::as_ptr(&listener).cast_mut().cast());
        worker.listeners.open.borrow_mut().push(listener);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: Handle<Listener>) {
    quietly(|| {
        let worker = listener.worker;
        let _lock = worker.lock();
        worker
            .listeners
            .open
            .borrow_mut()
            .retain(|open| Rc::as_ptr(open).addr() != listener.pointer().addr());
    });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(
    listener: Handle<Listener>,
    attributes: Fields<ucp_listener_attr_t>,
) -> Status {
    status_of(|| {
        attributes.sockaddr().set(sockaddr::storage(listener.core.local_address()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(_listener: Pointer, caller: Handle<Caller>) -> Status {
    // SAFETY: the program gives back what its handler was given.
    quietly(|| unsafe { caller.into_box() }.map_or((), |caller| reject(&caller.endpoint)));
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    caller: Handle<Caller>,
    attributes: Fields<ucp_conn_request_attr_t>,
) -> Status {
    status_of(|| {
        attributes.client_address().set(sockaddr::storage(caller.sockets[1]));
        attributes.client_id().set(caller.client_id.unwrap_or(0));
        Ok(())
    })
}
