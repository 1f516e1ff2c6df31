//! Making the descriptors of our VMM chunks and pools for a peer that maps them.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::importer::MAX_DESCRIPTOR_REQUESTS;
use crate::device::{GPU_THREAD, cuda};
use crate::error::{Error, Result};
use crate::events::{Event, Events, MappingEvent, Pending};
use crate::link::Links;
use crate::peer_id::{PeerIndex, PeerTable};
use crate::protocol::export::Extent;
use crate::protocol::frame::Frame;
use crate::protocol::signal::Signal;

/// A descriptor, or the reason in words why there is none.
type Answer = Result<OwnedFd, String>;

/// Each peer's unanswered `AskDescriptor` frames, oldest first.
#[derive(Default)]
pub(super) struct DescriptorServer(PeerTable<VecDeque<(u64, Pending<Answer>)>>);

impl DescriptorServer {
    pub(super) fn handle_question(
        &mut self,
        peer: PeerIndex,
        question: u64,
        extent: Extent,
        links: &mut Links,
        events: &mut Events,
    ) -> Result<()> {
        if links[peer].placement.over_tcp {
            let refusal = Some("a descriptor cannot pass over TCP".to_owned());
            links.post(peer, &Frame::DescriptorSent { question, refusal }, events);
            return Ok(());
        }
        if self.0[peer].len() == MAX_DESCRIPTOR_REQUESTS {
            return Err(Error::protocol("it asks for too many descriptors at once"));
        }
        let made = Event::Mappings(MappingEvent::DescriptorMade(links[peer].id));
        let answer =
            events.run_blocking(&GPU_THREAD, made, move |may_block| cuda::descriptor_of(&extent, may_block));
        self.0[peer].push_back((question, answer));
        Ok(())
    }

    pub(super) fn answer_oldest(&mut self, peer: PeerIndex, links: &mut Links, events: &mut Events) {
        let Some((question, answer)) = self.0[peer].pop_front() else { return };
        let refusal = match answer.take() {
            Some(Ok(descriptor)) => {
                links[peer].pass_descriptor(Signal::Descriptor(question), Arc::new(descriptor), events);
                None
            }
            Some(Err(cause)) => Some(cause),
            None => return,
        };
        links.post(peer, &Frame::DescriptorSent { question, refusal }, events);
    }

    pub(super) fn remove_peer(&mut self, peer: PeerIndex) {
        self.0.remove(peer);
    }
}
