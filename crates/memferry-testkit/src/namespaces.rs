//! Simulates hosts and containers with namespaces that belong to the case. None of it needs root.

use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use crate::Twin;

/// The IPv4 addresses of the first process and of the second.
pub const ADDRESSES: [&str; 2] = ["10.77.0.1", "10.77.0.2"];
/// The IPv6 addresses of the first process and of the second.
pub const ADDRESSES_V6: [&str; 2] = ["fd77::1", "fd77::2"];
/// The name of the veth interface, which is the same in both namespaces.
pub const INTERFACE: &str = "cable";

/// A command for a program that may be in `/usr/sbin` or `/sbin`.
pub fn tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env("PATH", std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin");
    command
}

/// An `unshare` command. The program that is appended to it runs as root of a new user namespace, with its own
/// network.
pub(crate) fn isolating_command() -> Command {
    let mut command = tool("unshare");
    command.args(["--user", "--map-root-user", "--net"]);
    command
}

/// Why this machine cannot run cases in namespaces, or `None` if it can.
pub(crate) fn obstacle() -> Option<&'static str> {
    static OBSTACLE: LazyLock<Option<String>> = LazyLock::new(|| {
        let cause =
            match isolating_command().args("ip link add one type veth peer name two".split(' ')).output() {
                Ok(output) if output.status.success() => return None,
                Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
                Err(error) => error.to_string(),
            };
        Some(format!("it needs user namespaces, veth, `unshare` and `ip`: {cause}"))
    });
    OBSTACLE.as_deref()
}

/// Runs `ip` in this process's network namespace, and gives its output.
pub fn ip(arguments: &str) -> String {
    let output = tool("ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {arguments}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// Returns once the interface has a carrier.
pub fn await_carrier(interface: &str) {
    while !ip(&format!("link show dev {interface}")).contains("state UP") {
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Joins the network namespaces of both processes by veth.
pub(crate) fn lay_cable(twin: &Twin) {
    if twin.first {
        ip(&format!(
            "link add name {INTERFACE} type veth peer name {INTERFACE} netns {}",
            twin.pid().as_raw_pid()
        ));
    }
    twin.meet();
    let side = usize::from(!twin.first);
    ip(&format!("address add {}/24 dev {INTERFACE}", ADDRESSES[side]));
    ip(&format!("address add {}/64 dev {INTERFACE} nodad", ADDRESSES_V6[side]));
    ip("link set lo up");
    ip(&format!("link set dev {INTERFACE} up"));
    await_carrier(INTERFACE);
}
