//! Mapping VMM chunks and pools, which takes descriptors that only their owner can make.
//!
//! The side that maps asks for those that its cache lacks, a few at a time, and closes each once it is mapped.
//! So a range of thousands of chunks needs no more open files than one of ten.

use std::collections::VecDeque;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::jobs::Work;
use super::{Engine, Peer};
use crate::Error;
use crate::error::Result;
use crate::memory::allocation::descriptor_of;
use crate::memory::imports::Wanted;
use crate::protocol::export::Extent;
use crate::protocol::frame::{Frame, Setback};
use crate::protocol::select::Mover;
use crate::protocol::signal::Signal;

const MAX_ASKED: usize = 8;

/// An extent that a job lacks, by indices. It holds nothing, so a job that ends leaves nothing mapped.
#[derive(Clone, Copy)]
struct Want {
    job: u64,
    piece: usize,
    extent: usize,
}

#[derive(Default)]
pub(super) struct Questions {
    waiting: VecDeque<Want>,
    asked: FxHashMap<u64, (Want, Option<OwnedFd>)>,
}

impl Questions {
    pub(super) fn take_descriptor(&mut self, question: u64, descriptor: Option<OwnedFd>) {
        self.asked.entry(question).and_modify(|(_, place)| *place = descriptor);
    }
}

impl Engine {
    pub(super) fn start_mapping(&mut self, peer: Peer, job: u64, extents: Vec<(usize, usize)>) {
        let wants = extents.into_iter().map(|(piece, extent)| Want { job, piece, extent });
        self.connections[peer].questions.waiting.extend(wants);
        self.ask_for_descriptors(peer);
    }

    fn ask_for_descriptors(&mut self, peer: Peer) {
        while self.connections[peer].questions.asked.len() < MAX_ASKED
            && let Some(want) = self.connections[peer].questions.waiting.pop_front()
        {
            // Another job may have had it mapped by now.
            if let Some(extent) = self.map_extent(want, None) {
                let question = self.fresh_id();
                self.connections[peer].questions.asked.insert(question, (want, None));
                self.post(peer, &Frame::Describe { question, extent });
            }
        }
    }

    /// Returns the extent if its job still lacks it.
    fn map_extent(&mut self, want: Want, descriptor: Option<OwnedFd>) -> Option<Extent> {
        let job = self.jobs.get_mut(&want.job)?;
        let Work::Mapping { lacking } = &mut job.work else { return None };
        let (exported, context) = (job.leg.pieces[want.piece].far.exported()?, job.leg.context()?);
        let (exporter, index) = (self.connections[job.peer].process.incarnation, want.extent);
        match (Wanted { exporter, exported, index, context }).open(descriptor.as_ref().map(AsFd::as_fd)) {
            Ok(None) => return Some(exported.extents[index]),
            Ok(Some(import)) => {
                job.imports.push([import].into());
                *lacking -= 1;
                if *lacking == 0 {
                    self.resume_job(want.job, Mover::CudaIpc);
                }
            }
            Err(cause) => self.set_back(want.job, Setback::Refused(Some(cause))),
        }
        None
    }

    pub(super) fn on_describe(&mut self, peer: Peer, question: u64, extent: &Extent) {
        let descriptor = match self.connections[peer].placement.over_tcp {
            true => Err("a descriptor cannot pass over TCP".to_owned()),
            false => descriptor_of(extent),
        };
        let refusal =
            descriptor.map(|descriptor| self.pass(peer, Signal::Descriptor(question), Arc::new(descriptor)));
        self.post(peer, &Frame::Described { question, refusal: refusal.err() });
    }

    pub(super) fn on_described(&mut self, peer: Peer, question: u64, refusal: Option<String>) -> Result<()> {
        self.catch_up_with_socket(peer);
        let asked = self.connections[peer].questions.asked.remove(&question);
        let (want, descriptor) = asked.ok_or_else(|| Error::protocol("it answers what was not asked"))?;
        if self.map_extent(want, descriptor).is_some() {
            let cause =
                refusal.unwrap_or_else(|| "no descriptor arrived: too many files are open".to_owned());
            self.set_back(want.job, Setback::Refused(Some(cause)));
        }
        self.ask_for_descriptors(peer);
        Ok(())
    }
}
