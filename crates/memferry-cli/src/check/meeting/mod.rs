//! How the ranks learn the coordinator's address.
//!
//! Rank 0 posts it in the launcher's key-value store and in a file that only its user can read, and each rank takes
//! whichever it gets first. Neither would do alone: plain `srun` has no store, and hosts may share no directory. The
//! address holds the secret that admits a rank, so no listener is opened and no token is needed.

mod file;
mod pmi;
mod pmix;
mod torch;

use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use self::file::AddressFile;
use self::pmi::Pmi;
use super::launcher::{Job, Launcher, variable};
use crate::output::print_error;

/// The most bytes that are read as an address.
const MAX_ADDRESS: u64 = 1 << 20;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a rank that is about to exit waits for its broadcast through the launcher's store to end.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

/// The launcher's key-value store.
pub(super) enum Store {
    Pmi(Pmi),
    Pmix,
    Torch,
}

impl Store {
    pub(super) fn of(job: &Job) -> Result<Option<Self>> {
        Ok(match job.launcher {
            Launcher::Torchrun => torch::has_store().then_some(Self::Torch),
            Launcher::OpenMpi => Some(Self::Pmix),
            Launcher::Slurm if variable("PMIX_NAMESPACE").is_some() => Some(Self::Pmix),
            Launcher::Slurm if variable("PMI_FD").is_none() => None,
            Launcher::Hydra | Launcher::Slurm => Some(Self::Pmi(Pmi::inherited()?)),
        })
    }

    /// Passes rank 0's address to every rank. It may block for as long as any rank is missing.
    fn broadcast(self, address: Option<String>) -> Result<String> {
        match self {
            Self::Pmi(pmi) => pmi.broadcast(address),
            Self::Pmix => pmix::broadcast(address),
            Self::Torch => torch::broadcast(address),
        }
    }
}

/// A broadcast through the store. It has a thread of its own, since the stores' calls have no timeout.
struct Broadcast {
    thread: JoinHandle<()>,
    result: Receiver<Result<String>>,
}

impl Broadcast {
    fn start(store: Store, address: Option<String>) -> Result<Self> {
        let (sender, result) = channel();
        let thread =
            std::thread::Builder::new().spawn(move || drop(sender.send(store.broadcast(address))))?;
        Ok(Self { thread, result })
    }
}

pub(super) struct Meeting {
    /// The two ways to learn the address. Each holds an error if it cannot be used.
    broadcast: Result<Broadcast>,
    file: Result<AddressFile>,
}

impl Meeting {
    fn new(
        job: &Job,
        store: Result<Option<Store>>,
        directory: Option<&Path>,
        address: Option<String>,
    ) -> Self {
        let id = if let Ok(Some(Store::Pmi(pmi))) = &store { &pmi.job_name } else { &job.id };
        let file = AddressFile::new(directory, id);
        let broadcast = store.and_then(|store| match store {
            Some(store) => Broadcast::start(store, address),
            None if job.launcher == Launcher::Slurm => {
                bail!("srun has none without --mpi=pmi2 or --mpi=pmix")
            }
            None => bail!("{} offers none", job.launcher.name()),
        });
        Self { broadcast, file }
    }

    /// Posts rank 0's address.
    pub(super) fn host(
        job: &Job,
        store: Result<Option<Store>>,
        directory: Option<&Path>,
        address: String,
    ) -> Result<Self> {
        let mut meeting = Self::new(job, store, directory, Some(address.clone()));
        meeting.file = meeting.file.and_then(|file| file.post(&address));
        if meeting.file.is_err() && meeting.broadcast.is_err() {
            return Err(meeting.explain(anyhow!("there is no way to tell the other ranks where rank 0 is")));
        }
        Ok(meeting)
    }

    /// Begins to look for rank 0's address.
    pub(super) fn attend(job: &Job, store: Result<Option<Store>>, directory: Option<&Path>) -> Self {
        Self::new(job, store, directory, None)
    }

    /// Calls `connect` with the address, and with the time that is left.
    pub(super) fn reach_rank_0<T>(
        &mut self,
        timeout: Duration,
        connect: impl Fn(&str, Duration) -> Result<T>,
    ) -> Result<T> {
        let deadline = Instant::now() + timeout;
        let mut tried = None;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Some(address) = self.address_from_store() {
                return connect(&address, left);
            }
            let address = self.file.as_ref().ok().and_then(AddressFile::read);
            if let Some(address) = address.filter(|address| Some(address) != tried.as_ref()) {
                match connect(&address, left) {
                    Ok(connected) => return Ok(connected),
                    // A run that was killed may have left the file, and then rank 0 will replace it.
                    Err(error) => print_error(&format!("{error:#}. Waiting for a newer address of rank 0")),
                }
                tried = Some(address);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Err(self.explain(anyhow!("rank 0 was not reached within {timeout:?}")))
    }

    fn address_from_store(&mut self) -> Option<String> {
        let result = self.broadcast.as_ref().ok()?.result.try_recv().ok()?;
        result.map_err(|error| self.broadcast = Err(error)).ok()
    }

    /// Adds to an error how the ranks were to find each other, and what to change.
    pub(super) fn explain(&mut self, error: anyhow::Error) -> anyhow::Error {
        self.address_from_store();
        let store = self.broadcast.as_ref().map_or_else(|error| format!(" ({error:#})"), |_| String::new());
        let file = match &self.file {
            Ok(file) => format!("in {}", file.directory().display()),
            Err(error) => format!("({error:#})"),
        };
        anyhow!(
            "{error:#}. Ranks meet through the launcher's store{store}, or through a file {file}. If every rank did \
             start, give --directory one that all hosts share, and check that they reach each other by TCP"
        )
    }

    /// Removes the file that rank 0 has posted.
    pub(super) fn withdraw_address(&self) {
        self.file.iter().for_each(AddressFile::remove);
    }

    /// Lets the broadcast end, because a launcher takes a rank that exits in the middle of one for a crash.
    pub(super) fn leave(self) {
        let deadline = Instant::now() + LEAVE_TIMEOUT;
        while self.broadcast.iter().any(|broadcast| !broadcast.thread.is_finished())
            && Instant::now() < deadline
        {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
