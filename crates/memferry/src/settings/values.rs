//! Reading values as people type them. An error says what was expected.

use std::time::Duration;

pub(super) type Parsed<T> = Result<T, String>;

/// Strips the spaces, line ends and quotes that scripts and `.env` files leave around a value.
pub(super) fn clean(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\''))
}

/// The candidate with the smallest edit distance from the text, and that distance.
pub(crate) fn nearest<'a>(
    text: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<(usize, &'a str)> {
    let edits =
        |candidate: &str| strsim::damerau_levenshtein(&text.to_lowercase(), &candidate.to_lowercase());
    candidates.into_iter().map(|candidate| (edits(candidate), candidate)).min_by_key(|(edits, _)| *edits)
}

/// Parses one of several values. `choices` has the spellings of each, the usual one first.
pub(super) fn choice<T: Copy>(text: &str, choices: &[(&[&str], T)]) -> Parsed<T> {
    let is_it = |spellings: &[&str]| spellings.iter().any(|spelling| spelling.eq_ignore_ascii_case(text));
    choices.iter().find(|(spellings, _)| is_it(spellings)).map(|(_, value)| *value).ok_or_else(|| {
        let usual: Vec<_> = choices.iter().map(|(spellings, _)| spellings[0]).collect();
        let all = choices.iter().flat_map(|(spellings, _)| spellings.iter().copied());
        let near = nearest(text, all).filter(|&(edits, _)| 2 * edits <= text.len());
        let guess = near.map(|(_, guess)| format!("; did you mean `{guess}`?")).unwrap_or_default();
        format!("expected one of {}{guess}", usual.join(", "))
    })
}

pub(super) const YES: &[&str] = &["yes", "y", "on", "true", "1"];
pub(super) const NO: &[&str] = &["no", "n", "off", "false", "0"];
pub(super) const TRY: &[&str] = &["try", "auto"];

pub(super) fn switch(text: &str) -> Parsed<bool> {
    choice(text, &[(YES, true), (NO, false)])
}

/// A number, which may have a fraction, times its unit.
fn quantity(text: &str, units: &[(&[&str], u64)], example: &str) -> Parsed<u64> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    if number.is_empty() {
        let infinity = choice(text, &[(&["inf", "infinity", "unlimited"], u64::MAX)]);
        return infinity.map_err(|_| format!("expected a number such as {example}, or `inf`"));
    }
    let scale = choice(unit.trim(), units).map_err(|_| {
        let spellings = units.iter().flat_map(|(spellings, _)| spellings.iter().copied());
        let guess = nearest(unit.trim(), spellings).map_or("", |(_, guess)| guess);
        format!("expected a number such as {example}; did you mean `{number}{guess}`?")
    })?;
    let fraction = || number.parse::<f64>().ok().map(|number| (number * scale as f64) as u64);
    let value = number.parse::<u64>().ok().map(|number| number.saturating_mul(scale)).or_else(fraction);
    value.ok_or_else(|| format!("expected a number such as {example}"))
}

pub(super) fn count(text: &str) -> Parsed<u64> {
    quantity(text, &[(&[""], 1), (&["K"], 1 << 10), (&["M"], 1 << 20)], "4096")
}

pub(super) fn bytes(text: &str) -> Parsed<u64> {
    let units: [(&[&str], u64); 5] = [
        (&["KiB", "K", "KB"], 1 << 10),
        (&["MiB", "M", "MB"], 1 << 20),
        (&["GiB", "G", "GB"], 1 << 30),
        (&["TiB", "T", "TB"], 1 << 40),
        (&["", "B", "bytes"], 1),
    ];
    quantity(text, &units, "8K or 512 MiB")
}

pub(super) fn duration(text: &str) -> Parsed<Duration> {
    let units: [(&[&str], u64); 4] = [
        (&["s", "", "sec", "seconds"], 1000),
        (&["ms"], 1),
        (&["min", "m", "minutes"], 60_000),
        (&["h", "hours"], 3_600_000),
    ];
    match quantity(text, &units, "30s or 500ms")? {
        0 => Err("expected at least 1ms".to_owned()),
        milliseconds => Ok(Duration::from_millis(milliseconds)),
    }
}

pub(super) fn percent(text: &str) -> Parsed<u8> {
    let number = text.trim_end_matches('%').trim().parse().ok();
    number.filter(|percent| (1..=100).contains(percent)).ok_or_else(|| "expected 1 to 100 percent".to_owned())
}
