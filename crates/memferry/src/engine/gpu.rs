//! The worker's work on GPUs: one queue for each context that its buffers are in.

use std::sync::Arc;

use memferry_cuda::{Context, CopyList, CopyQueue, Span};

use super::piping::Load;
use super::shortcuts::ShortFetch;
use super::staging::Filling;
use super::{Engine, Peer, PeerId, Report, RequestKey};
use crate::Error;
use crate::error::Result;
use crate::memory::imports::Import;
use crate::protocol::frame::Frame;

/// What a launch is for.
pub(super) enum Launch {
    Copy {
        job: u64,
    },
    Fetch(ShortFetch),
    Stage(Filling),
    Pipe(Load),
    Pack {
        job: u64,
        parcel: u64,
    },
    Unpack {
        job: u64,
        peer: Peer,
        parcel: u64,
        imports: Vec<Arc<[Import]>>,
    },
    /// An inline payload on its way into a receive buffer on the GPU.
    Upload {
        purpose: Uploaded,
        payload: Vec<u8>,
    },
}

pub(super) enum Uploaded {
    Message(RequestKey, Report),
    /// Of the byte stream from this peer.
    Bytes(PeerId),
}

impl Engine {
    /// `on_launch_finished` follows: in a later round of progress, or at once if there is no queue to be had.
    ///
    /// # Safety
    ///
    /// The list's ranges must stay valid until then.
    pub(super) unsafe fn launch(
        &mut self,
        context: &'static Context,
        list: impl Into<Arc<CopyList>>,
        launch: Launch,
    ) {
        // SAFETY: the caller vouches for the ranges.
        self.give_to_queue(context, launch, |queue, launch| unsafe { queue.submit(list, launch) });
    }

    /// The same, for a short copy that a kernel can make. The queue holds it, so that its neighbours can share its launch.
    ///
    /// # Safety
    ///
    /// As for `launch`.
    pub(super) unsafe fn launch_with_others(
        &mut self,
        context: &'static Context,
        span: Span,
        launch: Launch,
    ) {
        // SAFETY: the caller vouches for the ranges.
        self.give_to_queue(context, launch, |queue, launch| unsafe { queue.hold(span, launch) });
    }

    /// At the end of an application's call. A GPU that is busy loses nothing by waiting for more.
    pub(super) fn start_held_copies(&mut self) {
        self.gpu_queues.iter_mut().for_each(CopyQueue::start_if_idle);
    }

    fn give_to_queue(
        &mut self,
        context: &'static Context,
        launch: Launch,
        give: impl FnOnce(&mut CopyQueue<Launch>, Launch),
    ) {
        let index = self.gpu_queues.iter().position(|queue| queue.context().id() == context.id());
        let queue = match index {
            Some(index) => &mut self.gpu_queues[index],
            None => match CopyQueue::new(context, self.settings.gpu_share) {
                Ok(queue) => {
                    self.has_new_queue = true;
                    self.gpu_queues.push_mut(queue)
                }
                Err(error) => return self.on_launch_finished(launch, Err(Error::cuda(error))),
            },
        };
        give(queue, launch);
        self.on_gpu += 1;
    }

    pub(super) fn upload(&mut self, context: &'static Context, payload: Vec<u8>, to: u64, purpose: Uploaded) {
        let mut list = CopyList::default();
        list.push_span(payload.as_ptr() as u64, to, payload.len() as u64);
        // SAFETY: the launch holds the payload, and a request that waits for it holds the destination.
        unsafe { self.launch(context, list, Launch::Upload { purpose, payload }) };
    }

    /// Ours, or a peer's that copies for us.
    pub(super) fn waits_for_a_gpu(&self) -> bool {
        self.on_gpu > 0 || self.jobs.values().any(|job| job.awaits_peer && job.leg.context().is_some())
    }

    pub(super) fn has_launches(&self) -> bool {
        self.gpu_queues.iter().any(|queue| !queue.is_idle())
    }

    pub(super) fn poll_gpus(&mut self) -> bool {
        let mut busy = false;
        for index in 0..self.gpu_queues.len() {
            while let Some((launch, result)) = self.gpu_queues[index].poll() {
                (self.on_gpu, busy) = (self.on_gpu - 1, true);
                let filling = if let Launch::Stage(filling) = launch { Some(filling) } else { None };
                self.on_launch_finished(launch, result.map_err(Error::cuda));
                filling.into_iter().for_each(|filling| self.resume_packing(filling));
            }
        }
        if std::mem::take(&mut self.has_new_queue) {
            self.gpu_queues.retain(|queue| !queue.is_idle() || queue.context().is_alive());
        }
        busy
    }

    pub(super) fn on_launch_finished(&mut self, launch: Launch, result: Result<()>) {
        let job = match launch {
            Launch::Upload { purpose: Uploaded::Bytes(sender), payload } => {
                return self.on_bytes_moved(sender, payload.len() as u64, result.map(|()| None));
            }
            Launch::Upload { purpose: Uploaded::Message(request, report), .. } => {
                return self.requests.finish(request, result.map(|()| report));
            }
            Launch::Fetch(fetch) => return self.finish_short_fetch(fetch, result),
            Launch::Copy { job } => job,
            Launch::Stage(filling) => {
                self.on_staged(filling, result.is_ok());
                filling.job
            }
            Launch::Pipe(load) => {
                self.on_loaded(load, result.is_ok());
                load.job
            }
            Launch::Pack { job, parcel } => {
                self.on_packed(job, parcel, result.is_ok());
                job
            }
            Launch::Unpack { job, peer, parcel, imports } => {
                drop(imports);
                self.post(peer, &Frame::ParcelFree { parcel });
                job
            }
        };
        self.jobs.entry(job).and_modify(|job| job.on_gpu -= 1);
        match result {
            Ok(()) => self.settle_job(job),
            Err(error) => self.stop_job(job, error),
        }
    }
}
