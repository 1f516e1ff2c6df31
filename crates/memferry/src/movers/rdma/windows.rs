//! Opening windows on our buffers for a peer that reads or writes them by RDMA.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::registrations::Registered;
use super::{KIND, Rails};
use crate::cx::Cx;
use crate::events::Event;
use crate::memory::Local;
use crate::movers::WindowBuffers;
use crate::nic::Access;
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::frame::{Frame, JobError, Rights, WindowRequest, WireError};
use crate::protocol::rails::{Window, nearest};
use crate::sys::blocking::HOST_THREAD;

/// A window whose registrations may not be ready: one for each rail to use, the best first.
struct Opening {
    rights: Rights,
    registrations: Vec<(u8, Registered)>,
}

impl Opening {
    fn new(
        buffer: &Arc<Local>,
        rights: Rights,
        request: &WindowRequest,
        rails: &mut Rails,
    ) -> Result<Self, JobError> {
        // Without a read behind it, a write is sure to land before a later message only if both go through one NIC to
        // the host.
        let chosen = match rights.read {
            true => nearest([&request.costs, rails.costs(buffer.gpu())], request.stripes),
            false if buffer.is_on_gpu() => {
                return Err(JobError::refused("a region of GPU memory is write-only"));
            }
            false => vec![0],
        };
        let access =
            Access { local_write: rights.write, remote_read: rights.read, remote_write: rights.write };
        let register = |rail: usize| {
            // SAFETY: the peer has these rights, and the buffer is deregistered before it goes back to the application.
            (rail as u8, unsafe {
                rails.registrations.register((rail, &rails.rails[rail].domain), buffer, access)
            })
        };
        Ok(Self { rights, registrations: chosen.into_iter().map(register).collect() })
    }

    fn window(&self) -> Result<Option<Window>, JobError> {
        let mut keys = Vec::new();
        for (rail, registered) in &self.registrations {
            let Some(registration) = registered.get()? else { return Ok(None) };
            keys.push((*rail, registration.remote_key));
        }
        Ok(Some(Window { rights: self.rights, keys }))
    }
}

struct Answer {
    peer: PeerId,
    job: u64,
    openings: Result<Vec<Opening>, JobError>,
}

/// The answers that wait for the host thread, by their tokens.
#[derive(Default)]
pub(super) struct WindowServer(FxHashMap<u64, Answer>);

impl WindowServer {
    pub(super) fn open(
        &mut self,
        peer: PeerIndex,
        request: &WindowRequest,
        buffers: WindowBuffers,
        rails: &mut Rails,
        cx: &mut Cx,
    ) {
        let openings = buffers.map_err(JobError::Failed).and_then(|buffers| {
            buffers.iter().map(|(buffer, rights)| Opening::new(buffer, *rights, request, rails)).collect()
        });
        let token = cx.fresh_id();
        self.0.insert(token, Answer { peer: cx.links[peer].id, job: request.job, openings });
        self.answer(token, cx);
    }

    /// Sends the answer with this token, if there is one and its registrations are ready.
    pub(super) fn answer(&mut self, token: u64, cx: &mut Cx) {
        let Some(answer) = self.0.remove(&token) else { return };
        let Ok(peer) = cx.links.live(answer.peer) else { return };
        let windows = match &answer.openings {
            Ok(openings) => openings.iter().map(Opening::window).collect::<Result<Option<_>, _>>(),
            Err(error) => Err(error.clone()),
        };
        match windows.transpose() {
            Some(outcome) => {
                let outcome = outcome.map_err(|error| error.map(|error| WireError::from(&error)));
                cx.post(peer, &Frame::Windows { job: answer.job, outcome });
            }
            None => {
                self.0.insert(token, answer);
                cx.events.push_after_queued_calls(&HOST_THREAD, Event::MoverUnblocked(KIND, token));
            }
        }
    }
}
