//! The `memferry` command.

use std::process::ExitCode;

use memferry_cli::Installation;

fn main() -> ExitCode {
    let program = std::env::current_exe().unwrap_or_else(|_| "memferry".into());
    let libraries = ["", "../lib"].map(|directory| program.with_file_name(directory)).into();
    memferry_cli::main(&Installation { program, arguments: Vec::new(), libraries }, std::env::args_os())
        .into()
}
