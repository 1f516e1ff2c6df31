#!/usr/bin/env bash
# Runs all of the tests but those of test_extended.sh. The first run installs PyTorch and more into target/python, about 6 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

# The package is built in the time that the Rust tests leave idle. Job control gives the build a process group of its own,
# so that all of it can be stopped if a test fails.
set -m
nice scripts/install_for_tests.sh </dev/null &
installing=$!
set +m
trap 'kill %1 2>/dev/null || true' EXIT

# Many cases spend their time waiting for a timeout, so more of them run at once than there are processors.
threads=${RUST_TEST_THREADS:-$((2 * $(nproc)))}
mkdir -p target
if ! RUST_TEST_THREADS=$threads cargo test --no-fail-fast -- --skip ::soak:: --skip ::open_mpi --skip ::perftest:: 2>&1 |
  tee target/rust-tests.log; then
  # The output of later suites buries a failure, so it is repeated at the end.
  sed -n '/^failures:$/,/^test result/p; /^error: test failed/,+3p' target/rust-tests.log
  exit 1
fi
wait $installing
target/python/bin/pytest --numprocesses auto --maxprocesses 8 -m "not extended"
