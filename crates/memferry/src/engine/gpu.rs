//! The worker's work on GPUs: one queue for each context that its buffers are in.

use memferry_cuda::{Context, CopyList, CopyQueue};

use super::staging::Filling;
use super::{Engine, Report, RequestKey};
use crate::Error;
use crate::error::Result;

/// What a launch is for.
pub(super) enum Launch {
    Copy {
        job: u64,
    },
    Stage(Filling),
    /// An inline payload on its way into a receive buffer on the GPU.
    Upload {
        request: RequestKey,
        report: Report,
        _payload: Vec<u8>,
    },
}

impl Engine {
    /// If this succeeds, `on_launch_finished` follows in a later round of progress.
    ///
    /// # Safety
    ///
    /// The list's ranges must stay valid until then.
    pub(super) unsafe fn launch(
        &mut self,
        context: &'static Context,
        list: CopyList,
        launch: Launch,
    ) -> Result<()> {
        let index = match self.gpu_queues.iter().position(|queue| queue.context().id() == context.id()) {
            Some(index) => index,
            None => {
                self.gpu_queues.push(CopyQueue::new(context, self.settings.gpu_share).map_err(Error::cuda)?);
                self.gpu_queues.len() - 1
            }
        };
        // SAFETY: the caller vouches for the ranges.
        unsafe { self.gpu_queues[index].submit(list, launch) };
        self.on_gpu += 1;
        Ok(())
    }

    pub(super) fn upload(
        &mut self,
        context: &'static Context,
        payload: Vec<u8>,
        to: u64,
        (request, report): (RequestKey, Report),
    ) {
        let mut list = CopyList::default();
        list.push_span(payload.as_ptr() as u64, to, payload.len() as u64);
        let upload = Launch::Upload { request, report, _payload: payload };
        // SAFETY: the launch holds the payload, and the request, which it finishes, holds the destination.
        let launched = unsafe { self.launch(context, list, upload) };
        if let Err(error) = launched {
            self.requests.finish(request, Err(error));
        }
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
        busy
    }

    pub(super) fn on_launch_finished(&mut self, launch: Launch, result: Result<()>) {
        if let Launch::Copy { job } | Launch::Stage(Filling { job, .. }) = launch {
            self.jobs.entry(job).and_modify(|job| job.on_gpu -= 1);
        }
        match (launch, result) {
            (Launch::Copy { job }, Ok(())) => self.settle_job(job),
            (Launch::Copy { job }, Err(error)) => self.stop_job(job, error),
            (Launch::Stage(filling), result) => self.on_staged(filling, result),
            (Launch::Upload { request, report, .. }, result) => {
                self.requests.finish(request, result.map(|()| report))
            }
        }
    }
}
