//! Checks our layouts and constants against the system's `verbs.h`.

#[path = "../src/abi.rs"]
mod abi;

use std::io::Write;
use std::process::{Command, ExitCode, Stdio};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

fn check() -> Result<Completion, Failed> {
    if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
        return Ok(Completion::ignored_with("it needs verbs.h, from libibverbs-dev"));
    }
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).spawn()?;
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <infiniband/verbs.h>")?;
    for fact in abi::constants().into_iter().chain(abi::layouts()) {
        writeln!(source, "_Static_assert({fact}, \"{fact}\");")?;
    }
    drop(source);
    if compiler.wait()?.success() { Ok(Completion::Completed) } else { Err("the header disagrees".into()) }
}

fn main() -> ExitCode {
    let trial = Trial::ignorable_test("layouts_match_the_header", check);
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit_code()
}
