//! Telling the user how transfers travel: warnings, strict mode and explanations.

use std::sync::atomic::{AtomicU64, Ordering};

use super::{Engine, Peer};
use crate::protocol::select::{Choice, Class, Facts, Mover, Origin};
use crate::protocol::shape::Direction;
use crate::{Path, logging};

/// `cause` is what the system or the driver said when a route failed.
pub(super) fn describe(choice: &Choice, only_notable: bool, cause: Option<&str>) -> String {
    let mut text = format!("by {}", Path::by(Some(choice.route.mover())));
    let mut losers = choice.losers();
    losers.retain(|(_, obstacle)| !only_notable || obstacle.is_notable());
    for group in losers.chunk_by(|(_, one), (_, other)| one == other) {
        let paths: Vec<_> = group.iter().map(|(mover, _)| Path::by(Some(*mover)).to_string()).collect();
        text += &format!(". Not {}: {}", paths.join(" or "), group[0].1);
    }
    text + &cause.map(|cause| format!(". The first failure was: {cause}")).unwrap_or_default()
}

/// Once in the process, for each obstacle and each of the two slow classes.
pub(super) fn warn_once(choice: &Choice, cause: Option<&str>) {
    static WARNED: AtomicU64 = AtomicU64::new(0);
    let losers = choice.losers();
    let by_rdma = losers.iter().find(|(mover, _)| *mover == Mover::Rdma);
    let Some(&(_, obstacle)) = by_rdma.or(losers.iter().find(|(_, obstacle)| obstacle.is_notable())) else {
        return;
    };
    let bit = 1 << (2 * obstacle as u8 + u8::from(choice.route.is_last_resort()));
    if WARNED.load(Ordering::Relaxed) & bit == 0 && WARNED.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
        log!(WARN, "slow path: memory moves {}", describe(choice, true, cause));
    }
}

fn name_of(class: Class) -> &'static str {
    match class {
        Class::Heap => "host",
        Class::Shared => "shared",
        Class::Gpu(gpu) if gpu.origin == Origin::Plain => "cudaMalloc",
        Class::Gpu(gpu) if gpu.origin == Origin::Pool => "GPU pool",
        Class::Gpu(_) => "VMM or managed",
    }
}

impl Engine {
    #[cold]
    pub(super) fn explain_once(
        &mut self,
        peer: Peer,
        facts: &Facts<'_>,
        choice: &Choice,
        cause: Option<&str>,
    ) {
        let (near, far, connection) = (name_of(facts.near), name_of(facts.far), &mut self.connections[peer]);
        let what = match facts.direction {
            Direction::Get if !facts.far_is_registered => {
                format!("a message from its {far} to our {near} memory")
            }
            Direction::Get => format!("a get from its {far} to our {near} memory"),
            Direction::Put => format!("a put from our {near} to its {far} memory"),
        };
        let text =
            format!("Endpoint({}): {what} goes {}", connection.id.serial(), describe(choice, false, cause));
        if connection.explained.insert(text.clone()) {
            logging::announce(&text);
        }
    }
}
