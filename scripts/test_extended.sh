#!/usr/bin/env bash
# Runs the tests that test.sh leaves out: the soaks, other projects' stacks, and RDMA in an emulated machine.
set -euo pipefail
cd "$(dirname "$0")/.."

# The workspace has several binaries, so the README's `cargo run` needs a default. Running it would take a build of its own.
cargo metadata --no-deps --format-version 1 | grep --only-matching '"default_run":"memferry"'

cargo test --test soak
cargo test --test ucp --test check ::open_mpi
cargo test --test ucp ::perftest::
scripts/test_rdma.sh

scripts/install_for_tests.sh
target/python/bin/pytest --numprocesses auto --maxprocesses 8 -m extended
