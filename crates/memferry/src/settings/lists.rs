//! Lists in UCX's grammar: `all`, `a,b` to allow those alone, or `^a,b` to allow the rest.

use super::values::{Parsed, clean};

#[derive(Clone, Debug)]
pub(crate) struct List {
    /// The listed names, in lower case.
    pub(super) names: Vec<String>,
    pub(super) negated: bool,
}

impl Default for List {
    fn default() -> Self {
        Self { names: Vec::new(), negated: true }
    }
}

impl List {
    pub(super) fn parse(text: &str) -> Parsed<Self> {
        let (negated, items) = text.strip_prefix('^').map_or((false, text), |rest| (true, rest));
        let items = items.split([',', ' ', '\t']).map(clean).filter(|name| !name.is_empty());
        let names: Vec<_> = items.map(str::to_lowercase).collect();
        if names.iter().any(|name| name.contains('^')) {
            let (denied, allowed): (Vec<_>, Vec<_>) = names.into_iter().partition(|name| name.contains('^'));
            let (denied, allowed) = (denied.join(",").replace('^', ""), allowed.join(","));
            let guess = match negated || allowed.is_empty() {
                true => format!("`{}`", format!("^{allowed},{denied}").replace("^,", "^")),
                false => format!("`^{denied}`, or `{allowed}`"),
            };
            return Err(format!(
                "a `^` negates the whole list, and can only start it; did you mean {guess}?"
            ));
        }
        match &names[..] {
            [] => Err("expected `all`, `a,b` or `^a,b`".to_owned()),
            [all] if all == "all" => Ok(Self { names: Vec::new(), negated: !negated }),
            _ if names.iter().any(|name| name == "all") => {
                Err("`all` can only stand alone; did you mean `all`?".to_owned())
            }
            _ => Ok(Self { names, negated }),
        }
    }

    pub(crate) fn allows_all(&self) -> bool {
        self.negated && self.names.is_empty()
    }

    pub(crate) fn allows_by_name(&self) -> bool {
        !self.negated && !self.names.is_empty()
    }

    pub(crate) fn allows_device(&self, device: &str) -> bool {
        self.names.iter().any(|name| names_device(name, device)) != self.negated
    }

    /// The entries that name none of these devices.
    pub(super) fn unmatched<'a>(&'a self, devices: &'a [&str]) -> impl Iterator<Item = &'a str> {
        let is_unmatched = |name: &&str| !devices.iter().any(|device| names_device(name, device));
        self.names.iter().map(String::as_str).filter(is_unmatched)
    }
}

/// True if a list entry names the device. `mlx5_[0-3]` stands for four names, and a name without a port for all of its
/// ports.
fn names_device(name: &str, device: &str) -> bool {
    let device = device.to_lowercase();
    let without_port = device.split(':').next().unwrap_or_default();
    let in_range = |device: &str| {
        let (prefix, rest) = name.split_once('[')?;
        let (range, suffix) = rest.split_once(']')?;
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let number: u32 = device.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?;
        Some((low.parse().ok()?..=high.parse().ok()?).contains(&number))
    };
    [&device, without_port].into_iter().any(|device| name == device || in_range(device) == Some(true))
}
