//! Switching on the Python package's stand-ins for NIXL and Mooncake.

use std::env::var_os;
use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::Installation;

/// Where in the package each stand-in has a directory, whose one module answers to the library's name.
const SHIMS: &str = "compat/_shims";

/// `PYTHONPATH` with those directories first, where they beat an installed library in every Python that inherits it.
pub(super) fn python_path(installation: &Installation, libraries: &[&str]) -> Result<OsString> {
    let ours: Vec<_> = libraries.iter().map(|library| shim(installation, library)).collect::<Result<_>>()?;
    // An empty variable splits into one empty entry, which would mean the current directory.
    let inherited = var_os("PYTHONPATH").filter(|path| !path.is_empty());
    let theirs = inherited.iter().flat_map(std::env::split_paths).filter(|path| !ours.contains(path));
    std::env::join_paths(ours.iter().cloned().chain(theirs))
        .with_context(|| format!("PYTHONPATH cannot name {ours:?}, because the path has a colon"))
}

fn shim(installation: &Installation, library: &str) -> Result<PathBuf> {
    let mut places = installation.libraries.iter().map(|package| package.join(SHIMS).join(library));
    let found = places.find(|place| place.is_dir()).with_context(|| {
        format!(
            "--as {library} needs memferry's Python package; run the `memferry` command that pip installs, \
             or `python3 -m memferry`"
        )
    })?;
    Ok(std::path::absolute(found)?)
}
