//! Everything that `memferry info` shows.

use super::{Device, Gpu, Hindrance, Link, devices, gpus};
use crate::device::cuda;
use crate::error::Result;
use crate::settings::{Entry, Settings, TABLE};
use crate::{WorkerBuilder, topology};

/// What a worker would find on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inventory {
    /// Identifies the host. Two processes with the same id are on one host.
    pub host_id: Option<String>,
    /// The newest CUDA version that the driver supports, major and minor.
    pub cuda_version: Option<(u32, u32)>,
    /// The GPUs, or why there are none.
    pub gpus: Result<Vec<Gpu>, Hindrance>,
    /// The links.
    pub links: Vec<Link>,
    /// The devices.
    pub devices: Vec<Device>,
    /// Every setting.
    pub settings: Vec<Setting>,
    /// Settings that are valid but may not do what was meant. A worker logs these as warnings.
    pub notes: Vec<String>,
}

/// A setting, and the value that is in force.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setting {
    /// The name to give [`WorkerBuilder::set`].
    pub name: &'static str,
    /// The setting's `MEMFERRY_*` variable.
    pub variable: String,
    /// The UCX variable that applies when the `MEMFERRY_*` one is unset.
    pub ucx_variable: Option<&'static str>,
    /// What the setting does.
    pub meaning: &'static str,
    /// The default value, or an empty string if there is none.
    pub default: &'static str,
    /// The value in force. A token is shown as `(hidden)`.
    pub value: String,
    /// `default`, `builder`, or the variable that gave the value.
    pub origin: String,
}

/// Looks at the host as a worker with these settings would. It initialises CUDA, but creates no context.
pub fn inventory(builder: &WorkerBuilder) -> Result<Inventory> {
    let (settings, interfaces) = (builder.resolve()?, topology::interfaces());
    let gpus = gpus::gpus(settings.switches());
    let devices = devices::devices(&settings, &interfaces, &gpus);
    let interface_names: Vec<&str> = interfaces.iter().map(|interface| interface.name.as_str()).collect();
    Ok(Inventory {
        host_id: topology::host_id(&settings),
        cuda_version: cuda::driver_version().ok().map(|(major, minor)| (major as u32, minor as u32)),
        gpus,
        links: devices::links(&settings, &devices),
        devices,
        settings: describe_all(&settings),
        notes: settings.notes(&interface_names),
    })
}

/// The settings that a worker from this builder would have, or what is wrong with them. It does not initialise CUDA.
pub fn settings(builder: &WorkerBuilder) -> Result<Vec<Setting>> {
    Ok(describe_all(&builder.resolve()?))
}

fn describe_all(settings: &Settings) -> Vec<Setting> {
    let describe = |entry: &Entry| {
        let given = settings.given.iter().find(|given| given.name == entry.name);
        let is_secret = entry.name == "token" && settings.token.is_some();
        Setting {
            name: entry.name,
            variable: entry.variable(),
            ucx_variable: entry.ucx,
            meaning: entry.meaning,
            default: entry.default,
            value: if is_secret { "(hidden)" } else { given.map_or(entry.default, |given| &given.value) }
                .to_owned(),
            origin: given
                .map_or("default", |given| given.variable.as_deref().unwrap_or("builder"))
                .to_owned(),
        }
    };
    TABLE.iter().map(describe).collect()
}
