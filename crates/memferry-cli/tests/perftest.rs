//! `memferry perftest`, as a user runs it. Nothing here asserts a speed.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

const HEADER: &str = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";

fn perftest(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_memferry"));
    memferry_testkit::clear_settings(&mut command);
    command.env("MEMFERRY_CUDA_LIBRARY", memferry_testkit::sim::library());
    command.arg("perftest").args(arguments.split_whitespace()).current_dir(env!("CARGO_TARGET_TMPDIR"));
    command
}

fn lines(arguments: &str) -> Vec<String> {
    let output = perftest(arguments).output().unwrap();
    assert!(output.status.success(), "{arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

#[test]
fn every_test_runs_and_its_columns_agree() {
    let messages = "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_am_lat ucp_am_bw ucp_put_lat ucp_put_bw ucp_get \
        stream_lat stream_bw";
    for (tests, sizes) in [(messages, [1, 300_000]), ("ucp_add ucp_fadd ucp_swap ucp_cswap", [4, 8])] {
        for test in tests.split_whitespace() {
            for (size, memory) in sizes.into_iter().flat_map(|size| [(size, "host"), (size, "cuda")]) {
                let lines = lines(&format!("-l -t {test} -s {size} -m {memory} -n 40 -f -v"));
                let row: Vec<f64> = lines[1].split(',').map(|cell| cell.parse().unwrap()).collect();
                assert_eq!((lines.len(), &lines[0][..], row[0]), (2, HEADER, 40.0));
                let [time, bandwidth, rate] = [row[3], row[5], row[7]];
                let size = f64::from(size) / f64::from(1 << 20);
                assert!((1e6 / time - rate).abs() <= 0.05 * rate + 1.0, "{lines:?}");
                assert!((rate * size - bandwidth).abs() <= 0.01 + size, "{lines:?}");
            }
        }
    }
}

#[test]
fn a_server_runs_a_clients_batch_file() {
    let mut server = perftest("-p 0");
    let mut server =
        server.env("MEMFERRY_LISTEN_WITHOUT_TOKEN", "no").stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(server.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
    let port = said.find_map(|line| Some(line.strip_prefix("listening at 127.0.0.1:")?.to_owned())).unwrap();
    let file = concat!(env!("CARGO_TARGET_TMPDIR"), "/batch");
    std::fs::write(file, "# two tests\nsmall -t tag_lat\n\nlarge -t ucp_get -s 64K -n 1200\n").unwrap();
    let lines = lines(&format!("127.0.0.1 -p {port} -b batch -n 30 -f -N -R 99"));
    assert!(lines[3].contains("| # iterations | 99.0%ile | average |"), "{lines:?}");
    let starts: Vec<_> =
        lines[5..].iter().map(|line| line.split_whitespace().take(2).collect::<Vec<_>>()).collect();
    assert_eq!(starts, [["small", "30"], ["large", "1,200"]]);
    assert!(server.wait().unwrap().success());
}

#[test]
fn bad_input_names_its_cause() {
    for (arguments, cause) in [
        ("-l", "-t must name a test"),
        ("-l -t put_lat", "ucp_put_lat"),
        ("-l -t ucp_add -s 3", "4 or 8"),
        ("-l -t tag_bw -T 4", "-T"),
        ("-l -t tag_bw -D iov", "contig"),
        ("-l -t tag_bw -R 101", "from 0 to 100"),
        ("-l -t stream_bw -s 0", "at least one byte"),
        ("-l -b nothing", "cannot read nothing"),
        ("-c 0,1", "one processor"),
    ] {
        let output = perftest(arguments).output().unwrap();
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && complaint.contains(cause), "{arguments}: {complaint}");
    }
}
