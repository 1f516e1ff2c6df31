//! Telling hosts and network namespaces apart.

use std::os::unix::fs::MetadataExt;

use crate::protocol::placement::Site;
use crate::settings::Settings;

/// The kernel's boot id, which is the same in every container on a host.
fn boot_id() -> Option<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok().map(|id| id.trim().to_owned())
}

pub(crate) fn host_id(settings: &Settings) -> Option<String> {
    settings.host_id.clone().or_else(boot_id)
}

pub(crate) fn own_site(settings: &Settings) -> Site {
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok().map(|namespace| namespace.ino());
    let network = boot_id().zip(namespace).map(|(boot, namespace)| format!("{boot} {namespace}"));
    Site::new(host_id(settings), network)
}
