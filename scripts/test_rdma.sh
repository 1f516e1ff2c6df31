#!/usr/bin/env bash
# Runs the traits' suites on verbs, and then the RDMA cases, a soak and Open MPI over RDMA, on Soft-RoCE in an emulated
# machine. An argument chooses among the latter by name.
set -euo pipefail
cd "$(dirname "$0")/.."

for package in busybox-static ibverbs-providers iproute2 kmod qemu-system-x86; do
  if [ "$(uname -m)" != x86_64 ] || ! dpkg -s $package >/dev/null 2>&1; then
    echo "skipped the RDMA tests: they need Debian on x86-64, with $package"
    exit
  fi
done

built=$(cargo test --no-run --message-format json-render-diagnostics)
mapfile -t suites < <(grep -F '"kind":["test"]' <<<"$built" |
  grep -oP '"executable":"\K[^"]*/(conformance|soak|ucp)-[^"]*')
[ ${#suites[@]} = 3 ]
units=$(grep -F '"kind":["lib"]' <<<"$built" | grep -oP '"executable":"\K[^"]*/memferry-[^"]*')
# shellcheck disable=SC2016
scripts/rdma_guest.sh bash -c '
  "$1" --color never --ignored ::verbs || exit
  for suite in "${@:3}"; do "$suite" --color never "$2" || exit; done' - "$units" "${1:-::rdma::}" "${suites[@]}"
