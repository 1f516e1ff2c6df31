//! What the coordinator and the members tell each other, as JSON in notifications.

use std::time::Duration;

use anyhow::{Context, Result};
use memferry::Endpoint;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ports::Traffic;
use super::profile::Profile;
use crate::bench::Figures;
use crate::memory_kind::Kind;

/// How much is moved, and for how long, to take one figure.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Effort {
    pub(super) size: u64,
    pub(super) duration: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    /// Start a worker with the user's settings, for one measurement. The answer is `Prepared`.
    Prepare,
    /// Connect that worker to the partner's, and measure. The answer is `Measured`.
    Measure {
        partner: String,
        leads: bool,
        memory: Kind,
        effort: Effort,
    },
    Exit {
        failure: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Answer {
    /// A member's first message.
    Hello(Box<Profile>),
    /// The address of the new worker.
    Prepared(Result<String, String>),
    Measured(Outcome),
}

/// One rank's side of a measurement.
#[derive(Serialize, Deserialize)]
pub(super) struct Outcome {
    /// Only the rank that leads has figures.
    pub(super) figures: Result<Option<Figures>, String>,
    pub(super) traffic: Traffic,
    /// What the library has warned of since the rank's last outcome.
    pub(super) warnings: Vec<String>,
}

/// Sends without waiting. A failure to deliver shows as the end of the connection.
pub(super) fn send(peer: &Endpoint, message: &impl Serialize) -> Result<()> {
    drop(peer.notify(&serde_json::to_vec(message)?));
    Ok(())
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // The parser's own error is left out, because it could quote an address.
    serde_json::from_slice(bytes).ok().context("the ranks do not all run the same version of memferry")
}
