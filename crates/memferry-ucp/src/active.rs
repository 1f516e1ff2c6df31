//! Active messages. The core's id holds UCP's and, above it, the sender's flags.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::ffi::c_uint;
use std::sync::Arc;

use memferry::{Endpoint, Envelope, Message, Received};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::abi::*;
use crate::call::{Buffer, Call, Items, Params, Tells};
use crate::datatype::Scratch;
use crate::endpoint::{Ep, reply_ep};
use crate::ffi::{Handle, guard, quietly, status_of};
use crate::listener::CONTROL;
use crate::operation::{Role, Then, Work};
use crate::progress::Task;
use crate::request::Ending;
use crate::status::{Result, Status, StatusPointer};
use crate::worker::Worker;

pub(crate) const MAX_HEADER: usize = 1 << 20;
const FLAGS: u32 = UCP_AM_SEND_FLAG_REPLY | UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV;

fn core_id(id: u16, flags: u32) -> u64 {
    u64::from(flags & FLAGS) << u16::BITS | u64::from(id)
}

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    Current(ActiveCallback),
    /// It knows no rendezvous.
    Old(OldActiveCallback),
}

/// With the worker's own handle, and the program's argument.
type Installed = (Handler, Handle<Worker>, Pointer);

/// What the program has a pointer to, which stands for it.
pub(crate) enum Held {
    Inline(Message),
    /// With how many bytes it has.
    Copied(Scratch, usize),
    Offered(Box<Message>),
}

impl Held {
    fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Inline(message) => message.payload(),
            Self::Copied(scratch, length) => {
                // SAFETY: that many were written.
                Some(unsafe { std::slice::from_raw_parts(scratch.pointer(), *length) })
            }
            Self::Offered(_) => None,
        }
    }

    fn pointer(&self) -> Pointer {
        match self {
            Self::Offered(message) => std::ptr::from_ref::<Message>(message).cast_mut().cast(),
            _ => self.bytes().unwrap_or_default().as_ptr().cast_mut().cast(),
        }
    }
}

/// A message that must reach its handler with its payload, while that is fetched.
pub(crate) struct Prefetch {
    envelope: Envelope,
    header: Vec<u8>,
}

pub(crate) struct ActiveMessages {
    /// From the core's handlers, which cannot hold the worker.
    arrivals: Arc<Mutex<Vec<Message>>>,
    handlers: RefCell<FxHashMap<u16, Installed>>,
    held: RefCell<FxHashMap<Pointer, Held>>,
    /// What came from a peer behind a prefetch.
    backlogs: RefCell<FxHashMap<Endpoint, VecDeque<Message>>>,
    alignment: usize,
}

impl ActiveMessages {
    pub(crate) fn new(alignment: Option<usize>) -> Result<Self> {
        let alignment = alignment.unwrap_or(1);
        if !alignment.is_power_of_two() {
            return Err(Status::invalid(format_args!(
                "am_alignment is {alignment}, which is no power of two"
            )));
        }
        let (arrivals, handlers, held, backlogs) = Default::default();
        Ok(Self { arrivals, handlers, held, backlogs, alignment })
    }

    pub(crate) fn collect(&self, core: &memferry::Worker, id: u64) {
        let arrivals = self.arrivals.clone();
        core.set_handler(id, move |message| arrivals.lock().push(message));
    }

    #[inline]
    pub(crate) fn take_arrivals(&self, take: impl FnMut(Message)) {
        self.arrivals.lock().drain(..).for_each(take);
    }

    /// Gives the pointer that stands for it.
    pub(crate) fn hold(&self, held: Held) -> Pointer {
        let pointer = held.pointer();
        self.held.borrow_mut().insert(pointer, held);
        pointer
    }

    pub(crate) fn take(&self, pointer: Pointer) -> Option<Held> {
        self.held.borrow_mut().remove(&pointer)
    }

    fn scratch(&self, length: u64) -> Result<Scratch> {
        Scratch::new(length as usize, self.alignment.max(Scratch::ALIGNMENT))
    }
}

