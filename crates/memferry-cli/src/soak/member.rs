//! One process of a soak. One thread starts operations, one takes what peers send, and one hears who they are.

use std::collections::BTreeMap;
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::operations::{Member, Peer, is_loss};
use super::talk::{Card, Loss, Report, Usage, now};
use crate::link::{Link, local_worker};
use crate::memory_kind::Kind;
use crate::output;

const REPORT_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Args)]
pub(crate) struct Options {
    seat: usize,
    life: u64,
    seed: u64,
    #[arg(required = true)]
    memory: Vec<Kind>,
    #[arg(long)]
    link: Option<Link>,
}

fn report(report: &Report) -> Result<()> {
    output::print(&serde_json::to_string(report)?)
}

fn usage() -> Result<Usage> {
    let pages =
        std::fs::read_to_string("/proc/self/statm")?.split(' ').nth(1).unwrap_or("0").parse::<u64>()?;
    Ok(Usage {
        resident_bytes: pages * rustix::param::page_size() as u64,
        descriptors: std::fs::read_dir("/proc/self/fd")?.count() as u64,
        mappings: std::fs::read_to_string("/proc/self/maps")?.lines().count() as u64,
    })
}

pub(crate) fn run(&Options { seat, life, seed, ref memory, link }: &Options) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(seed << 32 ^ life);
    let member = &*Box::leak(Box::new(Member::new(local_worker(link)?, seat, life, memory.clone())?));
    report(&Report::Hello(member.card()))?;

    let (sender, cards) = channel();
    std::thread::spawn(move || {
        let mut lines =
            std::io::stdin().lines().map_while(|line| serde_json::from_str::<Card>(&line.ok()?).ok());
        // The end of its input is the end of the soak. A failure to pass a card on is that of the main thread.
        if lines.try_for_each(|card| sender.send(card)).is_ok() {
            std::process::exit(0);
        }
    });
    let mut server = member.server(rng.fork());
    std::thread::spawn(move || {
        loop {
            if let Err(error) = server.serve() {
                eprintln!("memferry: process {seat}: {error:#}");
                std::process::exit(1);
            }
        }
    });

    let (mut peers, mut operations, mut bytes, mut last_report) = (BTreeMap::new(), 0, 0, now());
    loop {
        let awaited = peers.is_empty().then(|| cards.recv()).transpose()?;
        peers.extend(awaited.into_iter().chain(cards.try_iter()).map(|card| (card.seat, Peer::new(card))));
        let index = rng.usize(..peers.len());
        let (&other, peer) = peers.iter_mut().nth(index).context("it has no peer")?;
        let began = now();
        match member.operate(peer, &mut rng) {
            Ok(checked) => (operations, bytes) = (operations + 1, bytes + checked),
            Err(error) if is_loss(&error) => {
                report(&Report::Lost(Loss {
                    life: peer.card.life,
                    began,
                    ended: now(),
                    error: error.to_string(),
                }))?;
                peers.remove(&other);
            }
            Err(error) => return Err(error.context(format!("process {seat}, with process {other}"))),
        }
        if now() - last_report > REPORT_INTERVAL {
            report(&Report::Progress { operations, bytes, usage: usage()? })?;
            (operations, bytes, last_report) = (0, 0, now());
        }
    }
}
