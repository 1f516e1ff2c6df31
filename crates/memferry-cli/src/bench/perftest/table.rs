//! The columns of `ucx_perftest`, which scripts parse.

use anyhow::Result;
use memferry::Path;

use super::options::{Options, Run};
use super::timing::Row;
use crate::output::print;

const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";
const WIDE_RULE: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";
const MEGABYTE: f64 = (1 << 20) as f64;

pub(super) struct Table<'a>(&'a Options);

impl<'a> Table<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        Self(options)
    }

    /// Prints the headings. The run's description goes to standard error, so that standard output has only the
    /// table.
    pub(super) fn begin(&self, run: &Run, path: Path, is_first: bool) -> Result<()> {
        let (Options { csv, final_only, batch, .. }, rank) = (self.0, run.rank);
        eprintln!("{run}, by {path}");
        if is_first && *csv {
            let file = batch.as_ref().and_then(|path| path.file_name());
            let names = file.map(|file| format!("{},", file.display())).unwrap_or_default();
            print(&format!(
                "{names}iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
            ))?;
        } else if is_first {
            let time = if run.is_overhead() { "overhead (usec)" } else { " latency (usec)" };
            let first = if *final_only { " Test" } else { "Stage" };
            print(&format!(
                "{WIDE_RULE}\n\
                 |              |              |       {time}        |   bandwidth (MB/s)  |  message rate (msg/s) |\n\
                 {RULE}\n\
                 |    {first}     | # iterations | {rank:4.1}%ile | average | overall |  average |  overall |  average  |  overall  |\n\
                 {RULE}"
            ))?;
        }
        match &run.name {
            Some(name) if !csv && !final_only => {
                print(&format!("+{name}{}", RULE.get(name.len() + 1..).unwrap_or("")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn add_interim(&self, run: &Run, row: &Row) -> Result<()> {
        if self.0.final_only { Ok(()) } else { self.add("[thread 0]", run, row) }
    }

    pub(super) fn add_final(&self, run: &Run, row: &Row) -> Result<()> {
        self.add(if self.0.final_only { run.name.as_deref().unwrap_or("") } else { "Final:" }, run, row)
    }

    fn add(
        &self,
        label: &str,
        run: &Run,
        &Row { iterations, percentile, average, overall }: &Row,
    ) -> Result<()> {
        let rate = |time: f64| format!("{:.0}", 1.0 / time);
        let bandwidth = |time: f64| format!("{:.2}", run.case.size as f64 / time / MEGABYTE);
        let microseconds = |time: f64| format!("{:.3}", time * 1e6);
        let cells = [
            (iterations.to_string(), 18),
            (microseconds(percentile), 11),
            (microseconds(average), 10),
            (microseconds(overall), 10),
            (bandwidth(average), 12),
            (bandwidth(overall), 11),
            (rate(average), 12),
            (rate(overall), 12),
        ];
        if self.0.csv {
            return print(
                &Vec::from_iter(run.name.clone().into_iter().chain(cells.map(|cell| cell.0))).join(","),
            );
        }
        let cells = cells.map(|(number, width)| {
            format!(" {:>1$}", if self.0.separators { in_thousands(&number) } else { number }, width - 1)
        });
        print(&format!("{label:10}{}", cells.concat()))
    }
}

fn in_thousands(number: &str) -> String {
    let (mut text, digits) = (number.to_owned(), number.find('.').unwrap_or(number.len()));
    (1..digits).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
    text
}
