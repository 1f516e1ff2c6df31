//! Gives the library UCP's name, and compiles the one function that Rust cannot define.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=src/ucs_log.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // Its own calls must never reach a real libucp, and its threads must not outlive its code.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic,-z,nodelete");
    cc::Build::new().file("src/ucs_log.c").compile("ucs_log");

    // Cargo can only call the file libucp.so, and a search path needs the name that programs ask for.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(build) = out.ancestors().find(|directory| directory.ends_with("build")) {
        let _ = std::os::unix::fs::symlink("libucp.so", build.with_file_name("libucp.so.0"));
    }
}
