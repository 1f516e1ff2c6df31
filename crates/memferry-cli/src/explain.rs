//! `memferry explain`.

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use memferry::diagnostics::{self, Clique, Explanation, Question};
use memferry::{Attributes, Export, MemoryKind, Worker};
use serde_json::{Value, json};

use crate::bench::parse_size;
use crate::memory_kind::{Kind, name, parse_kinds};
use crate::output::{print, size};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Placement {
    /// Another worker of the same process.
    Process,
    /// Another process on this host.
    Host,
    /// On this host, with PID and network namespaces of its own.
    Container,
    /// Another host.
    Network,
}

#[derive(Clone, Copy)]
struct PeerClique(Option<Clique>);

#[derive(Args)]
pub(crate) struct Options {
    /// host, shared, pinned, cuda, cuda-vmm, cuda-pool or cuda-managed; of two, the first is the source. Between hosts,
    /// cuda-vmm is taken to have a fabric handle.
    #[arg(long, value_name = "KIND[,KIND]", value_parser = parse_kinds, default_value = "host")]
    memory: [Kind; 2],

    /// Asks about gets and puts that are scattered in blocks or rows of this size, such as 576 or 4K [default: contiguous]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    block_size: Option<u64>,

    /// Where the peer is. It is taken to have the same settings.
    #[arg(long, ignore_case = true, default_value = "host")]
    placement: Placement,

    /// The NVLink clique that `memferry info` shows on the other host, or `none` [default: that of our first GPU]
    #[arg(long, value_name = "UUID:ID", value_parser = parse_clique)]
    peer_clique: Option<PeerClique>,

    /// IMEX does not work on the other host.
    #[arg(long)]
    peer_lacks_imex: bool,

    /// Prints one JSON object a line.
    #[arg(long)]
    json: bool,
}

fn parse_clique(text: &str) -> Result<PeerClique, memferry::Error> {
    (!text.trim().eq_ignore_ascii_case("none")).then(|| text.parse()).transpose().map(PeerClique)
}

impl Options {
    fn question(&self) -> Result<Question> {
        let is_remote = self.placement == Placement::Network;
        ensure!(
            is_remote || (self.peer_clique.is_none() && !self.peer_lacks_imex),
            "--peer-clique and --peer-lacks-imex apply to --placement network only"
        );
        ensure!(self.block_size != Some(0), "--block-size must be at least 1");
        let [source, destination] = self.memory.map(|kind| {
            let (kind, export) = match kind {
                Kind::Host => (MemoryKind::Host, None),
                Kind::Shared => (MemoryKind::Host, Some(Export::Descriptor)),
                Kind::Pinned => (MemoryKind::Pinned, None),
                Kind::Cuda => (MemoryKind::Device, Some(Export::IpcHandle)),
                Kind::CudaVmm => {
                    (MemoryKind::Vmm, Some(if is_remote { Export::Fabric } else { Export::Descriptor }))
                }
                Kind::CudaPool => (MemoryKind::Pool, None),
                Kind::CudaManaged => (MemoryKind::Managed, None),
            };
            let mut attributes = Attributes::new(kind);
            attributes.export = export;
            attributes.registrable |= matches!(kind, MemoryKind::Device | MemoryKind::Vmm);
            attributes
        });
        let placement = match self.placement {
            Placement::Process => diagnostics::Placement::Process,
            Placement::Host => diagnostics::Placement::Host,
            Placement::Container => diagnostics::Placement::Container,
            Placement::Network => diagnostics::Placement::Network,
        };
        let mut question = Question::new(source, destination, placement);
        if let Some(bytes) = self.block_size {
            question = question.block_size(bytes);
        }
        if let Some(PeerClique(clique)) = self.peer_clique {
            question = question.peer_clique(clique);
        }
        Ok(if self.peer_lacks_imex { question.peer_has_imex(false) } else { question })
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let explanations = diagnostics::explain(&Worker::builder(), &options.question()?)?;
    if options.json {
        return explanations
            .iter()
            .try_for_each(|explanation| print(&explanation_as_json(explanation).to_string()));
    }
    let ([source, destination], placement) = (options.memory.each_ref().map(name), name(&options.placement));
    let blocks = options.block_size.map_or(String::new(), |bytes| format!(" in blocks of {}", size(bytes)));
    print(&format!("From {source} to {destination} memory{blocks}, with the placement `{placement}`:"))?;
    // Operations that take the same path for the same reasons are printed as one group.
    let is_alike =
        |one: &Explanation, other: &Explanation| (one.path, &one.rejected) == (other.path, &other.rejected);
    for group in explanations.chunk_by(is_alike) {
        let Explanation { path, is_slow, rejected, .. } = &group[0];
        let cases: Vec<_> = group.iter().map(case).collect();
        let warning = if *is_slow { " (slow: it warns, and strict mode refuses it)" } else { "" };
        print(&format!("\n{}: {path}{warning}", cases.join(", ")))?;
        for same_cause in rejected.chunk_by(|(_, one), (_, other)| one == other) {
            let (paths, hindrance) =
                (same_cause.iter().map(|(path, _)| path.to_string()).collect::<Vec<_>>(), &same_cause[0].1);
            print(&format!("  not {}: {}", paths.join(" or "), hindrance.cause))?;
            hindrance.cure.iter().try_for_each(|cure| print(&format!("    cure: {cure}")))?;
        }
    }
    Ok(())
}

fn case(Explanation { operation, sizes, .. }: &Explanation) -> String {
    let is_round = |bytes: u64| bytes.is_multiple_of(1024);
    let from = match *sizes.start() {
        1 => String::new(),
        start if is_round(start - 1) => format!(" over {}", size(start - 1)),
        start => format!(" from {}", size(start)),
    };
    let to = match *sizes.end() {
        u64::MAX => String::new(),
        end if is_round(end + 1) => format!(" under {}", size(end + 1)),
        end => format!(" up to {}", size(end)),
    };
    format!("{operation}{from}{to}")
}

/// An explanation as `memferry explain --json` prints it.
pub fn explanation_as_json(explanation: &Explanation) -> Value {
    let rejected = (explanation.rejected.iter())
        .map(|(path, hindrance)| json!({ "path": path.to_string(), "cause": hindrance.cause, "cure": hindrance.cure }));
    json!({
        "operation": explanation.operation.to_string(),
        "min_size": explanation.sizes.start(),
        "max_size": Some(explanation.sizes.end()).filter(|end| **end != u64::MAX),
        "path": explanation.path.to_string(),
        "slow": explanation.is_slow,
        "rejected": Value::from_iter(rejected),
    })
}
