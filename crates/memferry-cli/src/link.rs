//! The links that `--link` names, and workers that are restricted to them.

use anyhow::{Result, bail};
use clap::ValueEnum;
use memferry::{Worker, WorkerBuilder, diagnostics};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Link {
    Shm,
    Tcp,
    Rdma,
}

pub(crate) fn check(link: Option<Link>) -> Result<()> {
    if link == Some(Link::Rdma) {
        let links = diagnostics::inventory(&Worker::builder())?.links;
        if let Some(why) =
            links.into_iter().find(|link| link.name == "rdma").and_then(|link| link.unavailable)
        {
            bail!("there is no rdma link: {why}");
        }
    }
    Ok(())
}

pub(crate) fn settings(link: Option<Link>) -> WorkerBuilder {
    match link {
        Some(Link::Shm) => Worker::builder().set("transports", "^tcp"),
        Some(Link::Tcp) => Worker::builder().set("transports", "tcp,cuda_copy"),
        Some(Link::Rdma) => Worker::builder().set("transports", "rc,cuda_copy"),
        None => Worker::builder(),
    }
}

/// A worker for a peer on this host. Unless the user chose devices, it listens on loopback only, so that it
/// opens no port to other hosts.
pub(crate) fn local_worker(link: Option<Link>) -> Result<Worker> {
    let is_chosen = diagnostics::settings(&settings(link))?
        .iter()
        .any(|setting| setting.name == "net_devices" && setting.origin != "default");
    let mut devices = vec!["lo".to_owned()];
    if link == Some(Link::Rdma) {
        let all = diagnostics::inventory(&settings(link))?.devices;
        devices.extend(all.into_iter().filter(|device| device.transport == "rc").map(|port| port.name));
    }
    Ok(if is_chosen { settings(link) } else { settings(link).set("net_devices", devices.join(",")) }
        .build()?)
}
