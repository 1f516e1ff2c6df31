//! The environment and arguments that make Open MPI use memferry's libucp.

use std::env::{var_os, vars_os};
use std::ffi::{OsStr, OsString};

use super::{Variables, locate};

/// The variables that select Open MPI's UCX layer. Without them it uses UCX only on InfiniBand NICs, and otherwise
/// falls back silently. Variables that the user has set are left alone. `mpirun` forwards these to other hosts by
/// itself.
pub(super) fn defaults() -> Variables {
    let defaults =
        [("OMPI_MCA_pml", "ucx"), ("OMPI_MCA_pml_ucx_tls", "any"), ("OMPI_MCA_pml_ucx_devices", "any")];
    defaults
        .into_iter()
        .filter(|(name, _)| var_os(name).is_none())
        .map(|(name, value)| (name, value.into()))
        .collect()
}

/// If the program is Open MPI's launcher, the `-x` arguments that forward these variables, and our settings, to other
/// hosts.
pub(super) fn forwarding(program: &OsStr, arguments: &[OsString], variables: &Variables) -> Vec<OsString> {
    let target = locate(program).and_then(|path| path.canonicalize().ok());
    let is_launcher = target.is_some_and(|path| {
        ["mpirun", "mpiexec", "orterun"].iter().any(|name| path.ends_with(name))
            && path.with_file_name("ompi_info").exists()
    });
    // Open MPI refuses `-x` if the user has also set `mca_base_env_list`.
    let has_list = var_os("OMPI_MCA_mca_base_env_list").is_some()
        || arguments.iter().any(|word| word == "mca_base_env_list");
    if !is_launcher || has_list {
        return Vec::new();
    }
    let settings =
        vars_os().map(|(name, _)| name).filter(|name| name.as_encoded_bytes().starts_with(b"MEMFERRY_"));
    let mut names: Vec<_> = variables.iter().map(|(name, _)| name.into()).chain(settings).collect();
    names.sort();
    names.dedup();
    names.into_iter().flat_map(|name| ["-x".into(), name]).collect()
}