impl Worker {
    pub(crate) fn on_message(&self, message: Message) {
        if message.envelope().tag == CONTROL {
            self.on_control(&message);
        } else if let Some(backlog) = self.active.backlogs.borrow_mut().get_mut(&message.envelope().peer) {
            backlog.push_back(message);
        } else if self.present(message).is_err() {
            log!(Error, "an active message was lost for want of memory");
        }
    }

    fn present(&self, message: Message) -> Result<()> {
        let (envelope, header) = (message.envelope().clone(), message.header().to_vec());
        let flags = (envelope.tag >> u16::BITS) as u32;
        let is_old =
            matches!(self.active.handlers.borrow().get(&(envelope.tag as u16)), Some((Handler::Old(_), ..)));
        let must_be_eager = is_old || flags & UCP_AM_SEND_FLAG_EAGER != 0;
        let held = match message.payload() {
            None if must_be_eager => {
                let request = message.recv(self.active.scratch(envelope.length)?);
                let prefetch = Prefetch { envelope, header };
                if request.peek() {
                    self.on_prefetched(request, prefetch);
                } else {
                    self.active.backlogs.borrow_mut().insert(prefetch.envelope.peer.clone(), VecDeque::new());
                    self.track(Work::Prefetch(request, Box::new(prefetch)), Then::Nothing, None);
                }
                return Ok(());
            }
            Some(bytes) if must_be_eager || flags & UCP_AM_SEND_FLAG_RNDV == 0 => {
                if !bytes.is_empty() && bytes.as_ptr().addr().is_multiple_of(self.active.alignment) {
                    Held::Inline(message)
                } else {
                    let scratch = self.active.scratch(envelope.length)?;
                    // SAFETY: it has room for them.
                    unsafe { bytes.as_ptr().copy_to(scratch.pointer(), bytes.len()) };
                    Held::Copied(scratch, bytes.len())
                }
            }
            _ => Held::Offered(Box::new(message)),
        };
        self.call_handler(&envelope, &header, held);
        Ok(())
    }

    /// If it failed, its sender was told why.
    pub(crate) fn on_prefetched(&self, request: memferry::Request<Received<Scratch>>, prefetch: Prefetch) {
        let backlog = self.active.backlogs.borrow_mut().remove(&prefetch.envelope.peer);
        for message in backlog.into_iter().flatten().rev() {
            self.tasks.borrow_mut().push_front(Task::Deliver(message));
        }
        if let Ok(Received { buffer, length, .. }) = request.wait().map_err(Status::from) {
            self.call_handler(&prefetch.envelope, &prefetch.header, Held::Copied(buffer, length as usize));
        }
    }

    fn call_handler(&self, Envelope { peer, tag, length, .. }: &Envelope, header: &[u8], held: Held) {
        let Some((handler, worker, argument)) = self.active.handlers.borrow().get(&(*tag as u16)).copied()
        else {
            return;
        };
        let reply = ((tag >> u16::BITS) as u32 & UCP_AM_SEND_FLAG_REPLY != 0).then(|| reply_ep(worker, peer));
        let kind =
            if let Held::Offered(_) = held { UCP_AM_RECV_ATTR_FLAG_RNDV } else { UCP_AM_RECV_ATTR_FLAG_DATA };
        let details = ucp_am_recv_param_t {
            recv_attr: kind | reply.as_ref().map_or(0, |_| UCP_AM_RECV_ATTR_FIELD_REPLY_EP),
            reply_ep: reply.as_ref().map(|ep| ep.handle()).unwrap_or_default(),
        };
        let (data, length) = (self.active.hold(held), *length as usize);
        // SAFETY: the program asked for this call, and the pointers are valid throughout it.
        let status = unsafe {
            match handler {
                Handler::Current(callback) => {
                    callback(argument, header.as_ptr(), header.len(), data, length, &details)
                }
                Handler::Old(callback) => {
                    callback(argument, data, length, details.reply_ep, UCP_CB_PARAM_FLAG_DATA)
                }
            }
        };
        if status != UCS_INPROGRESS {
            self.active.take(data);
        }
    }
}

