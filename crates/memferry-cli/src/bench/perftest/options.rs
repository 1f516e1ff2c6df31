//! The flags of `ucx_perftest`, and the runs that they ask for.

use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Parser, ValueEnum};

use crate::bench::case::{Case, MAX_BYTES, Means, Test, WINDOW};
use crate::bench::options::parse_size;
use crate::memory_kind::{Kind, name, parse_kinds};

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
enum Name {
    TagLat,
    TagBw,
    TagSyncLat,
    TagSyncBw,
    UcpPutLat,
    UcpPutBw,
    UcpGet,
    UcpAdd,
    UcpFadd,
    UcpSwap,
    UcpCswap,
    StreamLat,
    StreamBw,
    UcpAmLat,
    UcpAmBw,
}

#[derive(Args)]
pub(crate) struct Options {
    /// The host of the server. Without it, this is the server, which runs what one client asks for.
    #[arg(conflicts_with = "loopback")]
    pub(super) server: Option<String>,
    /// Starts a second process on this host, in place of a server.
    #[arg(short = 'l')]
    pub(super) loopback: bool,
    /// The server's port.
    #[arg(short = 'p', default_value_t = 13337)]
    pub(super) port: u16,
    /// Listens on IPv6.
    #[arg(short = '6')]
    pub(super) ipv6: bool,
    /// Pins this process to a processor. With -l, a second one is for the peer.
    #[arg(short = 'c', value_name = "CPU[,CPU]", value_delimiter = ',')]
    cpus: Vec<usize>,

    #[command(flatten)]
    flags: Flags,
    /// Runs each line of a file: a name, and then flags from -t to -R, which override those given here.
    #[arg(short = 'b', value_name = "FILE")]
    pub(super) batch: Option<PathBuf>,

    /// Prints only the final row.
    #[arg(short = 'f')]
    pub(super) final_only: bool,
    /// Prints CSV.
    #[arg(short = 'v')]
    pub(super) csv: bool,
    /// Separates thousands.
    #[arg(short = 'N')]
    pub(super) separators: bool,
}

/// The flags that may also appear on a line of a batch file.
#[derive(Parser)]
#[command(name = "NAME", about = None, long_about = None, args_override_self = true)]
struct Flags {
    /// The test.
    #[arg(short = 't')]
    test: Option<Name>,
    /// Bytes in a message, such as 576 or 32K [default: 8]
    #[arg(short = 's', value_parser = parse_size)]
    size: Option<u64>,
    /// host, shared, pinned, cuda, cuda-vmm, cuda-pool or cuda-managed; of two, the first is the sender's [default: host]
    #[arg(short = 'm', value_name = "KIND[,KIND]", value_parser = parse_kinds)]
    memory: Option<[Kind; 2]>,
    /// Iterations to time [default: 1000000]
    #[arg(short = 'n', value_parser = clap::value_parser!(u64).range(1..))]
    iterations: Option<u64>,
    /// Warm-up iterations, at most a tenth of the timed ones [default: 10000]
    #[arg(short = 'w')]
    warm_up: Option<u64>,
    /// Operations in flight, outside ping-pong tests [default: 32 for tag, put and active-message bandwidth, else 1]
    #[arg(short = 'O', value_parser = clap::value_parser!(u64).range(..=1 << 20))]
    window: Option<u64>,
    /// The rank of the percentile [default: 50]
    #[arg(short = 'R')]
    rank: Option<f64>,

    /// -e, -I, -z and -B change nothing: errors are always handled, a worker can always sleep, and nothing is pinned.
    #[arg(short = 'e', short_aliases = ['I', 'z', 'B'], action = clap::ArgAction::Count)]
    ignored_flags: u8,
    /// Ignored, because every worker can be shared between threads.
    #[arg(short = 'M', value_parser = ["single", "serialized", "multi"])]
    thread_mode: Option<String>,
    #[arg(short = 'T', value_parser = ["1"], hide = true)]
    threads: Option<String>,
    #[arg(short = 'D', value_parser = ["contig", "contig,contig"], hide = true)]
    layout: Option<String>,
}

pub(super) struct Run {
    /// The name of the run's line in a batch file.
    pub(super) name: Option<String>,
    test: Name,
    pub(super) case: Case,
    pub(super) iterations: u64,
    pub(super) warm_up: u64,
    pub(super) rank: f64,
}

