//! Routing one contiguous copy that we can make ourselves, which is what most messages come to.
//!
//! A transfer and its job cost several times what a short copy on a GPU does once that shares a launch. Such a message
//! needs neither, since it has one step and cannot be cancelled.

use memferry_cuda::Span;

use super::gpu::Launch;
use super::{Engine, Peer, Report, RequestKey};
use crate::Path;
use crate::error::Result;
use crate::memory::imports::{Import, Wanted};
use crate::memory::{Local, Remote};
use crate::protocol::frame::{Fault, Frame};
use crate::protocol::select::{Facts, Mover, Route, select};
use crate::protocol::shape::Direction;

/// A message that the GPU is copying.
pub(super) struct ShortFetch {
    peer: Peer,
    request: RequestKey,
    offer: u64,
    report: Report,
    import: Import,
}

impl Engine {
    /// Our own mover for a message, if it has one and there is nothing to tell the user.
    pub(super) fn plain_mover(&self, peer: Peer, near: &Local, far: &Remote, bytes: u64) -> Option<Mover> {
        let connection = &self.connections[peer];
        if self.settings.explain || connection.gpu_refusal.is_some() || bytes == 0 {
            return None;
        }
        let choice = select(&Facts {
            direction: Direction::Get,
            bytes,
            near: near.class(&connection.placement),
            far: far.class(),
            contiguous: true,
            far_is_registered: false,
            placement: &connection.placement,
            refused: &[],
        });
        if let (Route::Own(mover), false) = (choice.route, choice.is_slow) { Some(mover) } else { None }
    }

    /// Starts a message by CUDA IPC, unless it is long or its allocation is not mapped yet.
    pub(super) fn start_short_fetch(
        &mut self,
        request: RequestKey,
        (peer, tag): (Peer, u64),
        offer: u64,
        near: &Local,
        far: &Remote,
    ) -> Option<()> {
        let (connection, context) = (&mut self.connections[peer], near.context()?);
        let span = Span { source: 0, destination: near.address, length: far.length };
        let exported = far.exported().filter(|exported| exported.extents.len() == 1 && span.is_short())?;
        let import =
            Wanted { exporter: connection.process.incarnation, exported, index: 0, context }.find()?;
        let source = import.translate(far.address);
        connection.short_fetches += 1;
        let report = Report { length: far.length, path: Path::CudaIpc, sender: connection.id, tag };
        let launch = Launch::Fetch(ShortFetch { peer, request, offer, report, import });
        // SAFETY: the request holds our buffer and the launch the mapping, and the connection's end waits for it.
        unsafe { self.launch_with_others(context, Span { source, ..span }, launch) };
        Some(())
    }

    pub(super) fn finish_short_fetch(&mut self, fetch: ShortFetch, result: Result<()>) {
        let ShortFetch { peer, request, offer, report, import } = fetch;
        // The sender may free its buffer as soon as it hears.
        drop(import);
        let connection = &mut self.connections[peer];
        connection.short_fetches -= 1;
        let result = connection.ending.as_ref().map_or(result, |ending| Err(ending.error.clone()));
        if result.is_ok() {
            connection.ledger.count(report.path, false, report.length);
        }
        let outcome = result.as_ref().map(|()| Some(Mover::CudaIpc)).map_err(Fault::from);
        self.post(peer, &Frame::Settle { offer, outcome });
        self.requests.finish(request, result.map(|()| report));
    }
}
