//! A UCP worker: one of the core's, and what turns its news into callbacks.
//!
//! Its cells are guarded by its lock or, unless threads share it, by UCP's contract. None is borrowed across a callback.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_uint;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

use memferry::Endpoint;
use parking_lot::ReentrantMutexGuard;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::abi::*;
use crate::active::{ActiveMessages, MAX_HEADER};
use crate::context::{Context, ContextHandle, Member, PRODUCT};
use crate::endpoint::{Ep, report_traffic};
use crate::ffi::{File, Handle, Out, Text, name_of, quietly, status_of};
use crate::listener::{CONTROL, Listeners};
use crate::operation::Operations;
use crate::overdue::Closes;
use crate::posted::Posted;
use crate::progress::Task;
use crate::promise::Promise;
use crate::request::{MAX_DESCRIPTION, Pool};
use crate::sealed::ADDRESS;
use crate::status::{Result, Status};
use crate::wakeup::Wakeup;

pub(crate) struct Worker {
    pub(crate) operations: RefCell<Operations>,
    pub(crate) posted: RefCell<Posted>,
    /// Empty between rounds of progress, and kept for its room.
    pub(crate) tokens: RefCell<Vec<u64>>,
    pub(crate) tasks: RefCell<VecDeque<Task>>,
    pub(crate) has_untaken_news: Cell<bool>,
    pub(crate) idle_rounds: Cell<u32>,
    pub(crate) active: ActiveMessages,
    pub(crate) listeners: Listeners,
    pub(crate) closes: Closes,
    /// Those that the program has not closed, by their handles.
    pub(crate) eps: RefCell<FxHashMap<Pointer, Rc<Ep>>>,
    /// The same, by their connections, while those last.
    pub(crate) peers: RefCell<FxHashMap<Endpoint, Vec<Rc<Ep>>>>,
    /// Those that have puts or gets to submit.
    pub(crate) gathering: RefCell<Vec<Rc<Ep>>>,
    pub(crate) promise: Promise,
    pub(crate) wakeup: Wakeup,
    pub(crate) member: Arc<Member>,
    pub(crate) requests: Box<Pool>,
    pub(crate) client_id: u64,
    context: Arc<Context>,
    thread_mode: c_uint,
    name: String,
}

impl Worker {
    fn new(context: Arc<Context>, params: &Fields<ucp_worker_params_t>) -> Result<Self> {
        let thread_mode = params.thread_mode().get().unwrap_or(UCS_THREAD_MODE_SINGLE);
        // SAFETY: the field is a C string.
        let name = params.name().get().and_then(|name| Some(unsafe { Text::at(name) }.get()?.into_owned()));
        let (active, member) = (ActiveMessages::new(params.am_alignment().get())?, context.join()?);
        let wakeup = Wakeup::new(&member.core, params).inspect_err(|_| context.leave(&member))?;
        active.collect(&member.core, CONTROL);
        Ok(Self {
            operations: RefCell::default(),
            posted: RefCell::default(),
            tokens: RefCell::default(),
            tasks: RefCell::default(),
            has_untaken_news: Cell::default(),
            idle_rounds: Cell::default(),
            active,
            listeners: Listeners::default(),
            closes: Closes::default(),
            eps: RefCell::default(),
            peers: RefCell::default(),
            gathering: RefCell::default(),
            promise: Promise::default(),
            wakeup,
            requests: Box::new(Pool::new(context.slots, thread_mode == UCS_THREAD_MODE_MULTI)),
            client_id: params.client_id().get().unwrap_or(0),
            name: name.unwrap_or_else(|| format!("{:?}", member.core)),
            member,
            context,
            thread_mode,
        })
    }

    #[inline]
    pub(crate) fn core(&self) -> &memferry::Worker {
        &self.member.core
    }

    #[inline]
    pub(crate) fn lock(&self) -> Option<ReentrantMutexGuard<'_, ()>> {
        self.requests.lock()
    }

    fn address(&self) -> Result<(Pointer, usize)> {
        self.member.note_reachable();
        ADDRESS.apply(&self.core().address())
    }

    fn destroy(self) {
        self.peers.borrow().keys().for_each(report_traffic);
        self.context.leave(&self.member);
        // The requests go last: until the core has stopped, a peer may be writing a buffer that lies in one.
        let requests = { self }.requests;
        requests.retire();
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: ContextHandle,
    params: Fields<ucp_worker_params_t>,
    out: Out<Handle<Worker>>,
) -> Status {
    status_of(|| Worker::new(Arc::clone(&context), &params).map(|worker| out.set(Handle::boxed(worker))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Handle<Worker>) {
    // SAFETY: the program gives back what `ucp_worker_create` gave it.
    quietly(|| unsafe { worker.into_box() }.map_or((), |worker| worker.destroy()));
}

/// There is one kind of address, which also serves those who ask for the network alone.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: Handle<Worker>, attributes: Fields<ucp_worker_attr_t>) -> Status {
    status_of(|| {
        attributes.thread_mode().set(worker.thread_mode);
        attributes.max_am_header().set(MAX_HEADER);
        attributes.name().set(name_of(&worker.name));
        attributes.max_debug_string().set(MAX_DESCRIPTION);
        if attributes.address().is_selected() {
            let (address, length) = worker.address()?;
            attributes.address().set(address);
            attributes.address_length().set(length);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: Handle<Worker>,
    out: Out<Pointer>,
    length: Out<usize>,
) -> Status {
    status_of(|| {
        let address = worker.address()?;
        out.set(address.0);
        length.set(address.1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_address_query(
    sealed: *const u8,
    attributes: Fields<ucp_worker_address_attr_t>,
) -> Status {
    status_of(|| {
        // SAFETY: the program passes an address.
        let address: Vec<u8> = unsafe { ADDRESS.open(sealed)? };
        attributes.worker_uid().set(FxBuildHasher.hash_one(address));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: Handle<Worker>, file: File) {
    quietly(|| {
        let _lock = worker.lock();
        let (name, eps, peers) = (&worker.name, worker.eps.borrow().len(), worker.peers.borrow().len());
        file.print(&format!(
            "#\n# UCP worker '{name}', on {PRODUCT}\n#\n#   {eps} endpoints, {peers} connections\n#\n"
        ));
    });
}
