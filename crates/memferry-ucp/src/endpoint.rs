//! UCP's endpoints. All those that a worker makes from one address share the core's one connection to it.

use std::cell::{Cell, Ref, RefCell};
use std::ffi::CStr;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};

use memferry::{Counters, Endpoint, Path};

use crate::abi::*;
use crate::call::Call;
use crate::context::PRODUCT;
use crate::ffi::{File, Handle, Out, Text, guard, name_of, quietly, status_of};
use crate::gather::Gathers;
use crate::operation::{Role, Then, Token, Work};
use crate::order::TransferOrder;
use crate::sealed::ADDRESS;
use crate::sockaddr;
use crate::status::{Result, Status, StatusPointer};
use crate::worker::Worker;

pub(crate) enum Link {
    Up(Endpoint),
    /// Until a listener's program has accepted it or a fence is passed, with the operations that wait for that.
    Waiting(Endpoint, Vec<Token>),
    Never(Status),
}

pub(crate) struct Ep {
    pub(crate) worker: Handle<Worker>,
    this: Weak<Self>,
    link: RefCell<Link>,
    /// Ours and the peer's, if it began at a listener. Then its connection is its own.
    pub(crate) sockets: Option<[SocketAddr; 2]>,
    name: RefCell<String>,
    on_error: Cell<Option<ucp_err_handler_t>>,
    pub(crate) user_data: Cell<Pointer>,
    /// We made it for replies to active messages. It becomes the program's if that connects to the same worker.
    is_ours: Cell<bool>,
    pub(crate) failure: Cell<Option<Status>>,
    pub(crate) is_closed: Cell<bool>,

    pub(crate) gathers: RefCell<Gathers>,
    pub(crate) order: TransferOrder,
    /// Something was sent since the last flush began.
    pub(crate) is_unflushed: Cell<bool>,
    /// How many operations a flush would wait for.
    pub(crate) owed: Cell<usize>,
    /// The failure of one of those, until a flush has reported it.
    pub(crate) unreported: Cell<Option<Status>>,
    /// The next message must wait for earlier puts and gets.
    pub(crate) is_fenced: Cell<bool>,
    /// One does.
    waits_at_fence: Cell<bool>,
    /// The flushes, among the operations that are held back, at which the rest must wait again.
    later_fences: RefCell<Vec<Token>>,
}

impl Ep {
    pub(crate) fn new(worker: Handle<Worker>, link: Link, sockets: Option<[SocketAddr; 2]>) -> Rc<Self> {
        let ep = Rc::new_cyclic(|this| Self {
            worker,
            this: this.clone(),
            link: link.into(),
            sockets,
            name: RefCell::default(),
            on_error: Cell::default(),
            user_data: Cell::default(),
            is_ours: Cell::default(),
            failure: Cell::default(),
            is_closed: Cell::default(),
            gathers: RefCell::default(),
            order: TransferOrder::default(),
            is_unflushed: Cell::default(),
            owed: Cell::default(),
            unreported: Cell::default(),
            is_fenced: Cell::default(),
            waits_at_fence: Cell::default(),
            later_fences: RefCell::default(),
        });
        worker.eps.borrow_mut().insert(ep.handle(), ep.clone());
        ep.join();
        ep
    }

