//! Configuration. What memferry has a setting for takes effect; any other key is only kept and printed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_uint;

use memferry::diagnostics::{self, Setting};
use memferry::{Worker, WorkerBuilder};

use crate::abi::*;
use crate::ffi::{File, Handle, Out, Text, quietly, status_of};
use crate::status::{Result, Status};

/// Keys are without `UCX_`.
#[derive(Clone, Default)]
pub(crate) struct Config {
    /// From a file, or from the environment.
    ambient: BTreeMap<String, String>,
    /// What the program chose, itself or by its prefix. It overrides `MEMFERRY_*` too.
    chosen: RefCell<BTreeMap<String, String>>,
}

impl Config {
    pub(crate) fn read(prefix: Option<&str>, file: Option<&str>) -> Self {
        let text = file.and_then(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
        let in_file = text.lines().filter_map(|line| line.split_once('='));
        let in_file = in_file.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()));
        let variables = std::env::vars_os();
        let variables =
            variables.filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let (mut config, prefix) = (Self::default(), prefix.map(|prefix| format!("{prefix}_")));
        for (name, value) in in_file.chain(variables).filter(|(_, value)| !value.is_empty()) {
            let Some(key) = name.strip_prefix("UCX_") else { continue };
            match prefix.as_ref().and_then(|prefix| key.strip_prefix(prefix)) {
                Some(key) => config.chosen.get_mut().insert(key.to_owned(), value),
                None => config.ambient.insert(key.to_owned(), value),
            };
        }
        config
    }

    pub(crate) fn builder(&self) -> Result<WorkerBuilder> {
        let (mut builder, chosen) = (Worker::builder(), self.chosen.borrow());
        for Setting { name, ucx_variable, origin, .. } in diagnostics::settings(&builder)? {
            let key = ucx_variable.and_then(|variable| variable.strip_prefix("UCX_")).unwrap_or_default();
            match (chosen.get(key), self.ambient.get(key), &origin[..]) {
                (Some(value), ..) | (_, Some(value), "default") => builder = builder.set(name, value),
                // UCP's listeners admit anybody, and its programs know of no token. One that is set is still demanded.
                (.., "default") if name == "listen_without_token" => builder = builder.set(name, true),
                _ => {}
            }
        }
        Ok(builder)
    }

    fn modify(&self, key: &str, value: &str) -> Result<()> {
        if key.ends_with("_SIZE") && !is_size(value) {
            return Err(Status::invalid(format_args!("{key} is `{value}`: expected a size, such as 8K")));
        }
        let changed = self.clone();
        changed.chosen.borrow_mut().insert(key.to_owned(), value.to_owned());
        diagnostics::settings(&changed.builder()?)?;
        self.chosen.replace(changed.chosen.take());
        Ok(())
    }

    /// Programs parse this, so it has nothing but lines of `UCX_KEY=value`.
    fn lines(&self) -> Result<String> {
        let mut values = self.ambient.clone();
        values.extend(self.chosen.borrow().clone());
        for Setting { ucx_variable, value, .. } in diagnostics::settings(&self.builder()?)? {
            values.extend(
                ucx_variable.and_then(|variable| Some((variable.strip_prefix("UCX_")?.to_owned(), value))),
            );
        }
        Ok(values.iter().map(|(key, value)| format!("UCX_{key}={}\n", value.replace('\n', " "))).collect())
    }
}

fn is_size(value: &str) -> bool {
    let value = value.trim().to_lowercase();
    let unit = value.trim_start_matches(|c: char| c.is_ascii_digit());
    let is_unit =
        matches!(unit.trim().trim_end_matches('b').trim_end_matches('i'), "" | "k" | "m" | "g" | "t");
    (unit.len() < value.len() && is_unit) || matches!(&value[..], "inf" | "auto")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, out: Out<Handle<Config>>) -> Status {
    status_of(|| {
        let config = Config::read(prefix.get().as_deref(), file.get().as_deref());
        config.builder().map(|_| out.set(Handle::boxed(config)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(config: Handle<Config>) {
    // SAFETY: the program gives back what `ucp_config_read` gave it.
    quietly(|| drop(unsafe { config.into_box() }));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: Handle<Config>, key: Text, value: Text) -> Status {
    status_of(|| config.modify(&key.get().unwrap_or_default(), &value.get().unwrap_or_default()))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: Handle<Config>, file: File, title: Text, flags: c_uint) {
    quietly(|| {
        if flags & UCS_CONFIG_PRINT_HEADER != 0 {
            file.print(&format!("\n#\n# {}\n#\n\n", title.get().unwrap_or_default()));
        }
        if flags & UCS_CONFIG_PRINT_CONFIG != 0 {
            file.print(&config.lines().unwrap_or_default());
        }
    });
}
