//! Gives the library UCP's soname, and compiles the one function that Rust cannot define.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=src/entry/ucs_log.c");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // The library's own calls must never bind to a real libucp, and `dlclose` must not unmap code that its threads run.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic,-z,nodelete");
    cc::Build::new().file("src/entry/ucs_log.c").compile("ucs_log");

    // Cargo can only call the file libucp.so, so a link adds the name that programs look for on a search path.
    let out = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    if let Some(build) = out.ancestors().find(|directory| directory.ends_with("build")) {
        let _ = std::os::unix::fs::symlink("libucp.so", build.with_file_name("libucp.so.0"));
    }
}
