//! Allocation events: subscribing to them, and reporting those of your own allocator.
//!
//! Events come from memferry's own buffers, from [`report`] and [`report_free`], and from the hooks that `memferry run
//! --hooks` preloads. They save queries to the CUDA driver, but correctness never depends on them.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::Mutex;

use super::catalog;
use crate::device::cuda::{Pointee, attributes_of};
use crate::sys::fork::PerProcess;
use crate::{Attributes, Memory};

/// An allocation or a free. [`Attributes::range`] has the address and size.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The memory was allocated, mapped or page-locked.
    Allocated(Attributes),
    /// The memory was freed, unmapped or unlocked.
    Freed(Attributes),
}

static SUBSCRIBERS: PerProcess<Mutex<Vec<Sender<Event>>>> = PerProcess::new();

/// Returns a channel that gets every event of this process from now on, in order, until it is dropped. Events that are
/// not taken pile up. They are queued, not passed to a callback, because they can arise deep inside any library.
pub fn subscribe() -> Receiver<Event> {
    // The first call subscribes to the hooks' events.
    are_hooked();
    let (sender, receiver) = channel();
    SUBSCRIBERS.lock().push(sender);
    receiver
}

/// Reports memory that was just allocated.
///
/// Complete attributes are trusted, and the driver is not queried. This call queries it if there are no attributes, if
/// those of GPU memory name no GPU, and always for pinned and VMM memory. The attributes' range is ignored.
///
/// # Safety
///
/// The memory must stay allocated until [`report_free`] is called for it, or its CUDA context ends. Attributes
/// must be true. They may name a GPU only for memory of its primary context, which the CUDA runtime uses.
pub unsafe fn report(memory: Memory, attributes: Option<Attributes>) {
    allocated(range_of(memory), attributes);
}

/// Reports memory that is about to be freed. It may cover several reported allocations.
pub fn report_free(memory: Memory) {
    if !memory.is_empty() {
        freed(range_of(memory));
    }
}

fn range_of(memory: Memory) -> Range<u64> {
    memory.address..memory.address.saturating_add(memory.length)
}

fn allocated(range: Range<u64>, attributes: Option<Attributes>) {
    if range.is_empty() {
        return;
    }
    catalog::remember(range.clone(), attributes);
    if has_subscribers()
        && let Ok(found) = catalog::find(range.start)
    {
        publish(Event::Allocated(found.attributes().clone().within(&range)));
    }
}

/// Records a free. An empty range means the whole allocation at its start address.
fn freed(range: Range<u64>) {
    let reported = catalog::forget(range.start..range.end.max(range.start.saturating_add(1)));
    if has_subscribers() {
        let allocations = if reported.is_empty() { ask_driver(&range) } else { reported };
        allocations.into_iter().map(Event::Freed).for_each(publish);
    }
}

fn ask_driver(range: &Range<u64>) -> Vec<Attributes> {
    let describe = |address| attributes_of(address, &Pointee::at(address).ok()?).ok();
    if range.is_empty() {
        return describe(range.start).filter(|whole| !whole.range.is_empty()).into_iter().collect();
    }
    let mut allocations = Vec::new();
    let mut address = range.start;
    while address < range.end
        && let Some(attributes) = describe(address)
    {
        // The driver's bounds may be wider than the caller's, and it knows none for heap memory.
        let end =
            if attributes.range.is_empty() { range.end } else { range.end.min(attributes.range.end as u64) };
        allocations.push(attributes.within(&(address..end)));
        address = end;
    }
    allocations
}

fn has_subscribers() -> bool {
    !SUBSCRIBERS.lock().is_empty()
}

fn publish(event: Event) {
    SUBSCRIBERS.lock().retain(|subscriber| subscriber.send(event.clone()).is_ok());
}

/// True if the hooks library is preloaded. The first call subscribes to its events.
pub(crate) fn are_hooked() -> bool {
    type Listener = extern "C" fn(is_allocation: bool, address: u64, size: u64);

    extern "C" fn listener(is_allocation: bool, address: u64, size: u64) {
        let range = address..address.saturating_add(size);
        let _ =
            std::panic::catch_unwind(|| if is_allocation { allocated(range, None) } else { freed(range) });
    }

    // SAFETY: the name is a C string, and the function of that name has this signature.
    static HOOKED: LazyLock<bool> = LazyLock::new(|| unsafe {
        let listen = libc::dlsym(libc::RTLD_DEFAULT, c"memferry_hooks_listen_v1".as_ptr());
        std::mem::transmute::<*mut c_void, Option<extern "C" fn(Listener)>>(listen)
            .map(|listen| listen(listener))
            .is_some()
    });
    *HOOKED
}
