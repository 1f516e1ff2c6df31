//! This process's place in its job, from the variables that launchers set.

use anyhow::{Context, Result, ensure};

/// A rank beyond this is taken for a mistake.
const MAX_RANKS: usize = 1 << 20;

const HOW_TO_START: &str = "start it once for each GPU of each host, by one of
  mpirun -n 16 memferry check
  srun --nodes 2 --ntasks-per-node 8 memferry check
  torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint HOST --no-python memferry check
For two processes on this host, `memferry bench` needs no launcher";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Launcher {
    Torchrun,
    OpenMpi,
    /// The `mpirun` of MPICH and of those built on it.
    Hydra,
    Slurm,
}

impl Launcher {
    /// One launcher may run under another, whose variables it passes on. So the innermost comes first.
    const ALL: [Self; 4] = [Self::Torchrun, Self::OpenMpi, Self::Hydra, Self::Slurm];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Torchrun => "torchrun",
            Self::OpenMpi => "Open MPI",
            Self::Hydra => "MPICH",
            Self::Slurm => "srun",
        }
    }

    /// A variable that only this launcher sets. Slurm's is that of a job step, because a batch script outside `srun`
    /// has the others too.
    fn mark(self) -> &'static str {
        match self {
            Self::Torchrun => "TORCHELASTIC_RUN_ID",
            Self::OpenMpi => "OMPI_COMM_WORLD_SIZE",
            Self::Hydra => "MPI_LOCALNRANKS",
            Self::Slurm => "SLURM_STEP_NUM_TASKS",
        }
    }

    /// The variables of the rank, the number of ranks, and the rank among those of this host.
    fn numbers(self) -> [&'static str; 3] {
        match self {
            Self::Torchrun => ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
            Self::OpenMpi => ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
            Self::Hydra => ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"],
            Self::Slurm => ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
        }
    }

    /// The variables that together tell one run from another. Hydra has none, so the name of its PMI store is used
    /// instead.
    fn identity(self) -> &'static [&'static str] {
        match self {
            Self::Torchrun => {
                &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"]
            }
            Self::OpenMpi => &["PMIX_NAMESPACE"],
            Self::Hydra => &[],
            Self::Slurm => &["SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"],
        }
    }
}

pub(super) struct Job {
    pub(super) launcher: Launcher,
    pub(super) rank: usize,
    pub(super) size: usize,
    pub(super) local_rank: usize,
    /// The same in every rank of this run, and in no other run that is under way.
    pub(super) id: String,
}

/// A variable's value, unless it is unset or blank.
pub(super) fn variable(name: &str) -> Option<String> {
    Some(std::env::var(name).ok()?.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Job {
    pub(super) fn from_environment() -> Result<Self> {
        let launcher = Launcher::ALL.into_iter().find(|launcher| variable(launcher.mark()).is_some());
        let launcher =
            launcher.with_context(|| format!("`check` was started by no launcher; {HOW_TO_START}"))?;
        let number = |name: &str| {
            let text = variable(name).with_context(|| format!("{} has not set {name}", launcher.name()))?;
            let number = text.parse().ok().filter(|&number| number <= MAX_RANKS);
            number.with_context(|| format!("{name} is `{text}`, and not a number from 0 to {MAX_RANKS}"))
        };
        let names @ [rank_name, size_name, _] = launcher.numbers();
        let [rank, size, local_rank] = names.map(number);
        let (rank, size, local_rank) = (rank?, size?, local_rank?);
        ensure!(rank < size, "{rank_name} is {rank}, but {size_name} is only {size}");
        ensure!(
            size > 1,
            "`check` needs at least two ranks, and {} started one; {HOW_TO_START}",
            launcher.name()
        );

        let mut id: Vec<_> = launcher.identity().iter().filter_map(|name| variable(name)).collect();
        // A run of torchrun on one host has the same defaults as one on any other host.
        if launcher == Launcher::Torchrun && variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE") {
            id.push(super::profile::host_name());
        }
        Ok(Self { launcher, rank, size, local_rank, id: id.join("-") })
    }
}
