//! Checking a peer's request for a copy. The peer has checked it too, but the safety of our memory must not depend on
//! that.

use std::sync::Arc;

use crate::cx::Cx;
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Local;
use crate::movers::{Leg, Piece};
use crate::peer_id::PeerIndex;
use crate::protocol::frame::{CopyItem, CopyRequest, Frame, JobError, WireError};
use crate::protocol::order::MAX_RUNNING;
use crate::protocol::placement::Placement;
use crate::protocol::select::PathKind;
use crate::protocol::shape::Side;

/// The most copies that we make for one peer at a time. A peer runs at most `MAX_RUNNING` gets and puts, which have a copy
/// for each route, and it may be fetching our messages besides.
const MAX_SERVED: usize = 16 * MAX_RUNNING;

pub(super) fn check_room(served: usize) -> Result<()> {
    if served < MAX_SERVED {
        return Ok(());
    }
    Err(Error::new(ErrorKind::System, format!("{MAX_SERVED} copies are pending for this connection already")))
}

pub(super) fn check_request(
    request: &CopyRequest,
    placement: &Placement,
    is_number_taken: bool,
) -> Result<()> {
    let is_possible = match request.kind {
        PathKind::InProcess | PathKind::Rdma => false,
        PathKind::CudaIpc | PathKind::GpuStaged => {
            placement.switches.cuda_ipc && (placement.is_on_one_host() || !placement.switches.encrypt)
        }
        PathKind::Mapped | PathKind::ProcessVm | PathKind::Staged => !placement.over_tcp,
        PathKind::RdmaStaged => placement.over_rdma,
        PathKind::Tcp => placement.over_tcp,
    };
    if !is_possible || request.items.is_empty() || is_number_taken {
        return Err(Error::protocol("its request for a copy is malformed"));
    }
    Ok(())
}

/// Pairs each item with its buffer of ours, and checks that its shape fits both sides.
pub(super) fn leg_of(
    peer: PeerIndex,
    request: CopyRequest,
    buffers: Vec<Arc<Local>>,
    cx: &mut Cx,
) -> Result<Leg> {
    let piece = |(CopyItem { target, memory, shape }, local): (CopyItem, Arc<Local>)| {
        let remote = cx.resolve(peer, memory)?;
        let size = shape.measure()?;
        size.check(Side::Target, local.length)?;
        size.check(Side::Initiator, remote.length)?;
        shape.check_alignment(Side::Target, local.address)?;
        shape.check_alignment(Side::Initiator, remote.alignment_bits())?;
        if size.bytes == 0 {
            return Err(Error::protocol("it asks for an empty copy"));
        }
        Ok(Piece { local, remote: Arc::new(remote), target, shape, bytes: size.bytes })
    };
    let pieces = request.items.into_iter().zip(buffers).map(piece).collect::<Result<_>>()?;
    Ok(Leg { side: Side::Target, direction: request.direction, priority: request.priority, pieces })
}

pub(super) fn check_one_context(leg: &Leg) -> Result<()> {
    let context = leg.gpu().map(Device::id);
    match leg.pieces.iter().all(|piece| piece.local.gpu().map(Device::id) == context) {
        true => Ok(()),
        false => Err(Error::protocol("it asks for one copy in two CUDA contexts")),
    }
}

pub(super) fn answer(peer: PeerIndex, job: u64, error: Option<JobError>, cx: &mut Cx) {
    let outcome = error.map_or(Ok(()), |error| Err(error.map(|error| WireError::from(&error))));
    cx.post(peer, &Frame::Copied { job, outcome });
}
