#!/usr/bin/env bash
# Runs the tests that test.sh leaves out: the soaks, other projects' stacks, and RDMA in an emulated machine.
set -euo pipefail
cd "$(dirname "$0")/.."

# The README's first command, which must find its one binary among the workspace's.
MEMFERRY_NET_DEVICES=lo cargo run -- bench latency --seconds 0.05

cargo test --test soak
cargo test --test ucp --test check ::open_mpi
cargo test --test ucp ::perftest::
scripts/test_rdma.sh

scripts/install_for_tests.sh
target/python/bin/pytest --numprocesses auto --maxprocesses 8 -m extended
