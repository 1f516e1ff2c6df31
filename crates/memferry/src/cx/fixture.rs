//! A `Cx` for the unit tests of one module, with no engine around it. The test hands the module its frames and events, reads
//! what it posted from a [`FakePeer`], and moves time with [`Cx::advance_clock`].

use tracing::level_filters::LevelFilter;

use super::Cx;
use crate::error::ErrorKind;
use crate::link::fixture::FakePeer;
use crate::requests::{Report, RequestKey};
use crate::settings::Settings;
use crate::{logging, sys};

pub(crate) fn new_cx(settings: &[(&str, &str)]) -> Cx {
    // The test harness cannot capture what the log thread writes.
    logging::set_level(LevelFilter::OFF);
    // Without copy threads, a test takes the same steps on a machine of any size.
    let settings = [("copy_threads", "0")].iter().chain(settings);
    let settings: Vec<_> = settings.map(|&(name, value)| (name.into(), value.into())).collect();
    Cx::new(sys::random().unwrap(), Settings::resolve(&settings).unwrap()).unwrap()
}

pub(crate) fn connect(cx: &mut Cx) -> FakePeer {
    FakePeer::connect(&mut cx.links, &mut cx.events)
}

/// Takes the report of a request that must have succeeded.
#[track_caller]
pub(crate) fn success(cx: &mut Cx, request: RequestKey) -> Report {
    assert!(cx.requests.is_finished(request), "the request is pending");
    cx.requests.take(request).unwrap()
}

/// Takes the error of a request that must have failed.
#[track_caller]
pub(crate) fn failure(cx: &mut Cx, request: RequestKey) -> ErrorKind {
    assert!(cx.requests.is_finished(request), "the request is pending");
    cx.requests.take(request).err().expect("the request succeeded").kind()
}
