//! Compiles the copy kernel's own source for the CPU.

fn main() {
    println!("cargo::rerun-if-changed=src/kernel.c");
    println!("cargo::rerun-if-changed=../memferry-cuda/kernel");
    // `cuGetProcAddress` must hand out our own functions, also when hooks of the same names are preloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-Bsymbolic");
    cc::Build::new()
        .file("src/kernel.c")
        .include("../memferry-cuda/kernel")
        .flag("-fno-strict-aliasing")
        .opt_level(2)
        .compile("kernel");
}