fn checked_id(id: c_uint) -> Result<u16> {
    id.try_into().map_err(|_| Status::invalid(format_args!("the active message id {id} is over 65535")))
}

pub(crate) fn set_handler(
    worker: Handle<Worker>,
    id: c_uint,
    handler: Option<Handler>,
    argument: Pointer,
) -> Status {
    status_of(|| {
        let (_lock, id) = (worker.lock(), checked_id(id)?);
        match handler {
            Some(handler) => worker.active.handlers.borrow_mut().insert(id, (handler, worker, argument)),
            None => worker.active.handlers.borrow_mut().remove(&id),
        };
        (0..=FLAGS).for_each(|flags| worker.active.collect(worker.core(), core_id(id, flags)));
        Ok(())
    })
}

/// The header is the program's, and need only last for the call.
pub(crate) fn send(
    ep: Handle<Ep>,
    id: c_uint,
    header: &'static [u8],
    items: Items,
    call: &Call,
) -> StatusPointer {
    guard(|| {
        let (_lock, id) = (ep.worker.lock(), core_id(checked_id(id)?, call.flags));
        let (is_eager, is_rendezvous) =
            (call.flags & UCP_AM_SEND_FLAG_EAGER != 0, call.flags & UCP_AM_SEND_FLAG_RNDV != 0);
        if is_eager && is_rendezvous {
            return Err(Status::invalid("an active message cannot be both EAGER and RNDV"));
        }
        let data = call.place(items).source(ep.worker.core())?;
        let header = if ep.sends_at_once() { Cow::Borrowed(header) } else { Cow::Owned(header.to_vec()) };
        let role = if is_eager { Role::Owed } else { Role::Message };
        Ok(ep.send(call, (role, items.0.pointer()), move |endpoint| {
            Work::Send(endpoint.send_active(data, id, &header))
        }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: Handle<Worker>,
    params: Fields<ucp_am_handler_param_t>,
) -> Status {
    let Some((id, callback)) = params.id().get().zip(params.cb().get()) else {
        return Status::invalid("a handler needs an id and a callback");
    };
    set_handler(worker, id, callback.map(Handler::Current), params.arg().get().unwrap_or_default())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nbx(
    ep: Handle<Ep>,
    id: c_uint,
    header: *const u8,
    header_length: usize,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> StatusPointer {
    let header = match header_length {
        0 => &[],
        _ if header.is_null() || header_length > MAX_HEADER => {
            return Status::invalid(format_args!(
                "a header must not be null, or have over {MAX_HEADER} bytes"
            ))
            .into();
        }
        // SAFETY: the program has a header of that length, and `send` does not keep it.
        _ => unsafe { std::slice::from_raw_parts(header, header_length) },
    };
    send(ep, id, header, (buffer, count), &Call::new(&params, Tells::Nothing))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: Handle<Worker>,
    data: Pointer,
    buffer: Buffer,
    count: usize,
    params: Params,
) -> StatusPointer {
    guard(|| {
        let (_lock, call) = (worker.lock(), Call::new(&params, Tells::Length));
        let receive = |message| crate::tag::receive_message(message, (buffer, count), &call);
        match worker
            .active
            .take(data)
            .ok_or_else(|| Status::invalid("that data was already received or released"))?
        {
            // UCXX completes its request twice if the callback of a rendezvous runs within this call.
            Held::Offered(message) if call.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) => {
                Ok(worker.defer(&call, receive(*message)?, None, buffer.pointer()))
            }
            Held::Offered(message) => Ok(worker.start(&call, receive(*message)?, None, buffer.pointer())),
            Held::Inline(message) => Ok(worker.start(&call, receive(message)?, None, buffer.pointer())),
            held => {
                let bytes = held.bytes().unwrap_or_default();
                let filled = call.place((buffer, count)).destination()?.fill(worker.core(), bytes);
                let ending = Ending::moved(0, bytes.len() as u64, None);
                Ok(worker.conclude(&call, Ending { status: filled.err().unwrap_or(Status::OK), ..ending }))
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: Handle<Worker>, data: Pointer) {
    quietly(|| {
        let _lock = worker.lock();
        worker.active.take(data);
    });
}
