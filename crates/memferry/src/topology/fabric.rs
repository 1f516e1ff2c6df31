//! Whether a GPU can share memory with other hosts over NVLink. Each is examined when that first matters.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use memferry_cuda::{Clique, Context, Gpu, NoClique, clique_of, try_imex};
use parking_lot::Mutex;

use crate::protocol::placement::Membership;

/// What may pass, such as a card too full for the trial, is looked at again after this long.
const RETRY: Duration = Duration::from_secs(10);

pub(crate) struct Examination {
    pub(crate) clique: Result<Clique, NoClique>,
    /// `None` if it works, or was not worth trying.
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

pub(crate) fn membership(context: &Context) -> Membership {
    static KNOWN: Mutex<BTreeMap<i32, (Membership, Option<Instant>)>> = Mutex::new(BTreeMap::new());
    let (mut known, ordinal) = (KNOWN.lock(), context.gpu().ordinal);
    if let Some((membership, expiry)) = known.get(&ordinal)
        && expiry.is_none_or(|expiry| Instant::now() < expiry)
    {
        return *membership;
    }
    let _entered = context.enter();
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
    known.insert(ordinal, (examination.membership(), may_change.then(|| Instant::now() + RETRY)));
    examination.membership()
}
