//! Binds the library's own references to its own functions.

fn main() {
    // `dlsym` and `cuGetProcAddress` must return our own wrappers, even if another library defines the same
    // names.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
}
