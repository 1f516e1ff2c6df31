//! Progress on standard error, and results on standard output.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use memferry_cuda::Gpu;
use serde::Serialize;

use super::case::Case;
use super::leader::Measurement;
use crate::memory_kind::name;
use crate::output::{self, scaled};

#[derive(Serialize)]
struct Line<'a> {
    case: String,
    size: u64,
    count: u64,
    memory: String,
    ids: String,
    graph: bool,
    checksum: bool,
    path: String,
    median_us: f64,
    p10_us: f64,
    p90_us: f64,
    samples: usize,
    connect_us: f64,
    first_us: f64,
    submit_us: Option<f64>,
    gb_per_s: f64,
    messages_per_s: f64,
    verified: bool,
    simulated: bool,
    gpu: Option<&'a str>,
}

pub(super) struct Report {
    json: bool,
    gpu: Option<Gpu>,
    connecting: Duration,
    /// The progress bar is drawn only between cases, and only on a terminal.
    progress: ProgressBar,
}

impl Report {
    pub(super) fn begin(json: bool, cases: usize, gpu: Option<Gpu>, connecting: Duration) -> Result<Self> {
        let progress = ProgressBar::new(cases as u64)
            .with_style(ProgressStyle::with_template("[{bar:11}] {pos}/{len} {msg}")?.progress_chars("=> "));
        let report = Self { json, gpu, connecting, progress };
        if !json {
            if let Some(gpu) = &report.gpu {
                report.print(&format!("GPU: {}\n", gpu.name))?;
            }
            report.print(&row([
                "case",
                "size",
                "memory",
                "path",
                "median",
                "GB/s",
                "per second",
                "bytes",
            ]))?;
        }
        Ok(report)
    }

    pub(super) fn announce(&self, case: &Case) {
        self.progress.set_message(case.to_string());
    }

    pub(super) fn add(
        &mut self,
        case: &Case,
        Measurement { path, samples, first, submissions, verified }: &Measurement,
    ) -> Result<()> {
        let percentile = |percent: usize| samples[samples.len() * percent / 100];
        let microseconds = |time: &Duration| time.as_secs_f64() * 1e6;
        let gpu = self.gpu.as_ref().filter(|_| case.uses_gpu()).map(|gpu| gpu.name.as_str());
        let line = Line {
            case: name(&case.test),
            size: case.size,
            count: case.count,
            memory: case.memory_name(),
            ids: name(&case.ids),
            graph: case.graph,
            checksum: case.checksum,
            path: path.to_string(),
            median_us: percentile(50) * 1e6,
            p10_us: percentile(10) * 1e6,
            p90_us: percentile(90) * 1e6,
            samples: samples.len(),
            connect_us: microseconds(&self.connecting),
            first_us: microseconds(first),
            submit_us: submissions.get(submissions.len() / 2).map(microseconds),
            gb_per_s: case.bytes() as f64 / percentile(50) / 1e9,
            messages_per_s: case.count as f64 / percentile(50),
            verified: *verified,
            simulated: gpu.is_some_and(output::is_simulated),
            gpu,
        };
        self.print(&if self.json { serde_json::to_string(&line)? } else { table_row(case, &line) })?;
        self.progress.inc(1);
        Ok(())
    }

    fn print(&self, text: &str) -> Result<()> {
        self.progress.suspend(|| output::print(text))
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.progress.finish_and_clear();
    }
}

fn table_row(case: &Case, line: &Line<'_>) -> String {
    let [median, bandwidth, rate] = match line.simulated {
        true => ["simulated", "-", "-"].map(str::to_owned),
        false => [
            output::time(line.median_us),
            scaled(line.gb_per_s, &[""]),
            scaled(line.messages_per_s, &["", " k", " M", " G"]),
        ],
    };
    let verdict = if line.verified { "right" } else { "WRONG" };
    row([&line.case, &case.shape(), &line.memory, &line.path, &median, &bandwidth, &rate, verdict])
}

fn row([case, size, memory, path, median, bandwidth, rate, verdict]: [&str; 8]) -> String {
    format!("{case:<8}{size:>15}  {memory:<14} {path:<10}{median:>10}{bandwidth:>8}{rate:>12}  {verdict}")
}
