//! `memferry info`.

use anyhow::Result;
use clap::Args;
use memferry::Worker;
use memferry::diagnostics::{self, Device, Gpu, Hindrance, Inventory};
use serde_json::{Value, json};

use crate::output::print;

#[derive(Args)]
pub(crate) struct Options {
    /// Prints one JSON object, which also says what each setting means.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let inventory = diagnostics::inventory(&Worker::builder())?;
    print(&if options.json {
        inventory_as_json(&inventory).to_string()
    } else {
        as_lines(&inventory).join("\n")
    })
}

fn hindrance_lines(what: &str, hindrance: Option<&Hindrance>) -> Vec<String> {
    let Some(Hindrance { cause, cure, .. }) = hindrance else { return Vec::new() };
    [format!("    {what}: {cause}")]
        .into_iter()
        .chain(cure.iter().map(|cure| format!("    cure: {cure}")))
        .collect()
}

fn joined(parts: impl IntoIterator<Item = Option<String>>) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn gpu_lines(gpu: &Gpu) -> Vec<String> {
    let location = joined([
        gpu.pci_address.as_ref().map(|address| format!("PCI {address}")),
        gpu.numa_node.map(|node| format!("NUMA node {node}")),
        (!gpu.peers.is_empty()).then(|| format!("maps GPUs {:?}", gpu.peers)),
        gpu.clique.map(|clique| format!("NVLink clique {clique}")),
    ]);
    let mut lines = vec![format!("  {}  {}  {}", gpu.ordinal, gpu.name, gpu.uuid), format!("    {location}")];
    lines.extend(hindrance_lines("no NVLink to other hosts", gpu.not_inter_node.as_ref()));
    lines
}

fn device_lines(device: &Device) -> Vec<String> {
    let Device { name, class, transport, .. } = device;
    let capabilities = joined(device.capabilities.names().map(|name| Some(name.to_owned())));
    let details = joined(device.addresses.iter().map(|address| Some(address.to_string())).chain([
        device.megabits_per_second.map(|speed| format!("{speed} Mb/s")),
        device.numa_node.map(|node| format!("NUMA node {node}")),
    ]));
    let mut lines = vec![format!("  {name:<12}{class:<7}{transport:<11}{capabilities}")];
    lines.extend((!details.is_empty()).then(|| format!("    {details}")));
    lines.extend(hindrance_lines("unavailable", device.unavailable.as_ref()));
    lines
}

fn as_lines(inventory: &Inventory) -> Vec<String> {
    let host = inventory.host_id.as_deref().unwrap_or("unknown");
    let mut lines = vec![format!("memferry {} on host {host}", env!("CARGO_PKG_VERSION"))];
    let cuda = inventory.cuda_version.map(|(major, minor)| format!(" (the driver has CUDA {major}.{minor})"));
    lines.push(format!("\nGPUs{}", cuda.unwrap_or_default()));
    lines.extend(inventory.gpus.iter().flatten().flat_map(gpu_lines));
    lines.extend(hindrance_lines("none", inventory.gpus.as_ref().err()));
    lines.push("\nLinks".to_owned());
    for link in &inventory.links {
        lines.push(format!("  {}", link.name));
        lines.extend(hindrance_lines("unavailable", link.unavailable.as_ref()));
    }
    lines.push(format!("\n{:<14}{:<7}{:<11}capabilities", "Devices", "class", "transport"));
    lines.extend(inventory.devices.iter().flat_map(device_lines));
    lines.push("\nSettings".to_owned());
    for setting in &inventory.settings {
        let origin =
            if setting.origin == "default" { String::new() } else { format!("  (from {})", setting.origin) };
        lines.push(format!("  {}={}{origin}", setting.variable, setting.value));
    }
    if !inventory.notes.is_empty() {
        lines.push("\nNotes".to_owned());
        lines.extend(inventory.notes.iter().map(|note| format!("  {note}")));
    }
    lines
}

fn hindrance_json(hindrance: Option<&Hindrance>) -> Value {
    json!(hindrance.map(|hindrance| json!({ "cause": hindrance.cause, "cure": hindrance.cure })))
}

/// The inventory as `memferry info --json` prints it.
pub fn inventory_as_json(inventory: &Inventory) -> Value {
    let gpus = inventory.gpus.iter().flatten().map(|gpu| {
        json!({
            "ordinal": gpu.ordinal,
            "name": gpu.name,
            "uuid": gpu.uuid,
            "pci_address": gpu.pci_address,
            "numa_node": gpu.numa_node,
            "peers": gpu.peers,
            "clique": gpu.clique.map(|clique| clique.to_string()),
            "not_inter_node": hindrance_json(gpu.not_inter_node.as_ref()),
        })
    });
    let links = (inventory.links.iter())
        .map(|link| json!({ "name": link.name, "unavailable": hindrance_json(link.unavailable.as_ref()) }));
    let devices = inventory.devices.iter().map(|device| {
        json!({
            "name": device.name,
            "class": device.class.to_string(),
            "transport": device.transport,
            "capabilities": device.capabilities.names().collect::<Vec<_>>(),
            "addresses": device.addresses,
            "megabits_per_second": device.megabits_per_second,
            "numa_node": device.numa_node,
            "unavailable": hindrance_json(device.unavailable.as_ref()),
        })
    });
    let settings = inventory.settings.iter().map(|setting| {
        json!({
            "name": setting.name,
            "variable": setting.variable,
            "ucx_variable": setting.ucx_variable,
            "meaning": setting.meaning,
            "default": setting.default,
            "value": setting.value,
            "origin": setting.origin,
        })
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "host_id": inventory.host_id,
        "cuda_version": inventory.cuda_version.map(|(major, minor)| format!("{major}.{minor}")),
        "gpus": Value::from_iter(gpus),
        "no_gpus": hindrance_json(inventory.gpus.as_ref().err()),
        "links": Value::from_iter(links),
        "devices": Value::from_iter(devices),
        "settings": Value::from_iter(settings),
        "notes": inventory.notes,
    })
}
