//! Builds libucp and the allocation hooks for the wheel. maturin builds only one crate, and takes other files
//! from that crate's output directory.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    for source in ["memferry", "memferry-cuda", "memferry-hooks", "memferry-ucp", "memferry-verbs"] {
        println!("cargo::rerun-if-changed=../{source}");
    }
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    if var_os("CARGO_FEATURE_LIBRARIES").is_none() {
        return;
    }
    let [cargo, out, target] =
        ["CARGO", "OUT_DIR", "TARGET"].map(|name| PathBuf::from(var_os(name).expect(name)));
    // The outer build holds the lock on its own target directory. This one lies beside `OUT_DIR`, which differs for each
    // version of Python, so that their wheels share one build of the libraries.
    let libraries = out.join("../../memferry-libraries");
    for (package, built, shipped) in [
        ("memferry-hooks", "libmemferry_hooks.so", "libmemferry_hooks.so"),
        ("memferry-ucp", "libucp.so", "libucp.so.0"),
    ] {
        let mut build = Command::new(&cargo);
        build
            .args(["build", "--release", "--manifest-path", &format!("../{package}/Cargo.toml"), "--target"])
            .arg(&target);
        build.arg("--target-dir").arg(&libraries);
        assert!(build.status().expect("cargo runs").success(), "{package} did not build");
        std::fs::copy(libraries.join(&target).join("release").join(built), out.join(shipped))
            .expect("the library was built");
    }
}
