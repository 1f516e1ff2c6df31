//! What becomes of messages as a connection is made and closed, and as the worker stops.

use super::{Arrival, Messaging};
use crate::cx::Cx;
use crate::error::{Error, ErrorKind};
use crate::memory::Local;
use crate::peer_id::{PeerId, PeerIndex};
use crate::protocol::budget::OVERHEAD;
use crate::transfers::Transfers;

impl Messaging {
    /// Sets up the budgets of a connection that now has its link, and sends what was queued meanwhile.
    pub(crate) fn add_peer(&mut self, peer: PeerIndex, cx: &mut Cx) {
        self.budgets.add_peer(peer, cx.settings.receive_budget);
        self.sender.add_peer(peer, cx);
        self.send_queued(peer, cx);
    }

    /// Fails the sends that are still queued, and gives up on the payloads that are still with the peer.
    pub(crate) fn close_peer(
        &mut self,
        peer: PeerIndex,
        error: &Error,
        transfers: &mut Transfers,
        cx: &mut Cx,
    ) {
        let sender = cx.links[peer].id;
        // The application may have dropped the requests of throttled sends, expecting them to go at once like other
        // small sends.
        let throttled = self.offers.throttled(peer);
        if throttled > 0 && error.kind() == ErrorKind::Closed {
            log!(
                WARN,
                "{} is closing with {throttled} small sends pending, which were past its receive_budget; \
                 wait for each send, since a flush does not wait for them to be received",
                cx.links.label(sender),
            );
        }
        self.sender.close_peer(peer, error, cx);
        self.offers.eager_on_gpu[peer].fail_flushes(error, cx);
        self.retain_arrivals(sender, |arrival| {
            if arrival.payload.offer().is_some() {
                arrival.lose(error);
            }
            true
        });
        self.deliveries.fail_offers_of(sender, error, cx);
        self.with_byte_streams_of(sender, transfers, cx, |stream, budgets, cx| {
            stream.lose_offers(error, budgets, cx)
        });
    }

    /// Nothing more will be read from the peer, so the flushes, reads and receives that wait for it end.
    pub(crate) fn end_input(&mut self, peer: PeerIndex, transfers: &mut Transfers, cx: &mut Cx) {
        let sender = cx.links[peer].id;
        let error = cx.links.reason(sender);
        let said_goodbye = cx.links[peer].heard_goodbye();
        // A peer that closes answers no flush, but reads on until our goodbye.
        self.sender.finish_flushes(peer, if said_goodbye { Ok(()) } else { Err(error.clone()) }, cx);
        self.drop_trailing_losses(sender);
        self.with_byte_streams_of(sender, transfers, cx, |_, _, _| ());
        for posted in self.tagged.remove_receives_from(sender) {
            cx.requests.finish(posted.request, Err(error.clone()));
        }
    }

    /// Whether a thread of ours is reading the buffer of a send to this peer.
    pub(crate) fn has_local_work(&self, peer: PeerIndex) -> bool {
        self.offers.eager_on_gpu[peer].has_downloads()
    }

    /// Fails the sends to a closing peer whose buffers it can no longer reach.
    pub(crate) fn stop_awaiting(
        &mut self,
        peer: PeerIndex,
        is_out_of_reach: impl Fn(&Local) -> bool,
        cx: &mut Cx,
    ) {
        self.offers.stop_awaiting(peer, is_out_of_reach, cx);
    }

    /// Forgets a connection. What the peer sent stays until it is taken, within one limit for all peers that have left.
    pub(crate) fn remove_peer(&mut self, peer: PeerIndex, transfers: &mut Transfers, cx: &mut Cx) {
        let sender = cx.links[peer].id;
        self.sender.remove_peer(peer);
        self.offers.remove_peer(peer);
        let mut set_aside = 0;
        self.with_byte_streams_of(sender, transfers, cx, |stream, _, _| {
            set_aside += stream.charge_set_aside()
        });
        let mut envelopes = 0;
        self.tagged.retain_messages_from(sender, |arrival| {
            envelopes += u64::from(arrival.is_lost());
            true
        });
        self.budgets.remove_peer(sender, set_aside + envelopes * OVERHEAD);
        while let Some((oldest, bytes)) = self.budgets.evict_departed(sender, cx.settings.receive_budget) {
            self.drop_unread(oldest, bytes, transfers, cx);
        }
    }

    /// Fails every receive and read. The worker has begun to close its connections.
    pub(crate) fn shut_down(&mut self, error: &Error, transfers: &mut Transfers, cx: &mut Cx) {
        for posted in self.tagged.remove_all_receives() {
            cx.requests.finish(posted.request, Err(error.clone()));
        }
        for sender in self.byte_streams.senders() {
            self.discard_bytes(sender, error.clone(), transfers, cx);
        }
    }

    /// Frees what nobody can take any more.
    pub(crate) fn clear(&mut self) {
        self.tagged.clear_messages();
        self.active.clear();
        self.notifications = Default::default();
    }

    fn retain_arrivals(&mut self, sender: PeerId, mut keep: impl FnMut(&mut Arrival) -> bool) {
        self.tagged.retain_messages_from(sender, &mut keep);
        self.active.retain_from(sender, &mut keep);
    }

    /// Drops the sender's lost messages that no whole message of that sender follows. They leave no gap in its order,
    /// so they need not fail a receive.
    fn drop_trailing_losses(&mut self, sender: PeerId) {
        let mut whole_to_come = 0;
        self.retain_arrivals(sender, |arrival| {
            whole_to_come += usize::from(!arrival.is_lost());
            true
        });
        self.retain_arrivals(sender, |arrival| {
            whole_to_come -= usize::from(!arrival.is_lost());
            !arrival.is_lost() || whole_to_come > 0
        });
    }

    /// Drops all that a departed peer had sent. Its oldest tagged message stays as a lost one, so that a receive from
    /// any peer learns of the loss too.
    fn drop_unread(&mut self, sender: PeerId, bytes: u64, transfers: &mut Transfers, cx: &mut Cx) {
        let message = format!(
            "{bytes} bytes that {} sent before it left were dropped unread, because peers that have left \
             may hold only four times the receive_budget between them, or 16 MiB if that is more; take their \
             messages sooner, or raise it",
            cx.links.label(sender),
        );
        log!(WARN, "{message}");
        let error = Error::new(ErrorKind::PeerLost, message);
        cx.links.amend_reason(sender, error.clone());
        let mut is_first = true;
        self.tagged.retain_messages_from(sender, |arrival| {
            arrival.lose(&error);
            std::mem::take(&mut is_first)
        });
        self.active.retain_from(sender, |_| false);
        self.notifications.retain_from(sender.0, |_| false);
        self.discard_bytes(sender, error, transfers, cx);
    }
}
