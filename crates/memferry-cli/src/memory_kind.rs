//! The kinds of memory that `--memory` names.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub(crate) enum Kind {
    Host,
    Shared,
    Pinned,
    Cuda,
    CudaVmm,
    CudaPool,
    CudaManaged,
}

impl Kind {
    pub(crate) fn needs_gpu(self) -> bool {
        !matches!(self, Self::Host | Self::Shared)
    }
}

pub(crate) fn name(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// Parses the source's kind and the destination's. A single kind stands for both.
pub(crate) fn parse_kinds(text: &str) -> Result<[Kind; 2], String> {
    let kind = |text: &str| {
        Kind::from_str(text.trim(), true).map_err(|_| {
            let kinds: Vec<_> = Kind::value_variants().iter().map(name).collect();
            format!("expected one or two of {}", kinds.join(", "))
        })
    };
    let (source, destination) = text.split_once(',').unwrap_or((text, text));
    Ok([kind(source)?, kind(destination)?])
}
