//! The eager offers that have arrived unmatched, and whose payloads we have not asked for.
//!
//! An *eager* offer must finish without a receive, as an inline message does. It is offered so that a receive which is
//! posted in time gets it in one copy. Otherwise the receiver demands the payload inline. It does so on arrival if it has
//! receives or offers of its own pending, later if a receive or probe finds nothing, and at the next sweep at the latest.
//! An offer of GPU memory is always demanded on arrival.

use super::tagged::Tagged;
use crate::cx::Cx;
use crate::events::Wakeup;
use crate::peer_id::PeerId;
use crate::protocol::frame::Frame;

/// Each entry is a sender and its offer. Some of the offers may have been received since they were added.
#[derive(Default)]
pub(super) struct Demands(Vec<(PeerId, u64)>);

impl Demands {
    pub(super) fn add(&mut self, sender: PeerId, offer: u64, cx: &mut Cx) {
        self.0.push((sender, offer));
        cx.events.request(Wakeup::Sweep);
    }

    /// Demands the payloads of the offers that still wait for a receive.
    pub(super) fn send(&mut self, tagged: &mut Tagged, cx: &mut Cx) {
        for (sender, offer) in std::mem::take(&mut self.0) {
            if tagged.has_offer(sender, offer)
                && let Ok(peer) = cx.links.live(sender)
            {
                cx.post(peer, &Frame::Demand { offer });
            }
        }
    }
}