    pub(crate) fn handle(&self) -> Pointer {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    #[inline]
    pub(crate) fn shared(&self) -> Rc<Self> {
        self.this.upgrade().expect("the program used an endpoint that it had closed")
    }

    /// Unless it has not been accepted.
    pub(crate) fn endpoint(&self) -> Option<Endpoint> {
        self.connection().filter(|_| self.is_up() || self.waits_at_fence.get())
    }

    #[inline]
    pub(crate) fn is_up(&self) -> bool {
        matches!(*self.link.borrow(), Link::Up(_))
    }

    /// Whether or not it has been accepted.
    pub(crate) fn connection(&self) -> Option<Endpoint> {
        if let Link::Up(endpoint) | Link::Waiting(endpoint, _) = &*self.link.borrow() {
            Some(endpoint.clone())
        } else {
            None
        }
    }

    fn join(&self) {
        if let Some(endpoint) = self.connection() {
            self.worker.peers.borrow_mut().entry(endpoint).or_default().push(self.shared());
        }
    }

    /// Its connection's end no longer concerns it.
    pub(crate) fn leave(&self) {
        let mut peers = self.worker.peers.borrow_mut();
        if let Some(eps) = self.connection().and_then(|endpoint| peers.get_mut(&endpoint)) {
            eps.retain(|ep| ep.handle() != self.handle());
        }
    }

    /// Ends its wait, if it is waiting.
    pub(crate) fn settle(&self, outcome: Result<Endpoint>) {
        if !matches!(*self.link.borrow(), Link::Waiting(..)) {
            return;
        }
        self.leave();
        let before = self.link.replace(outcome.clone().map_or_else(Link::Never, Link::Up));
        self.join();
        let Link::Waiting(_, held_back) = before else { return };
        let mut held_back = held_back.into_iter();
        while let Some(token) = held_back.next() {
            self.worker.resume(token, outcome.as_ref().map_err(|status| *status));
            if self.later_fences.borrow_mut().extract_if(.., |fence| *fence == token).count() > 0
                && outcome.is_ok()
            {
                return self.hold_at_fence(held_back.collect());
            }
        }
    }

    /// Cancels what is held back. A connection that it had stays its own, to be closed.
    pub(crate) fn abandon_wait(&self) {
        let accepted = self.endpoint();
        self.settle(Err(Status::CANCELLED));
        accepted.into_iter().for_each(|endpoint| drop(self.link.replace(Link::Up(endpoint))));
    }

    pub(crate) fn hold_back(&self, token: Token) {
        if let Link::Waiting(_, held_back) = &mut *self.link.borrow_mut() {
            held_back.push(token);
        }
    }

    /// Starts something on its connection, now or once it has one.
    #[inline]
    pub(crate) fn work(&self, start: impl FnOnce(&Endpoint) -> Work + 'static) -> Work {
        match &*self.link.borrow() {
            Link::Up(endpoint) => start(endpoint),
            Link::Waiting(..) => Work::Waiting(Box::new(start)),
            Link::Never(status) => Work::Ended(*status),
        }
    }

    /// Starts a message of any kind.
    #[inline]
    pub(crate) fn send(
        &self,
        call: &Call,
        (role, buffer): (Role, Pointer),
        start: impl FnOnce(&Endpoint) -> Work + 'static,
    ) -> StatusPointer {
        if self.must_wait_at_fence() {
            self.wait_at_fence();
        }
        self.is_unflushed.set(true);
        self.worker.start(call, self.work(start), Some((self, role)), buffer)
    }

    #[inline]
    fn must_wait_at_fence(&self) -> bool {
        self.is_fenced.update(|is_fenced| is_fenced && self.owed.get() > 0);
        self.is_fenced.get()
    }

    /// Its connection, for a message that starts now, if it may.
    #[inline(always)]
    pub(crate) fn for_sending(&self) -> Option<Ref<'_, Endpoint>> {
        self.is_unflushed.set(true);
        let link = Some(self.link.borrow()).filter(|_| !self.must_wait_at_fence())?;
        Ref::filter_map(link, |link| if let Link::Up(endpoint) = link { Some(endpoint) } else { None }).ok()
    }

    /// Whether the next message starts within its call.
    #[inline]
    pub(crate) fn sends_at_once(&self) -> bool {
        self.is_up() && !self.must_wait_at_fence()
    }

    /// The core's fences do not hold messages back, so they wait here for a flush.
    #[cold]
    fn wait_at_fence(&self) {
        self.is_fenced.set(false);
        let is_up = self.is_up();
        let flush = self.work(|endpoint| Work::Plain(endpoint.flush()));
        let token = self.worker.track(flush, Then::Resume, Some((self, Role::Flush)));
        if is_up {
            self.hold_at_fence(Vec::new());
        } else {
            self.later_fences.borrow_mut().push(token);
        }
    }

    fn hold_at_fence(&self, held_back: Vec<Token>) {
        if let Some(endpoint) = self.connection() {
            self.waits_at_fence.set(true);
            self.link.replace(Link::Waiting(endpoint, held_back));
        }
    }

