//! Finds out whether a GPU can share memory with other hosts over NVLink. Each GPU is examined when that first matters.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use memferry_cuda::{Clique, Context, Gpu, NoClique, clique_of, try_imex};
use parking_lot::Mutex;

use crate::device::GPU_THREAD;
use crate::protocol::placement::Membership;
use crate::sys::blocking::MayBlock;

/// A failure that may be temporary, such as a GPU too full for the trial allocation, is examined again after this long.
const RETRY: Duration = Duration::from_secs(10);

pub(crate) struct Examination {
    pub(crate) clique: Result<Clique, NoClique>,
    /// Why IMEX does not work. `None` if it works, or was not tried because the GPU is in no clique.
    pub(crate) imex_failure: Option<String>,
}

impl Examination {
    pub(crate) fn of(gpu: &Gpu) -> Self {
        let clique = clique_of(gpu);
        let imex_failure =
            clique.as_ref().ok().and_then(|_| try_imex(gpu).err()).map(|error| error.to_string());
        Self { clique, imex_failure }
    }

    pub(crate) fn membership(&self) -> Membership {
        let clique = self.clique.as_ref().ok().map(|clique| (clique.cluster, clique.id));
        Membership { clique, has_imex: clique.is_some() && self.imex_failure.is_none() }
    }
}

/// The result of examining a GPU, and when to examine it again if it may change.
#[derive(Clone, Copy)]
struct Known {
    membership: Membership,
    expiry: Option<Instant>,
}

impl Known {
    fn is_current(&self) -> bool {
        self.expiry.is_none_or(|expiry| Instant::now() < expiry)
    }
}

/// The results of the examinations, by the GPU's ordinal.
static KNOWN: Mutex<BTreeMap<i32, Known>> = Mutex::new(BTreeMap::new());
/// True once this process has a peer on another host that might map its GPU memory. Until then no GPU is examined.
static IS_NEEDED: AtomicBool = AtomicBool::new(false);

fn known(context: &Context) -> Option<Known> {
    KNOWN.lock().get(&context.gpu().ordinal).copied()
}

/// From now on, GPUs are examined as their buffers are inspected. Returns whether [`examine_all`] must run first,
/// for the buffers that were inspected before.
pub(crate) fn start_examining() -> bool {
    IS_NEEDED.store(true, SeqCst);
    Context::all().into_iter().any(|context| known(context).is_none())
}

pub(crate) fn examine_all(may_block: &MayBlock) {
    for context in Context::all() {
        examine_if_needed(context, may_block);
    }
}

/// The result of the GPU's latest examination. An expired examination is repeated in the background.
pub(super) fn membership(context: &'static Context) -> Membership {
    let known = known(context);
    if !known.is_some_and(|known| known.is_current()) && !GPU_THREAD.is_busy() {
        GPU_THREAD.run(move |may_block| examine_if_needed(context, may_block));
    }
    known.map(|known| known.membership).unwrap_or_default()
}

pub(super) fn examine_if_needed(context: &Context, _: &MayBlock) {
    static EXAMINING: Mutex<()> = Mutex::new(());
    let is_due = || IS_NEEDED.load(SeqCst) && !known(context).is_some_and(|known| known.is_current());
    if !is_due() {
        return;
    }
    let _examining = EXAMINING.lock();
    if !is_due() {
        return;
    }
    let _entered = context.enter();
    let ordinal = context.gpu().ordinal;
    let examination = Examination::of(context.gpu());
    let may_change = match &examination {
        Examination { clique: Err(NoClique { cause, may_change: true }), .. } => {
            warn_once!("GPU {ordinal} reaches no other host over NVLink for now: {cause}");
            true
        }
        Examination { clique: Err(NoClique { cause, .. }), .. }
        | Examination { imex_failure: Some(cause), .. } => {
            log!(INFO, "GPU {ordinal} reaches no other host over NVLink: {cause}");
            examination.clique.is_ok()
        }
        _ => false,
    };
    let expiry = may_change.then(|| Instant::now() + RETRY);
    KNOWN.lock().insert(ordinal, Known { membership: examination.membership(), expiry });
}
