//! Reading links and sockets, and handing what comes to whoever deals with it.

use super::receives::Streak;
use super::resting::Polling;
use super::{Engine, Peer, Report};
use crate::Error;
use crate::error::Result;
use crate::link::{Incoming, Link, Medium};
use crate::protocol::budget::Account;
use crate::protocol::frame::{Body, Frame};
use crate::protocol::matching::Label;
use crate::protocol::signal::{MAX_SIGNAL, Signal};
use crate::sys::socket::Reading;

/// One busy peer gets this many records read before the next has its turn.
const RECORDS_PER_TURN: usize = 32;
/// Setting a turn of longer ones aside would take more than receiving them.
const LONG_MESSAGE: usize = 1024;
/// More than a ring holds.
const RECORDS_PER_DRAIN: usize = 1 << 16;

#[derive(PartialEq, Eq)]
enum Read {
    Nothing,
    Something,
    /// It filled the only receive, or was long and found none. What follows is better left in the ring than copied aside.
    Enough,
}

impl Engine {
    /// Without `with_bulk`, pipes wait for a later round.
    #[inline]
    pub(super) fn poll_links(&mut self, with_bulk: bool) -> bool {
        if !self.network.peers.is_empty() || self.roster.resting > 0 {
            self.look_at_network();
        }
        let (mut any_busy, mut index) = (false, 0);
        while let Some(&peer) = self.roster.polled.get(index) {
            let mut busy = false;
            for _ in 0..RECORDS_PER_TURN {
                let read = self.read_link(peer);
                busy |= read != Read::Nothing;
                if read != Read::Something {
                    break;
                }
            }
            let connection = &mut self.connections[peer];
            connection.pulse.was_heard |= busy;
            if connection.placement.over_tcp
                | !connection.outbox.is_empty()
                | (connection.polling != Polling::Active)
            {
                busy = self.finish_turn(peer, busy, with_bulk);
            }
            (any_busy, index) = (any_busy | busy, index + 1);
        }
        if with_bulk {
            self.rest_idle_links();
        }
        any_busy
    }

    #[inline(never)]
    fn finish_turn(&mut self, peer: Peer, mut busy: bool, with_bulk: bool) -> bool {
        if self.connections[peer].placement.over_tcp {
            busy = self.serve_network(peer, busy, with_bulk);
        }
        if !self.connections[peer].outbox.is_empty() {
            busy |= self.flush_outbox(peer);
        }
        if busy {
            self.rouse(peer);
        }
        busy
    }

    pub(super) fn drain_link(&mut self, peer: Peer) {
        self.rouse(peer);
        for _ in 0..RECORDS_PER_DRAIN {
            if self.connections[peer].polling == Polling::Never || self.read_link(peer) == Read::Nothing {
                break;
            }
            self.connections[peer].pulse.was_heard = true;
        }
    }

    /// Without waiting to be told that its socket is ready.
    pub(super) fn read_link_now(&mut self, peer: Peer) {
        self.connections[peer].tcp().into_iter().for_each(|link| link.try_reading());
        self.drain_link(peer);
        // That may have been the end of its stream.
        self.attention.left_over |= self.connections[peer].tcp().is_some_and(|link| link.hang_up().is_some());
    }

    #[inline(always)]
    fn read_link(&mut self, peer: Peer) -> Read {
        self.read_record(peer).unwrap_or_else(|violation| {
            self.break_off(peer, violation);
            Read::Nothing
        })
    }

    #[inline(always)]
    fn read_record(&mut self, peer: Peer) -> Result<Read> {
        let connection = &mut self.connections[peer];
        let Some(link) = &mut connection.link else { return Ok(Read::Nothing) };
        let record = match link.peek()? {
            None => return Ok(Read::Nothing),
            Some(Incoming::Tagged(record)) => record,
            Some(Incoming::Frame) => {
                return self.read_frame(peer).map(|()| Read::Something);
            }
        };
        let (tag, length, sender) = (record.tag, record.length, connection.id);
        if let Some((spot, posted)) = self.receives.find(Label { tag, sender: sender.0 })
            && !posted.local.is_on_gpu()
            && posted.gate == 0
            && length as u64 <= posted.local.length
        {
            connection.holdings.admit(Account::Tagged, length as u64)?;
            // SAFETY: the pending receive holds host memory of at least that length.
            unsafe { record.copy_to(posted.local.address as *mut u8) };
            link.expect_to_send();
            link.advance(length);
            let path = link.inline_path();
            connection.ledger.count(path, false, length as u64);
            self.requests.finish(posted.request, Ok(Report { length: length as u64, path, sender, tag }));
            self.receives.take_at(spot);
            self.streak = Streak { peer, left: RECORDS_PER_TURN };
            if let Some(amount) = connection.holdings.release(Account::Tagged, length as u64) {
                self.post_credit(peer, Account::Tagged, amount);
            }
            return Ok(if self.receives.is_empty() { Read::Enough } else { Read::Something });
        }
        let mut bytes = Vec::new();
        record.append_to(&mut bytes);
        link.advance(length);
        self.on_unmatched_record(peer, tag, bytes)
    }

