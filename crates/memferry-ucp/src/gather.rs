//! Gathering successive puts, or gets, into one batch, which between GPUs is one launch.
//!
//! A batch is submitted by the next progress, flush, fence, close or arming.

use std::sync::Arc;

use memferry::{Access, Batch, Endpoint, Memory, RemoteRegion, Span};

use crate::abi::*;
use crate::call::Call;
use crate::endpoint::Ep;
use crate::key::RemoteKey;
use crate::memory::{Lent, Mapped, Region};
use crate::operation::{Role, Then, Work};
use crate::promise::PATIENCE;
use crate::request::Request;
use crate::rma::Direction;
use crate::status::{Result, Status, StatusPointer};
use crate::worker::Worker;

/// Well within the core's limits on a batch.
const MAX_SPANS: usize = 1 << 19;

/// One copy, of which the remote side is within its key.
pub(crate) struct Piece<'a> {
    pub(crate) local: Memory,
    pub(crate) mapped: Option<&'a Mapped>,
    pub(crate) key: &'a RemoteKey,
    pub(crate) offset: u64,
}

/// Successive copies between the same two buffers.
struct Group {
    /// Of the memory handle, or 0, and of the key.
    serials: [u64; 2],
    /// Without a memory handle, it is the next of the loose buffers.
    local: Option<Arc<Region>>,
    remote: RemoteRegion,
    spans: Vec<Span>,
}

#[derive(Default)]
struct Gather {
    groups: Vec<Group>,
    /// They are registered for this batch alone.
    loose: Vec<Lent>,
    requests: Vec<Request>,
    spans: usize,
}

/// One for each direction.
#[derive(Default)]
pub(crate) struct Gathers([Gather; 2]);

impl Gathers {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.iter().all(|gather| gather.requests.is_empty())
    }
}

impl Gather {
    #[inline]
    fn add(&mut self, ep: &Ep, Piece { local, mapped, key, offset }: Piece<'_>) -> Result<()> {
        let within = mapped.and_then(|mapped| Some((mapped, mapped.offset_of(local)?)));
        let serials = [within.map_or(0, |(mapped, _)| mapped.serial), key.serial];
        let span = Span {
            local: within.map_or(0, |(_, offset)| offset),
            remote: offset,
            length: local.len() as u64,
        };
        match self.groups.last_mut() {
            Some(group) if group.serials == serials && within.is_some() => group.spans.push(span),
            _ => {
                let remote =
                    key.region_on(&ep.endpoint().ok_or(Status(UCS_ERR_NOT_CONNECTED))?)?.into_owned();
                let region = within.map(|(mapped, _)| mapped.region_in(&ep.worker.member)).transpose()?;
                self.loose.extend(region.is_none().then(|| Lent::by_the_program(local)));
                self.groups.push(Group { serials, local: region, remote, spans: vec![span] });
            }
        }
        self.spans += 1;
        Ok(())
    }
}

fn start(
    core: &memferry::Worker,
    endpoint: &Endpoint,
    direction: Direction,
    groups: Vec<Group>,
    loose: Vec<Lent>,
) -> Result<Work> {
    let loose = (!loose.is_empty()).then(|| core.register_all(loose, Access::Read)).transpose()?;
    let (mut batch, mut parts) =
        (Batch::new(), loose.iter().flat_map(|region| (0..).map(|part| region.view().part(part))));
    for Group { local, remote, spans, .. } in &groups {
        batch = match (local, local.is_none().then(|| parts.next()).flatten()) {
            (Some(region), _) => batch.spans(&**region, remote, spans.iter().copied()),
            (None, Some(part)) => batch.spans(part, remote, spans.iter().copied()),
            (None, None) => batch,
        };
    }
    Ok(Work::Plain(match direction {
        Direction::Get => endpoint.get(&batch, None),
        Direction::Put => endpoint.put(&batch, None),
    }))
}

impl Ep {
    /// The copies are one operation of the program's. If one is refused, none is made.
    #[inline]
    pub(crate) fn gather<'a>(
        &self,
        direction: Direction,
        call: &Call,
        copies: impl IntoIterator<Item = Piece<'a>>,
    ) -> Result<StatusPointer> {
        if let Some(status) = self.failure.get() {
            return Err(status);
        }
        let mut gathers = self.gathers.borrow_mut();
        if gathers.is_empty() {
            self.worker.gathering.borrow_mut().push(self.shared());
        }
        let gather = &mut gathers.0[direction as usize];
        let before = (
            gather.groups.len(),
            gather.groups.last().map_or(0, |group| group.spans.len()),
            gather.loose.len(),
        );
        let mut buffer = std::ptr::null();
        for copy in copies {
            buffer = copy.local.as_ptr();
            gather.add(self, copy).inspect_err(|_| {
                gather.groups.truncate(before.0);
                gather.groups.last_mut().into_iter().for_each(|group| group.spans.truncate(before.1));
                gather.loose.truncate(before.2);
            })?;
        }
        let request = self.worker.requests.request_for(call);
        request.note(None, buffer.cast_mut().cast());
        gather.requests.push(request);
        self.is_unflushed.set(true);
        let is_full = gather.spans >= MAX_SPANS;
        drop(gathers);
        match call.has(UCP_OP_ATTR_FLAG_MULTI_SEND) {
            _ if is_full => self.submit_gathered(),
            true => {
                self.worker.promise.make();
                self.worker.wakeup.nudge_after(PATIENCE);
            }
            false => {
                self.worker.promise.end();
                self.worker.wakeup.nudge();
            }
        }
        Ok(request.pointer())
    }

    pub(crate) fn submit_gathered(&self) {
        let Gathers(gathers) = self.gathers.take();
        for (Gather { groups, loose, requests, .. }, direction) in
            gathers.into_iter().zip([Direction::Get, Direction::Put])
        {
            if !requests.is_empty() {
                let member = self.worker.member.clone();
                let work = self.work(move |endpoint| {
                    start(&member.core, endpoint, direction, groups, loose).unwrap_or_else(Work::Ended)
                });
                self.worker.track(work, Then::CompleteAll(requests), Some((self, Role::Owed)));
            }
        }
        self.worker.promise.end();
    }
}

impl Worker {
    /// Says whether there was anything.
    #[inline(always)]
    pub(crate) fn submit_gathered(&self) -> bool {
        let has_any = !self.gathering.borrow().is_empty();
        if has_any {
            self.gathering.take().iter().for_each(|ep| ep.submit_gathered());
        }
        has_any
    }
}
