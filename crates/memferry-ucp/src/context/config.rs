//! A `ucp_config_t`. A key takes effect if memferry has a setting for it. Any other key is only kept and printed.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use memferry::diagnostics::{self, Setting};
use memferry::{Worker, WorkerBuilder};
use parking_lot::Mutex;

use super::config_files::{self, Assignment};
use super::config_keys;
use crate::abi::UCS_ERR_NO_DEVICE;
use crate::ffi::log::log;
use crate::ffi::status::{Result, Status};

/// The settings whose defaults differ under libucp.
const DEFAULTS: &[(&str, &str)] = &[
    // UCP's listeners admit anybody, and its programs know of no token. A configured token still applies.
    ("listen_without_token", "true"),
    // Programs send a great deal before the first receive. This much is taken in even while the program computes.
    ("receive_budget", "1 GiB"),
    // MPI programs count on a small send finishing without its receive, wherever its buffer is.
    ("gpu_eager_limit", "8K"),
];

/// The settings that name transports and devices. UCX takes any names, and only `ucp_init` finds out that they are no use.
const NAME_LISTS: [&str; 5] = ["transports", "net_devices", "shm_devices", "acc_devices", "self_devices"];

/// Where a value comes from. Each source overrides those before it, and a `MEMFERRY_*` variable overrides only the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// `UCX_KEY`.
    Plain,
    /// `UCX_PREFIX_KEY`, with the program's prefix.
    Infixed,
    /// `PREFIX_UCX_KEY`.
    Prefixed,
    /// `ucp_config_modify`.
    Program,
}

#[derive(Clone)]
struct Value {
    text: String,
    source: Source,
    /// The name under which it was given, and the place if that is a file.
    origin: String,
}

#[derive(Default)]
pub(crate) struct Config {
    /// By their keys without any prefix.
    values: RefCell<BTreeMap<String, Value>>,
    /// What was wrong with the files. It is logged once the log level is known.
    warnings: Vec<String>,
}

impl Config {
    /// Reads UCX's files, then the one that the program names, and then the environment. Later values win.
    pub(crate) fn read(prefix: Option<&str>, file: Option<&str>) -> Result<Self> {
        let mut config = Self::default();
        let paths = config_files::standard_paths().into_iter().chain(file.map(PathBuf::from));
        let in_files: Vec<_> =
            paths.flat_map(|path| config_files::read(&path, &mut config.warnings)).collect();
        let in_environment = std::env::vars_os().filter_map(|(name, value)| {
            Some(Assignment { name: name.into_string().ok()?, value: value.into_string().ok()?, place: None })
        });
        let values = config.values.get_mut();
        for Assignment { name, value: text, place } in in_files.into_iter().chain(in_environment) {
            if let Some((key, source)) = key_of(&name, prefix).filter(|_| !text.trim().is_empty())
                && values.get(key).is_none_or(|earlier| earlier.source <= source)
            {
                let origin = place.map_or(name.clone(), |place| format!("{name} at {place}"));
                values.insert(key.to_owned(), Value { text, source, origin });
            }
        }
        config.check()?;
        Ok(config)
    }

    /// Sets one key. A value that is refused leaves the configuration unchanged.
    pub(crate) fn modify(&self, key: &str, text: &str) -> Result<()> {
        if !config_keys::may_exist(key) {
            return Err(Status::invalid(format_args!("UCX has no configuration key `{key}`")));
        } else if !config_keys::accepts(key, text) {
            return Err(Status::invalid(format_args!("{key} is `{text}`: expected a size, such as 8K")));
        }
        let changed = Self { values: self.values.clone(), warnings: Vec::new() };
        let value = Value { text: text.to_owned(), source: Source::Program, origin: key.to_owned() };
        changed.values.borrow_mut().insert(key.to_owned(), value);
        changed.check()?;
        self.values.swap(&changed.values);
        Ok(())
    }

    /// Every setting, with the value that this configuration has for it unless a `MEMFERRY_*` variable overrides that.
    fn settings(&self) -> Result<Vec<(Setting, Option<Value>)>> {
        let values = self.values.borrow();
        let with_value = |setting: Setting| {
            let value = key_of_setting(&setting).and_then(|key| values.get(key));
            let is_overridden = std::env::var_os(&setting.variable).is_some_and(|value| !value.is_empty());
            (setting, value.filter(|value| value.source > Source::Plain || !is_overridden).cloned())
        };
        Ok(diagnostics::settings(&without_name_lists())?.into_iter().map(with_value).collect())
    }

    /// Refuses a value that its setting does not take, except among the [`NAME_LISTS`].
    fn check(&self) -> Result<()> {
        for (Setting { name, .. }, value) in self.settings()? {
            if let Some(value) = value.filter(|_| !NAME_LISTS.contains(&name)) {
                check_value(name, &value).map_err(Status::invalid)?;
            }
        }
        Ok(())
    }