    pub(crate) fn pass_fence(&self) {
        if let Some(endpoint) = self.connection().filter(|_| self.waits_at_fence.take()) {
            self.settle(Ok(endpoint));
        }
    }

    #[inline]
    pub(crate) fn begin_operation(&self, role: Role) -> Rc<Self> {
        self.owed.update(|owed| owed + usize::from(role.holds_up_a_flush()));
        self.shared()
    }

    /// Gives the status that the program is to see.
    #[inline]
    pub(crate) fn end_operation(&self, role: Role, status: Status, is_being_flushed: bool) -> Status {
        self.owed.update(|owed| owed - usize::from(role.holds_up_a_flush()));
        if role == Role::Owed && status != Status::OK && !is_being_flushed {
            self.unreported.set(Some(status));
        }
        if status.0 == UCS_ERR_CONNECTION_RESET && self.is_closed.get() { Status::CANCELLED } else { status }
    }

    fn configure(&self, params: &Fields<ucp_ep_params_t>) {
        if let Some(handler) = params.err_handler().get() {
            self.on_error.set(Some(handler));
            self.user_data.set(handler.arg);
        }
        self.user_data.update(|earlier| params.user_data().get().unwrap_or(earlier));
        // SAFETY: the field is a C string.
        if let Some(name) = params.name().get().map(|name| unsafe { Text::at(name) }) {
            self.name.replace(name.get().unwrap_or_default().into_owned());
        }
    }

    pub(crate) fn fail(&self, status: Status) {
        // To a socket's caller, a port where nobody answers is not an unreachable worker.
        let is_refused = self.sockets.is_some() && status.0 == UCS_ERR_UNREACHABLE;
        let status = if is_refused { Status(UCS_ERR_NOT_CONNECTED) } else { status };
        self.settle(Err(status));
        if self.failure.replace(Some(status)).is_none()
            && !self.is_closed.get()
            && let Some(ucp_err_handler_t { cb: Some(callback), arg }) = self.on_error.get()
        {
            // SAFETY: the program asked for this call.
            unsafe { callback(arg, self.handle(), status.0) };
        }
    }

    fn counters(&self) -> Vec<Counters> {
        self.endpoint().map(|endpoint| endpoint.counters()).unwrap_or_default()
    }
}

fn traffic(counters: &[Counters]) -> Vec<String> {
    let describe = |Counters { path, sent, received, .. }: &Counters| {
        format!(
            "by {path}, {} bytes out in {} transfers and {} in in {}",
            sent.bytes, sent.transfers, received.bytes, received.transfers
        )
    };
    counters.iter().map(describe).collect()
}

pub(crate) fn report_traffic(endpoint: &Endpoint) {
    traffic(&endpoint.counters()).iter().for_each(|line| log!(Info, "{endpoint:?} moved, {line}"));
}

impl Worker {
    pub(crate) fn lose(&self, endpoint: &Endpoint, status: Status) {
        let eps = self.peers.borrow_mut().remove(endpoint);
        eps.iter().for_each(|_| report_traffic(endpoint));
        eps.into_iter().flatten().for_each(|ep| ep.fail(status));
    }

    /// No event tells of a connection that was never made, so this does.
    pub(crate) fn watch_connecting(&self, endpoint: &Endpoint, first: Work) {
        self.track(first, Then::Connected(endpoint.clone()), None);
    }

    pub(crate) fn first_ep_on(&self, endpoint: &Endpoint) -> Option<Rc<Ep>> {
        self.peers.borrow().get(endpoint)?.first().cloned()
    }
}

pub(crate) fn reply_ep(worker: Handle<Worker>, sender: &Endpoint) -> Rc<Ep> {
    worker.first_ep_on(sender).unwrap_or_else(|| {
        let ep = Ep::new(worker, Link::Up(sender.clone()), None);
        ep.is_ours.set(true);
        ep
    })
}

