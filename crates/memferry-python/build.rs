//! maturin builds one crate, and takes other files from its output directory. So the hooks are built from here.

use std::env::var_os;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=../memferry-hooks");
    println!("cargo::rerun-if-changed=../memferry-cuda");
    if var_os("CARGO_FEATURE_HOOKS").is_none() {
        return;
    }
    let [cargo, out, target] =
        ["CARGO", "OUT_DIR", "TARGET"].map(|name| PathBuf::from(var_os(name).expect(name)));
    let mut build = Command::new(cargo);
    build
        .args(["build", "--release", "--manifest-path", "../memferry-hooks/Cargo.toml", "--target"])
        .arg(&target);
    // The outer build has locked its own directory.
    build.arg("--target-dir").arg(out.join("hooks"));
    assert!(build.status().expect("cargo runs").success(), "the hooks did not build");
    let name = "libmemferry_hooks.so";
    std::fs::copy(out.join("hooks").join(target).join("release").join(name), out.join(name))
        .expect("the hooks were built");
}
