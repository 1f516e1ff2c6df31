//! Whether a GPU can share memory with other hosts over NVLink. Each is examined once, when that first matters.

use std::collections::BTreeMap;

use memferry_cuda::{Clique, Context, Gpu, clique_of, try_imex};
use parking_lot::Mutex;

use crate::protocol::placement::Membership;

pub(crate) struct Examination {
    pub(crate) clique: Result<Clique, String>,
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
    static KNOWN: Mutex<BTreeMap<i32, Membership>> = Mutex::new(BTreeMap::new());
    *KNOWN.lock().entry(context.gpu().ordinal).or_insert_with(|| {
        let _entered = context.enter();
        let examination = Examination::of(context.gpu());
        if let Some(cause) = examination.clique.as_ref().err().or(examination.imex_failure.as_ref()) {
            log!(INFO, "GPU {} reaches no other host over NVLink: {cause}", context.gpu().ordinal);
        }
        examination.membership()
    })
}
