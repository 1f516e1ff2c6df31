//! Counts what a soak has done, and checks that the surviving processes did not leak.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::SURVIVORS;
use super::protocol::{Loss, Usage, now};

pub(super) const HEADINGS: &str =
    " seconds  operations  GB checked   kills  resident MiB  descriptors  mappings";
const ROWS: u32 = 10;
/// The baseline for leaks is taken no earlier than this row and this many kills, by when every peer's buffers
/// are in use.
const WARM_ROWS: usize = 3;
const WARM_KILLS: usize = 10;

#[derive(Default)]
pub(super) struct Statistics {
    began: Duration,
    length: Duration,
    operations: u64,
    bytes: u64,
    /// When each incarnation was killed.
    kills: HashMap<u64, Duration>,
    stops: u64,
    floods: u64,
    losses: u64,
    slowest_loss: Duration,
    /// Each survivor's resource usage during the current row.
    samples: [Vec<Usage>; SURVIVORS],
    /// For each row, the kills so far and the larger of the survivors' medians.
    rows: Vec<(usize, Usage)>,
}

impl Statistics {
    pub(super) fn new(length: Duration) -> Self {
        Self { began: now(), length, ..Self::default() }
    }

    pub(super) fn note_kill(&mut self, incarnation: u64) {
        self.kills.insert(incarnation, now());
    }

    pub(super) fn note_stop(&mut self) {
        self.stops += 1;
    }

    pub(super) fn note_flood(&mut self) {
        self.floods += 1;
    }

    pub(super) fn note_progress(&mut self, operations: u64, bytes: u64, survivor: Option<(usize, Usage)>) {
        (self.operations, self.bytes) = (self.operations + operations, self.bytes + bytes);
        survivor.into_iter().for_each(|(rank, usage)| self.samples[rank].push(usage));
    }

    pub(super) fn note_loss(&mut self, Loss { incarnation, began, ended, error }: &Loss) -> Result<()> {
        let killed = self.kills.get(incarnation).filter(|killed| *killed < ended);
        let killed = killed.with_context(|| format!("a request failed on a peer that was alive: {error}"))?;
        self.slowest_loss = self.slowest_loss.max(*ended - *killed.max(began));
        self.losses += 1;
        Ok(())
    }

    pub(super) fn is_over(&self) -> bool {
        self.rows.len() == ROWS as usize
    }

    /// The next row of the table, if it is due. A row also waits for a sample from each survivor, which can
    /// delay a short soak on a slow machine.
    pub(super) fn row_if_due(&mut self) -> Option<String> {
        let elapsed = now() - self.began;
        if elapsed < self.length * (self.rows.len() as u32 + 1) / ROWS
            || self.samples.iter().any(Vec::is_empty)
        {
            return None;
        }
        let samples = std::mem::take(&mut self.samples);
        let typical = |of: fn(&Usage) -> u64| {
            let median = |samples: &Vec<Usage>| {
                let mut values: Vec<_> = samples.iter().map(of).collect();
                *values.select_nth_unstable(samples.len() / 2).1
            };
            samples.iter().map(median).max().unwrap_or(0)
        };
        let usage @ Usage { resident_bytes, descriptors, mappings } = Usage {
            resident_bytes: typical(|usage| usage.resident_bytes),
            descriptors: typical(|usage| usage.descriptors),
            mappings: typical(|usage| usage.mappings),
        };
        self.rows.push((self.kills.len(), usage));
        Some(format!(
            "{:8.0}{:12}{:12.1}{:8}{:14}{descriptors:13}{mappings:10}",
            elapsed.as_secs_f64(),
            self.operations,
            self.bytes as f64 / 1e9,
            self.kills.len(),
            resident_bytes >> 20,
        ))
    }

    pub(super) fn verdict(&self) -> Result<String> {
        let warm = self
            .rows
            .iter()
            .take(ROWS as usize / 2)
            .skip(WARM_ROWS - 1)
            .find(|(kills, _)| *kills >= WARM_KILLS);
        let growth = match warm.zip(self.rows.last()) {
            None => "it had too few kills to judge growth",
            Some(((_, early), (_, late))) => {
                for (what, early, late, slack) in [
                    ("resident MiB", early.resident_bytes >> 20, late.resident_bytes >> 20, 32),
                    ("descriptors", early.descriptors, late.descriptors, 16),
                    ("mappings", early.mappings, late.mappings, 32),
                ] {
                    ensure!(late <= early + early / 4 + slack, "{what} grew from {early} to {late}");
                }
                "memory, descriptors and mappings did not grow"
            }
        };
        Ok(format!(
            "No wrong byte and no hang; {growth}. {} operations failed on a killed peer, the slowest {:.0} ms after the \
             kill. Beside the kills there were {} stops and {} floods.",
            self.losses,
            self.slowest_loss.as_secs_f64() * 1e3,
            self.stops,
            self.floods,
        ))
    }
}
