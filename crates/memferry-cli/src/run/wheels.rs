//! Finding the names under which wheels bundle a libucp of their own, such as `libucp-b39b3ed9.so.0.0.0`.
//!
//! If a name is missed here, the preloaded libucp still gets that library's calls, but the bundled copy is loaded
//! needlessly.

use std::collections::BTreeSet;
use std::env::var_os;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::locate;
use crate::Installation;

/// The bundled libraries' names, for which our libucp must stand in too.
pub(super) fn aliases(installation: &Installation, command: &[OsString]) -> OsString {
    let earlier = std::env::var("MEMFERRY_UCP_ALIASES").unwrap_or_default();
    let mut names: BTreeSet<_> =
        earlier.split_terminator(':').chain(["libucp.so"]).map(str::to_owned).collect();
    for site in sites(installation, command) {
        let bundles = entries(&site, |name| name.ends_with(".libs"));
        let libraries = bundles.iter().flat_map(|bundle| entries(bundle, |name| name.starts_with("libucp-")));
        names.extend(libraries.filter_map(|path| Some(path.file_name()?.to_str()?.to_owned())));
    }
    Vec::from_iter(names).join(":").into()
}

/// The directories that may hold packages, for any Python that the command could start.
fn sites(installation: &Installation, command: &[OsString]) -> BTreeSet<PathBuf> {
    let programs = command.iter().map(Path::new).chain(["python3".as_ref()]).filter_map(locate);
    let prefixes: BTreeSet<_> = (programs.filter_map(|program| Some(program.parent()?.parent()?.to_owned())))
        .chain(["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(var_os).map(PathBuf::from))
        .chain(std::env::home_dir().map(|home| home.join(".local")))
        .collect();
    let libraries = prefixes.iter().flat_map(|prefix| ["lib", "local/lib"].map(|name| prefix.join(name)));
    let pythons = libraries.flat_map(|directory| entries(&directory, |name| name.starts_with("python3")));
    (pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))))
        .chain(std::env::split_paths(&var_os("PYTHONPATH").unwrap_or_default()))
        .chain(installation.libraries.iter().filter_map(|package| Some(package.parent()?.to_owned())))
        .collect()
}

fn entries(directory: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let all = std::fs::read_dir(directory).into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().to_str().is_some_and(&is_wanted)).map(|entry| entry.path()).collect()
}