impl Options {
    /// The processors to pin this process and the peer to.
    pub(super) fn cpus(&self) -> Result<[Option<usize>; 2]> {
        ensure!(self.cpus.len() <= 1 + usize::from(self.loopback), "-c takes one processor, or two with -l");
        Ok([0, 1].map(|side| self.cpus.get(side).copied()))
    }

    pub(super) fn runs(&self) -> Result<Vec<Run>> {
        let Some(path) = &self.batch else { return Ok(vec![Run::new(None, &self.flags, &self.flags)?]) };
        let text =
            std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut runs = Vec::new();
        for (number, line) in (1..).zip(text.lines()) {
            let words: Vec<_> = line.split_whitespace().take_while(|word| !word.starts_with('#')).collect();
            let Some(&name) = words.first() else { continue };
            let flags = Flags::try_parse_from(&words).map_err(anyhow::Error::from);
            let run = flags.and_then(|flags| Run::new(Some(name), &flags, &self.flags));
            runs.push(run.with_context(|| format!("line {number} of {}", path.display()))?);
        }
        ensure!(!runs.is_empty(), "{} names no test", path.display());
        Ok(runs)
    }
}

impl Run {
    fn new(name: Option<&str>, flags: &Flags, defaults: &Flags) -> Result<Self> {
        use Test::{Latency, Stream};
        let Some(test) = flags.test.or(defaults.test) else { bail!("-t must name a test, such as tag_lat") };
        let (pattern, means, window) = match test {
            Name::TagLat => (Latency, Means::Tag, 1),
            Name::TagBw => (Stream, Means::Tag, WINDOW),
            Name::TagSyncLat => (Latency, Means::SynchronousTag, 1),
            Name::TagSyncBw => (Stream, Means::SynchronousTag, WINDOW),
            Name::UcpPutLat => (Latency, Means::Put, 1),
            Name::UcpPutBw => (Stream, Means::Put, WINDOW),
            Name::UcpGet => (Stream, Means::Get, 1),
            Name::UcpAdd | Name::UcpFadd => (Stream, Means::Add, 1),
            Name::UcpSwap => (Stream, Means::Swap, 1),
            Name::UcpCswap => (Stream, Means::CompareSwap, 1),
            Name::StreamLat => (Latency, Means::Bytes, 1),
            Name::StreamBw => (Stream, Means::Bytes, 1),
            Name::UcpAmLat => (Latency, Means::Active, 1),
            Name::UcpAmBw => (Stream, Means::Active, WINDOW),
        };
        let size = flags.size.or(defaults.size).unwrap_or(8);
        ensure!(size <= MAX_BYTES, "{size} bytes is more than 1 TiB");
        ensure!(!means.is_atomic() || matches!(size, 4 | 8), "an atomic's size is 4 or 8, not {size}");
        ensure!(size > 0 || !matches!(means, Means::Put | Means::Bytes), "this test needs at least one byte");
        let (iterations, rank) = (
            flags.iterations.or(defaults.iterations).unwrap_or(1_000_000),
            flags.rank.or(defaults.rank).unwrap_or(50.0),
        );
        ensure!((0.0..=100.0).contains(&rank), "a percentile's rank is from 0 to 100, not {rank}");
        let chosen = flags.window.or(defaults.window).filter(|&window| window > 0 && pattern == Stream);
        let memory = flags.memory.or(defaults.memory).unwrap_or([Kind::Host; 2]);
        Ok(Self {
            name: name.map(str::to_owned),
            test,
            case: Case { means, window: chosen.unwrap_or(window), ..Case::new(pattern, size, 1, memory) },
            iterations,
            warm_up: flags.warm_up.or(defaults.warm_up).unwrap_or(10_000).min(iterations.div_ceil(10)),
            rank,
        })
    }

    /// Whether the reported time is the cost of one more operation in a pipeline, and not the latency of one.
    pub(super) fn is_overhead(&self) -> bool {
        matches!(self.test, Name::UcpAdd) || name(&self.test).ends_with("_bw")
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { test, case, .. } = self;
        write!(
            f,
            "{} of {} in {} memory, {} in flight",
            name(test),
            case.shape(),
            case.memory_name(),
            case.window
        )
    }
}
