//! The examples.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use memferry_testkit::{pattern, sim};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

fn example(name: &str, driver: &Path) -> Command {
    let program = std::env::current_exe().unwrap().with_file_name("../examples").join(name);
    assert!(program.exists(), "build the example first: cargo build --example {name}");
    let mut command = Command::new(program);
    command.env("MEMFERRY_CUDA_LIBRARY", driver);
    command
}

fn run(driver: &Path, file: &Path) -> Output {
    example("checkpoint", driver).arg(file).output().unwrap()
}

fn scratch(name: &str, bytes: &[u8]) -> PathBuf {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

#[test]
fn every_tensor_arrives_on_the_host_and_on_a_simulated_gpu() {
    let tensors = [
        ("weight", Dtype::BF16, vec![300, 1001], pattern(1, 600_600)),
        ("steps", Dtype::I64, vec![], pattern(2, 8)),
        ("empty", Dtype::F32, vec![0, 3], vec![]),
        ("mask", Dtype::U8, vec![7], pattern(3, 7)),
    ];
    let views = tensors
        .iter()
        .map(|(name, dtype, shape, bytes)| (*name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    let file = scratch("small.safetensors", &safetensors::serialize(views, None).unwrap());
    for (driver, paths) in
        [("no-such-driver.so".into(), &["process-vm", "staged"][..]), (sim::library(), &["cuda-ipc"])]
    {
        let output = run(&driver, &file);
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(output.status.success() && text.ends_with("bit for bit\n"), "{output:?}");
        assert!(
            paths
                .iter()
                .any(|path| text.starts_with(&format!("4 tensors, 600615 bytes, in one batch by {path}"))),
            "{text}"
        );
    }
}

#[test]
fn another_kind_of_file_is_named() {
    let output = run(&sim::library(), &scratch("page.safetensors", b"<html>not found</html>"));
    assert_eq!(output.status.code(), Some(1));
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("page.safetensors is not a safetensors file"),
        "{output:?}"
    );
}

#[test]
fn cudarc_buffers_move_in_stream_order_on_a_simulated_gpu() {
    // cudarc looks for the driver by its usual name.
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("simulated-driver");
    let _ = std::fs::remove_dir_all(&directory);
    std::fs::create_dir_all(&directory).unwrap();
    std::os::unix::fs::symlink(sim::library(), directory.join("libcuda.so")).unwrap();
    let output =
        example("cudarc_streams", &sim::library()).env("LD_LIBRARY_PATH", directory).output().unwrap();
    assert_eq!(output.stdout, b"1048576 values arrived in stream order, by gpu-staged\n", "{output:?}");
}
