//! Binds the library's own references to its own functions.

fn main() {
    // The hooks that it hands out must be these, whoever else defines the driver's names.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
