//! `memferry run`, as a user runs it.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use memferry_testkit::{hooks_library, sim, ucp_library};

/// A folder with the command and libucp in it.
fn install(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::hard_link(env!("CARGO_BIN_EXE_memferry"), folder.join("memferry")).unwrap();
    std::fs::hard_link(ucp_library(), folder.join("libucp.so.0")).unwrap();
    folder
}

fn run(folder: &Path, arguments: &[&str]) -> Output {
    let mut command = Command::new(folder.join("memferry"));
    command.arg("run").args(arguments).current_dir(folder);
    command.env("MEMFERRY_HOOKS_LOG", "log").env("MEMFERRY_CUDA_LIBRARY", sim::library()).output().unwrap()
}

#[test]
fn hooks_see_linked_calls_dlsym_and_cu_get_proc_address() {
    let (folder, driver) = (install("hooked"), sim::library());
    std::fs::copy(hooks_library(), folder.join("libmemferry_hooks.so")).unwrap();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/allocator.c");
    let mut compile = Command::new("cc");
    compile.arg(source).arg(&driver).args(["-ldl", "-o"]).arg(folder.join("allocator"));
    assert!(compile.status().unwrap().success());

    let output = run(&folder, &["--hooks", "--", "./allocator", driver.to_str().unwrap()]);
    assert!(output.status.success(), "{output:?}");
    let log = std::fs::read_to_string(folder.join("log")).unwrap();
    let without_pid_and_address = |line: &str| {
        let words: Vec<_> = line.split(' ').collect();
        format!("{} {}", words[1], words[3..].join(" "))
    };
    assert_eq!(
        log.lines().map(without_pid_and_address).collect::<Vec<_>>(),
        [
            "allocate 1001 device gpu=0 cuMemAlloc_v2",
            "free 1001 device gpu=0 cuMemFree_v2",
            "allocate 1002 device gpu=0 cuMemAlloc_v2",
            "allocate 1003 pool gpu=0 cuMemAllocAsync",
            "free 1003 pool gpu=0 cuMemFree_v2",
        ]
    );
}

#[test]
fn the_exit_status_and_a_signal_pass_through() {
    let folder = install("plain");
    assert_eq!(run(&folder, &["sh", "-c", "exit 7"]).status.code(), Some(7));
    assert_eq!(run(&folder, &["--", "sh", "-c", "kill -TERM $$"]).status.signal(), Some(15));
}

#[test]
fn a_missing_program_or_library_is_named() {
    let folder = install("incomplete");
    for (arguments, cause) in [
        (&["./nothing"][..], "cannot run ./nothing"),
        (&["--hooks", "true"], "libmemferry_hooks.so is in none of"),
        (&["--as", "ucx,nixl", "true"], "--as nixl needs memferry's Python package"),
    ] {
        let output = run(&folder, arguments);
        assert!(
            !output.status.success() && String::from_utf8_lossy(&output.stderr).contains(cause),
            "{output:?}"
        );
    }
    std::fs::remove_file(folder.join("libucp.so.0")).unwrap();
    std::fs::write(folder.join("libucp.so.0"), "another's").unwrap();
    assert!(String::from_utf8_lossy(&run(&folder, &["true"]).stderr).contains("libucp.so.0 is in none of"));
}

#[test]
fn a_stand_in_goes_first_on_the_python_path_and_needs_no_libucp() {
    let folder = install("stand-in");
    let shim = folder.join("compat/_shims/mooncake");
    std::fs::create_dir_all(&shim).unwrap();
    std::fs::remove_file(folder.join("libucp.so.0")).unwrap();
    let mut command = Command::new(folder.join("memferry"));
    command.args(["run", "--as", "mooncake", "--", "sh", "-c", "echo $PYTHONPATH $LD_PRELOAD $OMPI_MCA_pml"]);
    let output = command.env_clear().env("PYTHONPATH", "/mine").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{}:/mine\n", shim.display()), "{output:?}");
}

#[test]
fn a_libucp_that_a_wheel_bundles_is_never_loaded() {
    let folder = install("bundled");
    let (bundle, name) = (folder.join("site/peer.libs"), "libucp-0123abcd.so.0.0.0");
    std::fs::create_dir_all(&bundle).unwrap();
    std::fs::write(bundle.join(name), "no library").unwrap();
    let source = format!(
        r#"#include <dlfcn.h>
        #include <stdio.h>
        int main(void) {{
            void *library = dlopen("{name}", RTLD_NOW | RTLD_DEEPBIND);
            puts(library ? ((char *(*)(void))dlsym(library, "ucp_get_version_string"))() : dlerror());
        }}"#
    );
    std::fs::write(folder.join("loader.c"), source).unwrap();
    let compile = Command::new("cc").args(["loader.c", "-ldl", "-o", "loader"]).current_dir(&folder).status();
    assert!(compile.unwrap().success());
    let mut command = Command::new(folder.join("memferry"));
    command.args(["run", "./loader"]).current_dir(&folder).env("PYTHONPATH", folder.join("site"));
    assert_eq!(command.env("LD_LIBRARY_PATH", bundle).output().unwrap().stdout, b"1.22.0\n");
}
