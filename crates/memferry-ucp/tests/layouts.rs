//! Checks our layouts and constants against UCX's headers: the system's, and those under each directory that
//! `MEMFERRY_TEST_UCX_HEADERS` lists.

#[path = "../src/abi/mod.rs"]
mod abi;

use std::collections::HashSet;
use std::io::Write;
use std::process::{Command, ExitCode, Output, Stdio};

use libtest_mimic::{Arguments, Failed, Trial};

const HEADERS: &str = "#include <stddef.h>\n#include <netinet/in.h>\n#include <ucp/api/ucp.h>\n";

fn compile(directory: &str, mode: &[&str], source: &str) -> Output {
    let mut compiler = Command::new("cc");
    compiler.args(["-I", directory, "-x", "c", "-"]).args(mode);
    let mut compiler =
        compiler.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    compiler.wait_with_output().unwrap()
}

fn check(directory: &str) -> Result<(), Failed> {
    let text = String::from_utf8(compile(directory, &["-E", "-dD"], HEADERS).stdout)?;
    let names: HashSet<_> = text.split(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let minor =
        text.lines().find_map(|line| line.strip_prefix("#define UCP_API_MINOR ")?.trim().parse().ok());
    // The newest release that we claim must have everything, which also catches a misspelt name.
    let has_everything = minor.ok_or("the headers have no version").map(|minor: u32| minor >= 22)?;
    let facts = [abi::constants(), abi::plain_structs(), abi::masked_structs()].into_iter().flatten();
    let assertions: Vec<_> = facts
        .filter(|fact| has_everything || names.contains(fact.needs))
        .map(|abi::declare::Fact { expression, value, .. }| {
            format!("_Static_assert({expression} == {value}, \"{expression}\");\n")
        })
        .collect();
    assert!(assertions.len() > 300, "only {} facts apply", assertions.len());
    let output = compile(directory, &["-fsyntax-only"], &(HEADERS.to_owned() + &assertions.concat()));
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

fn main() -> ExitCode {
    let others = std::env::var("MEMFERRY_TEST_UCX_HEADERS").unwrap_or_default();
    let trial = |directory: &str| {
        let is_there = std::path::Path::new(directory).join("ucp/api/ucp.h").exists();
        let (name, directory) = (format!("layouts_match_the_headers_in {directory}"), directory.to_owned());
        let kind = if is_there { "" } else { "skipped: there are no UCX headers" };
        Trial::test(name, move || check(&directory)).with_kind(kind).with_ignored_flag(!is_there)
    };
    let trials = ["/usr/include"].into_iter().chain(others.split_terminator(':')).map(trial).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
