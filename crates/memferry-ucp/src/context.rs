//! A context: the settings of its workers, and the list through which its memory reaches them.

use std::ffi::{CStr, c_char, c_uint};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memferry::WorkerBuilder;
use memferry::diagnostics::{self, Device};
use parking_lot::Mutex;

use crate::abi::*;
use crate::config::Config;
use crate::ffi::{File, Handle, Out, Text, guard, name_of, quietly, status_of};
use crate::request::{HEADER_SIZE, Slots};
use crate::status::{Result, Status};

/// The release of UCP that we stand for.
const VERSION: ([c_uint; 3], &CStr) = ([1, 22, 0], c"1.22.0");
/// A key also names workers that nobody can reach yet, while it names fewer than this. Open MPI has little room for one.
const FEW_WORKERS: usize = 8;

/// The core worker under a UCP worker.
pub(crate) struct Member {
    pub(crate) core: memferry::Worker,
    is_reachable: AtomicBool,
}

impl Member {
    /// Its address was given out, or it takes part in a listener's connections.
    pub(crate) fn note_reachable(&self) {
        self.is_reachable.store(true, Relaxed);
    }
}

#[derive(Default)]
struct Members {
    all: Vec<Arc<Member>>,
    /// Started for a key that was packed before there was a worker.
    spare: Option<Arc<Member>>,
}

pub(crate) struct Context {
    builder: WorkerBuilder,
    name: String,
    is_shared: bool,
    pub(crate) slots: Slots,
    members: Mutex<Members>,
}

impl Context {
    fn start_member(&self) -> Result<Arc<Member>> {
        Ok(Arc::new(Member { core: self.builder.clone().build()?, is_reachable: false.into() }))
    }

    pub(crate) fn join(&self) -> Result<Arc<Member>> {
        let mut members = self.members.lock();
        let member = members.spare.take().map_or_else(|| self.start_member(), Ok)?;
        members.all.push(member.clone());
        Ok(member)
    }

    pub(crate) fn leave(&self, member: &Arc<Member>) {
        self.members.lock().all.retain(|other| !Arc::ptr_eq(other, member));
    }

    /// The workers through which a peer may come to use a key that is packed now.
    pub(crate) fn targets(&self) -> Result<Vec<Arc<Member>>> {
        let mut members = self.members.lock();
        if members.all.is_empty() {
            let spare = members.spare.take().map_or_else(|| self.start_member(), Ok)?;
            return Ok(vec![members.spare.insert(spare).clone()]);
        }
        let (mut targets, others): (Vec<_>, Vec<_>) =
            members.all.iter().cloned().partition(|member| member.is_reachable.load(Relaxed));
        targets.extend(others.into_iter().take(FEW_WORKERS.saturating_sub(targets.len())));
        Ok(targets)
    }

    /// Open MPI and UCXX parse the lines about resources.
    fn describe(&self) -> Result<String> {
        let devices = diagnostics::inventory(&self.builder)?.devices;
        let line = |(index, Device { transport, name, .. }): (usize, &Device)| {
            format!(
                "#      resource {index:<2} :  md {index:<2} dev {index:<2} flags -- {transport}/{name}\n"
            )
        };
        let usable = devices.iter().filter(|device| device.unavailable.is_none());
        let lines: String = usable.enumerate().map(line).collect();
        Ok(format!("#\n# UCP context '{}', on {PRODUCT}\n#\n{lines}#\n", self.name))
    }
}

pub(crate) const PRODUCT: &str = concat!("memferry ", env!("CARGO_PKG_VERSION"));

/// Workers and memory keep it, in case the program cleans up in the wrong order.
pub(crate) type ContextHandle = Handle<Arc<Context>>;

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    _major: c_uint,
    _minor: c_uint,
    params: Fields<ucp_params_t>,
    config: Handle<Config>,
    out: Out<ContextHandle>,
) -> Status {
    status_of(|| {
        let builder = config.get().map_or_else(|| Config::read(None, None).builder(), Config::builder)?;
        let level = diagnostics::settings(&builder)?.into_iter().find(|setting| setting.name == "log_level");
        level.iter().for_each(|level| crate::log::set_level(&level.value));
        // SAFETY: the field is a C string.
        let name = params.name().get().and_then(|name| Some(unsafe { Text::at(name) }.get()?.into_owned()));
        let context = Context {
            builder,
            name: name.unwrap_or_else(|| "memferry".to_owned()),
            is_shared: params.mt_workers_shared().get().is_some_and(|is_shared| is_shared != 0),
            slots: Slots::new(&params)?,
            members: Mutex::default(),
        };
        log!(Info, "libucp is {PRODUCT}, in place of UCX {}", VERSION.1.to_string_lossy());
        out.set(Handle::boxed(Arc::new(context)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(context: ContextHandle) {
    // SAFETY: the program gives back what `ucp_init` gave it.
    quietly(|| drop(unsafe { context.into_box() }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: ContextHandle, attributes: Fields<ucp_context_attr_t>) -> Status {
    status_of(|| {
        attributes.request_size().set(HEADER_SIZE);
        attributes.thread_mode().set(if context.is_shared {
            UCS_THREAD_MODE_MULTI
        } else {
            UCS_THREAD_MODE_SINGLE
        });
        attributes.name().set(name_of(&context.name));
        attributes.device_counter_size().set(0);
        if attributes.memory_types().is_selected() {
            let on_gpu = 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED;
            let has_driver = memferry_cuda::has_driver();
            attributes.memory_types().set(1 << UCS_MEMORY_TYPE_HOST | if has_driver { on_gpu } else { 0 });
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: ContextHandle, file: File) {
    guard(|| context.describe().map(|text| file.print(&text)));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attributes: Fields<ucp_lib_attr_t>) -> Status {
    attributes.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    [major, minor, release].iter().zip(VERSION.0).for_each(|(out, number)| out.set(number));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    VERSION.1.as_ptr()
}