    /// Translates the configuration into settings for core workers.
    pub(crate) fn builder(&self) -> Result<WorkerBuilder> {
        let mut builder = Worker::builder();
        for (Setting { name, origin, .. }, value) in self.settings()? {
            if let Some(mut value) = value {
                if name == "transports" {
                    value.text = without_unknown_transports(&value);
                }
                check_value(name, &value).map_err(|cause| Status::because(UCS_ERR_NO_DEVICE, cause))?;
                builder = builder.set(name, value.text);
            } else if let Some((_, default)) =
                DEFAULTS.iter().find(|(known, _)| *known == name && origin == "default")
            {
                builder = builder.set(name, default);
            }
        }
        Ok(builder)
    }

    /// Warns of bad lines in the files, and of keys that matter and do nothing here. Each warning is given once in a
    /// process.
    pub(crate) fn warn(&self) -> Result<()> {
        static GIVEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
        let settings = self.settings()?;
        let has_setting =
            |key: &str| settings.iter().any(|(setting, _)| key_of_setting(setting) == Some(key));
        let values = self.values.borrow();
        let unused =
            values.iter().filter(|(key, value)| value.source != Source::Program && !has_setting(key));
        let ignored = unused.filter_map(|(key, Value { origin, .. })| {
            Some(format!("{origin} has no effect on memferry; {}", config_keys::advice_if_ignored(key)?))
        });
        let transports = settings.iter().find(|(setting, _)| setting.name == "transports");
        let unknown = transports.and_then(|(_, value)| value.as_ref()).into_iter().flat_map(|value| {
            let warning =
                |name| format!("{}: there is no transport `{name}`, so it is ignored", value.origin);
            split_list(&value.text).1.filter(|name| !is_transport(name)).map(warning)
        });
        for warning in self.warnings.iter().cloned().chain(ignored).chain(unknown) {
            if GIVEN.lock().insert(warning.clone()) {
                log!(Warn, "{warning}");
            }
        }
        Ok(())
    }

    /// The text for `ucp_config_print`. UCXX parses it, so it has nothing but lines of `UCX_KEY=value`.
    pub(crate) fn lines(&self) -> Result<String> {
        let mut texts: BTreeMap<_, _> =
            self.values.borrow().iter().map(|(key, value)| (key.clone(), value.text.clone())).collect();
        for (setting, value) in self.settings()? {
            let Some(key) = key_of_setting(&setting) else { continue };
            let own = || std::env::var(&setting.variable).ok().filter(|text| !text.is_empty());
            texts.insert(key.to_owned(), value.map(|value| value.text).or_else(own).unwrap_or(setting.value));
        }
        let unquoted = |text: &str| text.trim().trim_matches(['"', '\'']).to_owned();
        Ok(texts
            .iter()
            .map(|(key, text)| format!("UCX_{key}={}\n", unquoted(text).replace('\n', " ")))
            .collect())
    }
}

/// The key that a variable sets for a program with this prefix, if any.
fn key_of<'a>(variable: &'a str, prefix: Option<&str>) -> Option<(&'a str, Source)> {
    let without_prefix = |name: &'a str| name.strip_prefix(prefix?)?.strip_prefix('_');
    if let Some(key) = without_prefix(variable).and_then(|name| name.strip_prefix("UCX_")) {
        return Some((key, Source::Prefixed));
    }
    let key = variable.strip_prefix("UCX_")?;
    Some(without_prefix(key).map_or((key, Source::Plain), |key| (key, Source::Infixed)))
}

fn key_of_setting(setting: &Setting) -> Option<&'static str> {
    setting.ucx_variable?.strip_prefix("UCX_")
}

/// Whether a list starts with `^`, and its names.
fn split_list(list: &str) -> (bool, impl Iterator<Item = &str>) {
    let list = list.trim().trim_matches(['"', '\'']);
    let names = list.strip_prefix('^').unwrap_or(list).split([',', ' ', '\t']);
    (list.starts_with('^'), names.filter(|name| !name.is_empty()))
}

/// Whether memferry knows this transport. A name with a misplaced `^` counts as known, so that it stays an error and is
/// not passed over.
fn is_transport(name: &str) -> bool {
    let with_a_known_one = without_name_lists().set("transports", format!("self,{name}"));
    name.eq_ignore_ascii_case("all") || name.contains('^') || diagnostics::settings(&with_a_known_one).is_ok()
}

/// UCX only warns of a transport that it does not know, which may be a plug-in's or a later release's. A list that allows
/// nothing else stays as it is, and fails.
fn without_unknown_transports(value: &Value) -> String {
    let (is_negated, names) = split_list(&value.text);
    let known = names.filter(|name| is_transport(name)).collect::<Vec<_>>().join(",");
    match (is_negated, known.is_empty()) {
        (true, true) => "all".to_owned(),
        (true, false) => format!("^{known}"),
        (false, true) => value.text.clone(),
        (false, false) => known,
    }
}

/// A builder with `all` for each of the [`NAME_LISTS`], so that no name in the environment can make its settings fail.
fn without_name_lists() -> WorkerBuilder {
    NAME_LISTS.iter().fold(Worker::builder(), |builder, name| builder.set(name, "all"))
}

/// Checks one value against its setting. The error names the variable or the line that the value is from.
fn check_value(setting: &str, Value { text, origin, .. }: &Value) -> std::result::Result<(), String> {
    let resolved = diagnostics::settings(&without_name_lists().set(setting, text));
    resolved.map(drop).map_err(|error| format!("{origin}: {error}"))
}