/// # Safety
///
/// It must be a worker's address.
unsafe fn connect(worker: Handle<Worker>, sealed: Pointer) -> Result<Rc<Ep>> {
    // SAFETY: the caller vouches for it.
    let address: Vec<u8> = unsafe { ADDRESS.open(sealed.cast())? };
    let endpoint = worker.core().connect(address)?;
    worker.watch_connecting(&endpoint, Work::Plain(endpoint.flush()));
    let adopted = worker.first_ep_on(&endpoint).filter(|ep| ep.is_ours.take());
    Ok(adopted.unwrap_or_else(|| Ep::new(worker, Link::Up(endpoint), None)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: Handle<Worker>,
    params: Fields<ucp_ep_params_t>,
    out: Out<Pointer>,
) -> Status {
    status_of(|| {
        let _lock = worker.lock();
        let sends_id =
            params.flags().get().is_some_and(|flags| flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0);
        // SAFETY: each field is what its name says.
        let ep = unsafe {
            match (params.conn_request().get(), params.sockaddr().get(), params.address().get()) {
                (Some(caller), ..) => crate::listener::accept(worker, Handle::at(caller))?,
                (_, Some(server), _) => crate::listener::call(worker, sockaddr::read(server)?, sends_id)?,
                (.., Some(address)) => connect(worker, address)?,
                _ => {
                    return Err(Status::invalid(
                        "an endpoint needs an address, a socket address or a connection request",
                    ));
                }
            }
        };
        ep.configure(&params);
        out.set(ep.handle());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(ep: Handle<Ep>, params: Fields<ucp_ep_params_t>) -> StatusPointer {
    guard(|| {
        let _lock = ep.worker.lock();
        if params.address().is_selected() || params.sockaddr().is_selected() {
            return Err(Status::invalid("an endpoint's peer cannot be changed"));
        }
        ep.configure(&params);
        Ok(Status::OK.into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(ep: Handle<Ep>, attributes: Fields<ucp_ep_attr_t>) -> Status {
    status_of(|| {
        let _lock = ep.worker.lock();
        attributes.name().set(name_of(&ep.name.borrow()));
        attributes.user_data().set(ep.user_data.get());
        if let Some(transports) = attributes.transports().get() {
            // A path is chosen for each transfer, so there is one transport to name.
            let entry = [c"memferry", c"any"].map(CStr::as_ptr);
            let (count, size) =
                (transports.num_entries.min(1), transports.entry_size.min(size_of_val(&entry)));
            // SAFETY: the program has room for that many entries of that size.
            unsafe { entry.as_ptr().cast::<u8>().copy_to(transports.entries.cast(), size * count as usize) };
            attributes.transports().set(ucp_transports_t { num_entries: count, ..transports });
        }
        for (field, side) in [(attributes.local_sockaddr(), 0), (attributes.remote_sockaddr(), 1)] {
            if field.is_selected() {
                field.set(sockaddr::storage(ep.sockets.ok_or(Status(UCS_ERR_NOT_CONNECTED))?[side]));
            }
        }
        Ok(())
    })
}

/// Like UCX's, it is a model and no measurement: nominal seconds and bytes a second, for TCP or for anything faster.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    ep: Handle<Ep>,
    params: Fields<ucp_ep_evaluate_perf_param_t>,
    attributes: Fields<ucp_ep_evaluate_perf_attr_t>,
) -> Status {
    status_of(|| {
        let _lock = ep.worker.lock();
        let size =
            params.message_size().get().ok_or_else(|| Status::invalid("an estimate needs a message size"))?;
        let is_remote =
            ep.counters().iter().any(|counters| matches!(counters.path, Path::Tcp | Path::TcpInline));
        let (latency, rate) = if is_remote { (10e-6, 2e9) } else { (1e-6, 10e9) };
        attributes.estimated_time().set(latency + size as f64 / rate);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(ep: Handle<Ep>, file: File) {
    quietly(|| {
        let _lock = ep.worker.lock();
        let lines: String = traffic(&ep.counters()).iter().map(|line| format!("#   {line}\n")).collect();
        file.print(&format!(
            "#\n# UCP endpoint, on {PRODUCT}; `memferry explain` shows its paths\n#\n{lines}#\n"
        ));
    });
}
