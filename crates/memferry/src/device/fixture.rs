//! GPUs for unit tests.

use memferry_testkit::{cuda as application, in_own_process, sim};

use super::cuda::Stream;
use super::{Gpu, StreamEvent};

/// Runs the calling test in a process of its own, in a context of the simulated driver. There a process may open its own
/// IPC handles, so one thread can play both peers.
pub(crate) fn on_simulated_gpu(body: impl FnOnce(Gpu)) {
    let library = sim::library();
    let environment = [
        ("MEMFERRY_CUDA_LIBRARY", library.as_os_str()),
        ("MEMFERRY_SIM_OWN_IPC", "1".as_ref()),
        ("CUDA_VISIBLE_DEVICES", "0".as_ref()),
    ];
    in_own_process(&environment, || in_primary_context(body));
}

pub(super) fn in_primary_context(body: impl FnOnce(Gpu)) {
    let _current = application::enter(application::primary(0));
    body(Gpu::any().unwrap());
}

/// An event behind work of the application's, which finishes only once the second value is dropped.
pub(crate) fn unfinished_work() -> (StreamEvent, application::StreamHold) {
    let stream = application::Stream::create();
    let hold = stream.hold();
    // SAFETY: the stream is never destroyed.
    let stream = unsafe { Stream::inspect(stream.as_raw() as usize) }.unwrap();
    (stream.record_event().unwrap().expect("the stream has work"), hold)
}
