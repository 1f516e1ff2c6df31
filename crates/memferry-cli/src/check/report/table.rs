//! The report as text.

use std::collections::BTreeMap;

use super::{Report, Row, name_ranks};
use crate::check::advice;
use crate::check::ports::Carriers;
use crate::check::profile::Profile;
use crate::memory_kind::name;
use crate::output::{scaled, size, time};

const HEADINGS: [&str; 11] = [
    "ranks", "hosts", "GPUs", "memory", "path", "latency", "get GB/s", "put GB/s", "nominal", "ports",
    "bytes",
];

pub(super) fn of(report: &Report) -> String {
    let mut lines = vec![format!(
        "memferry {} under {}. Ranks: {}, hosts: {}. Gets and puts of {}, and messages of 8 B for latency.",
        env!("CARGO_PKG_VERSION"),
        report.launcher,
        report.profiles.len(),
        report.inventories.len(),
        size(report.effort.size),
    )];
    if !report.rows.is_empty() {
        let rows = report.rows.iter().map(|row| cells(row, &report.profiles));
        lines.push(String::new());
        lines.extend(aligned(&[HEADINGS.map(str::to_owned)].into_iter().chain(rows).collect::<Vec<_>>()));
    }
    if report.rows.iter().any(|row| row.simulated) {
        lines.push(
            "\nRows marked `simulated` ran on a simulated GPU or NIC, whose speed means nothing.".to_owned(),
        );
    }
    let errors =
        report.rows.iter().filter_map(|row| Some(format!("{}: {}", row.subject(), row.error.as_ref()?)));
    add_section(&mut lines, "Failed", errors.collect());
    let advice = advice::of(report).into_iter().map(|(text, ranks)| format!("{}: {text}", name_ranks(ranks)));
    add_section(&mut lines, "What to change", advice.collect());
    if report.failure().is_none() {
        lines.push("\nEvery byte arrived right.".to_owned());
    }
    lines.join("\n")
}

fn add_section(lines: &mut Vec<String>, heading: &str, items: Vec<String>) {
    if !items.is_empty() {
        lines.push(format!("\n{heading}"));
        lines.extend(items.iter().map(|item| format!("  {item}")));
    }
}

fn cells(row: &Row, profiles: &BTreeMap<usize, Profile>) -> [String; HEADINGS.len()] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".to_owned());
    let rate = |rate: Option<f64>| or_dash(rate.map(|rate| scaled(rate, &[""])));
    let [one, other] = row.ranks.map(|rank| &profiles[&rank]);
    let gpus = one.gpu.as_ref().zip(other.gpu.as_ref()).filter(|_| row.memory.needs_gpu());
    let latency = row.latency_us.map(time);
    let verdict = match row.verified {
        Some(false) => "WRONG",
        Some(true) if row.error.is_none() => "right",
        _ => "FAILED",
    };
    [
        format!("{}, {}", one.rank, other.rank),
        if row.between_hosts {
            format!("{}, {}", one.host_name, other.host_name)
        } else {
            one.host_name.clone()
        },
        or_dash(gpus.map(|(one, other)| format!("{}, {}", one.ordinal, other.ordinal))),
        name(&row.memory),
        or_dash(row.path.clone()),
        if row.simulated { "simulated".to_owned() } else { or_dash(latency) },
        rate(row.get_gb_per_s),
        rate(row.put_gb_per_s),
        rate(row.nominal_gb_per_s),
        or_dash(row.ports.as_ref().map(|ports| ports.each_ref().map(name_ports).join(", "))),
        verdict.to_owned(),
    ]
}

fn name_ports(carriers: &Carriers) -> String {
    match &carriers.names[..] {
        [] => "-".to_owned(),
        names if carriers.counted || names.len() == 1 => names.join("+"),
        names => format!("some of {}", names.len()),
    }
}

fn aligned<const COLUMNS: usize>(rows: &[[String; COLUMNS]]) -> Vec<String> {
    let widths: [usize; COLUMNS] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}")).collect();
        cells.join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
