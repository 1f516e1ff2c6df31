//! Keeps the workers of this package's tests, documentation tests and examples on loopback when cargo runs them.
//! It changes nothing in the library.

fn main() {
    println!("cargo::rustc-env=MEMFERRY_NET_DEVICES=lo");
    println!("cargo::rerun-if-changed=build.rs");
}
