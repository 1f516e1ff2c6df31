//! One side's part in opening a queue pair, by an exchange of [`PairStep`]s: create it, connect it, and probe it.

use std::time::{Duration, Instant};

use super::bulk_pair::BulkPair;
use super::nics::{OpenPort, unreachable};
use super::{KIND, token_of};
use crate::cx::Cx;
use crate::error::{Error, ErrorKind, Result};
use crate::events::{Event, Pending, Wakeup};
use crate::nic::Destination;
use crate::peer_id::PeerIndex;
use crate::protocol::rails::{PairId, PairStep, PortInfo};
use crate::sys::blocking::{HOST_THREAD, MayBlock};

/// How long a probe has to get through. A lost packet is sent again after a second, so this allows for two.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// On RoCE, connecting looks up the neighbour and gives up after a second, which happens when a large job starts. So it
/// is tried this many times.
pub(super) const CONNECT_ATTEMPTS: u8 = 5;
/// Those attempts stop after `connect_timeout` divided by this, which leaves time for other rails and for TCP.
const CONNECT_TIMEOUT_DIVISOR: u32 = 6;
const NO_PACKET: &str = "no packet passes between it and the peer's port: check their GIDs, their routes, the MTU of \
                         each switch, and any firewall";

enum Stage {
    Creating(Pending<Result<BulkPair>>),
    Created(BulkPair),
    Connecting(Pending<(BulkPair, Result<()>)>),
    Connected(BulkPair),
    Probing(BulkPair, Instant),
    Passed(BulkPair),
}

pub(super) enum Progress {
    Waiting(Opening),
    /// It has advanced, and the peer must be told this step, if any.
    Advanced(Opening, Option<PairStep>),
    Open(BulkPair),
}

/// A queue pair that is being opened. Destroying one can block, so the host thread should drop this.
pub(super) struct Opening {
    stage: Stage,
    state: State,
}

struct State {
    peer: PeerIndex,
    /// The address of the peer's queue pair. Its number is filled in once the peer has sent that.
    destination: Destination,
    attempts_left: u8,
    began: Instant,
    /// These three are what the peer has reported of its own queue pair.
    peers_number: Option<u32>,
    is_peer_connected: bool,
    has_peer_passed: bool,
}

/// Makes a call on the host thread, after which the mover advances this peer's set-up or queue pairs.
pub(super) fn run_on_host_thread<T: Send + 'static>(
    peer: PeerIndex,
    cx: &mut Cx,
    call: impl FnOnce(&MayBlock) -> T + Send + 'static,
) -> Pending<T> {
    cx.events.run_blocking(&HOST_THREAD, Event::MoverUnblocked(KIND, token_of(peer)), call)
}

impl Opening {
    pub(super) fn begin(
        peer: PeerIndex,
        id: PairId,
        (ours, theirs): (OpenPort, PortInfo),
        sequence: u32,
        cx: &mut Cx,
    ) -> Self {
        let state = State {
            peer,
            destination: ours.destination(&theirs, 0, sequence),
            attempts_left: CONNECT_ATTEMPTS,
            began: cx.now(),
            peers_number: None,
            is_peer_connected: false,
            has_peer_passed: false,
        };
        let creating =
            run_on_host_thread(peer, cx, move |may_block| BulkPair::new(id, &ours, &theirs, may_block));
        Self { stage: Stage::Creating(creating), state }
    }

    /// Returns the cause if the step is the peer's failure.
    pub(super) fn record_peers_step(&mut self, step: PairStep) -> Result<(), String> {
        match step {
            PairStep::Created(number) => self.state.peers_number = Some(number),
            PairStep::Connected => self.state.is_peer_connected = true,
            PairStep::Passed => self.state.has_peer_passed = true,
            PairStep::Failed(cause) => return Err(cause),
        }
        Ok(())
    }

    /// Whether its probe is under way, and so may time out.
    pub(super) fn has_deadline(&self) -> bool {
        matches!(self.stage, Stage::Probing(..))
    }

    /// A queue pair that cannot be armed has failed, which its probe shows.
    pub(super) fn arm(&mut self) {
        if let Stage::Probing(pair, _) = &mut self.stage {
            let _ = pair.arm();
        }
    }

    pub(super) fn advance(self, cx: &mut Cx) -> Result<Progress> {
        let Self { stage, mut state } = self;
        let waiting = |stage, state| Ok(Progress::Waiting(Self { stage, state }));
        let (stage, step) = match stage {
            Stage::Creating(call) => {
                let Some(pair) = call.take().transpose()? else {
                    return waiting(Stage::Creating(call), state);
                };
                let step = PairStep::Created(pair.number());
                (Stage::Created(pair), Some(step))
            }
            Stage::Created(mut pair) if let Some(number) = state.peers_number => {
                let destination = Destination { number, ..state.destination };
                state.attempts_left -= 1;
                let connect = move |may_block: &MayBlock| {
                    let outcome = pair.connect(&destination, may_block);
                    (pair, outcome)
                };
                (Stage::Connecting(run_on_host_thread(state.peer, cx, connect)), None)
            }
            Stage::Connecting(call) => match call.take() {
                None => return waiting(Stage::Connecting(call), state),
                Some((pair, Ok(()))) => (Stage::Connected(pair), Some(PairStep::Connected)),
                Some((pair, Err(error)))
                    if error.kind() == ErrorKind::TimedOut && state.may_try_again(cx) =>
                {
                    (Stage::Created(pair), None)
                }
                Some((pair, Err(error))) => return Err(discard(pair, error)),
            },
            Stage::Connected(mut pair) if state.is_peer_connected => {
                if let Err(error) = pair.probe() {
                    return Err(discard(pair, error));
                }
                cx.events.request(Wakeup::Poll);
                cx.events.request(Wakeup::Sweep);
                (Stage::Probing(pair, cx.now() + PROBE_TIMEOUT), None)
            }
            Stage::Probing(mut pair, until) => match pair.poll() {
                Ok(Some(_)) => (Stage::Passed(pair), Some(PairStep::Passed)),
                Ok(None) if cx.now() < until => return waiting(Stage::Probing(pair, until), state),
                _ => return Err(discard(pair, unreachable(NO_PACKET))),
            },
            Stage::Passed(pair) if state.has_peer_passed => return Ok(Progress::Open(pair)),
            stage => return waiting(stage, state),
        };
        Ok(Progress::Advanced(Self { stage, state }, step))
    }
}

impl State {
    fn may_try_again(&self, cx: &Cx) -> bool {
        self.attempts_left > 0
            && cx.now() - self.began < cx.settings.connect_timeout / CONNECT_TIMEOUT_DIVISOR
    }
}

/// Has the host thread destroy a queue pair that failed, and passes the cause on.
fn discard(pair: BulkPair, cause: Error) -> Error {
    HOST_THREAD.run(|_| drop(pair));
    cause
}
