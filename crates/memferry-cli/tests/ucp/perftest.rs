//! The system's `ucx_perftest`, unmodified.

use std::process::{Output, Stdio};
use std::time::Duration;

use memferry_testkit::{Case, Gpu};

use crate::{IN_USE, in_folder, succeeded, text};

const PROGRAM: &str = "/usr/bin/ucx_perftest";
const TESTS: &str = "tag_lat tag_bw tag_sync_lat tag_sync_bw ucp_am_lat ucp_am_bw ucp_put_lat ucp_put_bw ucp_get \
    ucp_add ucp_fadd ucp_swap ucp_cswap stream_lat stream_bw";

/// Runs a server and a client, and returns the client's output and then the server's.
fn pair(server: &str, flags: &str) -> [Output; 2] {
    let server =
        in_folder(&format!("{server} {PROGRAM}")).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let is_listening = |line: &str| line.contains(":3419 00000000:0000 0A");
    while !std::fs::read_to_string("/proc/net/tcp").unwrap().lines().any(is_listening) {
        std::thread::sleep(Duration::from_millis(2));
    }
    let client = in_folder(&format!("./memferry run -v {PROGRAM} 127.0.0.1 -n 50 -w 5 -v {flags}")).output();
    [client.unwrap(), server.unwrap().wait_with_output().unwrap()]
}

fn runs(test: &str) {
    let is_atomic = ["add", "swap"].iter().any(|end| test.ends_with(end));
    for size in if is_atomic { [4, 8] } else { [8, 300_000] } {
        let [client, server] = pair("./memferry run -v", &format!("-t {test} -s {size}")).map(succeeded);
        assert!(client.contains(IN_USE) && server.contains(IN_USE), "{client}{server}");
        assert!(client.lines().any(|line| line.trim().starts_with("50,")), "{client}");
    }
}

fn a_peer_on_real_ucx_is_refused() {
    let [client, server] = pair("", "-t tag_lat");
    assert!(text(&server).contains("Destination is unreachable"), "{server:?}");
    assert!(
        !client.status.success() && text(&client).contains("the peer probably runs real UCX"),
        "{client:?}"
    );
}

pub(crate) fn cases() -> Vec<Case> {
    let test = |test| Case::new(Gpu::Absent, &format!("perftest::{test}"), move || runs(test));
    let refusal =
        Case::new(Gpu::Absent, "perftest::a_peer_on_real_ucx_is_refused", a_peer_on_real_ucx_is_refused);
    TESTS.split_whitespace().map(test).chain([refusal]).map(|case| case.needs(PROGRAM, "ucx-utils")).collect()
}