    #[inline(never)]
    fn on_unmatched_record(&mut self, peer: Peer, tag: u64, bytes: Vec<u8>) -> Result<Read> {
        let is_long = bytes.len() > LONG_MESSAGE;
        self.on_message(peer, tag, None, Body::Inline(bytes.into()))?;
        Ok(if is_long && self.receives.is_empty() { Read::Enough } else { Read::Something })
    }

    #[inline(never)]
    fn read_frame(&mut self, peer: Peer) -> Result<()> {
        let Some(link) = &mut self.connections[peer].link else { return Ok(()) };
        let Some(frame) = link.read_frame()? else { return Ok(()) };
        self.attention.urgent += u64::from(frame.is_urgent());
        let connection = &mut self.connections[peer];
        let is_ending = connection.ending.is_some();
        match frame {
            Frame::Abilities(rights) => connection.placement.peer_vm = rights,
            Frame::Notify(bytes) => {
                connection.holdings.admit(Account::Notifications, bytes.len() as u64)?;
                self.notifications.push((connection.id, bytes.into_vec()));
                self.requests.news += 1;
            }
            Frame::Message { tag, header, body } => self.on_message(peer, tag, header, body)?,
            Frame::Bytes(body) => self.on_bytes(peer, body)?,
            Frame::Fetched { transfer, outcome } => self.on_fetched(peer, transfer, outcome),
            Frame::Settle { offer, outcome } => self.on_settle(peer, offer, outcome),
            Frame::Released(region) => self.on_released(peer, region),
            Frame::Assisted { job, outcome } => self.on_assisted(peer, job, outcome)?,
            Frame::Flushed => self.on_flushed(peer),
            Frame::Heartbeat => {}
            // The rest ask for work, which a connection that is ending does not take on.
            _ if is_ending => {}
            Frame::Credit { account, amount } => self.on_credit(peer, account, amount),
            Frame::Flush => self.post(peer, &Frame::Flushed),
            Frame::Ready { offer, outcome } => self.on_ready(peer, offer, outcome),
            Frame::Withdraw { offer } => self.on_withdraw(peer, offer),
            Frame::Open(region) => self.on_open(peer, region),
            Frame::Opened { region, grant } => self.on_opened(peer, region, grant)?,
            Frame::Revoke { region, leased, extents } => self.on_revoke(peer, region, leased, extents),
            Frame::Atomic { transfer, place, offset, update } => {
                self.on_atomic(peer, transfer, place, offset, update)
            }
            Frame::Confirm { transfer } => self.post(peer, &Frame::Confirmed { transfer }),
            Frame::Confirmed { transfer } => self.on_confirmed(peer, transfer),
            Frame::Describe { question, extent } => self.on_describe(peer, question, &extent),
            Frame::Described { question, refusal } => self.on_described(peer, question, refusal)?,
            Frame::Unmap { extents } => self.unmap(peer, extents),
            Frame::Forget { loan } => self.on_forget(peer, loan),
            Frame::Assist(assist) => self.on_assist(peer, assist)?,
            Frame::Share { ticket, assist, .. } => self.on_share(peer, ticket, assist)?,
            Frame::Abort { job } => self.on_abort(peer, job),
            Frame::Chunk { job, from_initiator, slot, length } => {
                self.on_chunk(peer, (job, from_initiator), slot, length)?
            }
            Frame::SlotFree { slot } => self.on_slot_free(peer, slot),
            Frame::Parcel { job, from_initiator, parcel, memory } => {
                self.on_parcel(peer, (job, from_initiator), parcel, memory)?
            }
            Frame::ParcelFree { parcel } => self.on_parcel_free(peer, parcel),
            Frame::Rdma(step) => self.on_rdma_step(peer, step)?,
            Frame::Expose { job, direction, targets, costs, stripes } => {
                self.on_expose(peer, job, direction, &targets, &costs, stripes)?
            }
            Frame::Exposed { job, outcome } => self.on_exposed(peer, job, outcome)?,
            Frame::Slots { address, key } => self.on_slots(peer, address, key),
        }
        Ok(())
    }

    /// Reads a connection's socket, and looks whether its process is still there.
    pub(super) fn read_signals(&mut self, peer: Peer) {
        if !self.connections.contains(peer) {
            return;
        }
        self.rouse(peer);
        let _ = self.advance_dial(peer);
        // Asked first, so that a goodbye sent just before the exit is not missed.
        let exited = self.has_exited(peer);
        if self.drain_socket(peer) || exited {
            self.on_hang_up(peer, exited);
        }
    }

    /// Says whether the stream has ended.
    pub(super) fn drain_socket(&mut self, peer: Peer) -> bool {
        let connection = &mut self.connections[peer];
        let Some(Link { medium: Medium::Shm(link), .. }) = &connection.link else { return false };
        loop {
            match link.socket.receive(&mut [0; MAX_SIGNAL]) {
                Reading::Nothing => return false,
                Reading::End => return true,
                Reading::Message(bytes, descriptor) => match Signal::decode(bytes) {
                    Some(Signal::Loan(loan)) if connection.ending.is_none() => {
                        connection.loans.borrow(loan, descriptor)
                    }
                    Some(Signal::Descriptor(question)) => {
                        connection.questions.take_descriptor(question, descriptor)
                    }
                    Some(Signal::Goodbye) => connection.said_goodbye = true,
                    _ => {}
                },
            }
        }
    }
}

pub(super) fn unknown_job() -> Error {
    Error::protocol("it names a job that it has no part in")
}
