#!/usr/bin/env bash
# Builds the library's tests for aarch64, and runs them on this machine under qemu-user. Arguments go to each test program.
#
# It needs Linux 6.7, Debian's qemu-user and gcc-aarch64-linux-gnu, and `rustup target add aarch64-unknown-linux-gnu`.
set -euo pipefail
cd "$(dirname "$0")/.."

# A case starts further copies of its own program, so the kernel itself must hand those to QEMU. That is set up in a user
# namespace, which needs no root and leaves the machine as it was.
if [ -z "${MEMFERRY_TEST_EMULATED:-}" ]; then
  MEMFERRY_TEST_EMULATED=1 exec unshare --map-root-user --mount "$PWD/scripts/test_aarch64.sh" "$@"
fi
mount -t binfmt_misc none /proc/sys/fs/binfmt_misc
# An ELF header has the machine at offset 18, and 183 is aarch64.
printf '%s' ":aarch64:M:18:\\xb7\\x00::$(command -v qemu-aarch64):" >/proc/sys/fs/binfmt_misc/register

# QEMU lacks `process_vm_*`. These cases use it, directly or through the simulated NICs.
skipped=(host::processes:: sim::processes::heap_ denied:: rdma containers::apart moves_up)
skipped+=(sim::processes::{shared_pinned,pinned_heap,pinned_pinned}::)
skipped+=(cpu_process_vm nic::suite::simulated tests::a_served_copy_is_answered tests::a_share_that_the_peer)
# It cuts `TCP_INFO` short, by which these cases find the sockets that carry data.
skipped+=(lanes garbage_ends small_messages_take_two io_threads_come a_peer_that_does_not_read falls_silent an_outage)
skipped+=(takes_every_interface a_slow_link)
# It makes up `/proc/self/maps`, and ignores a limit on the address space.
skipped+=(a_kill_at_any_point scribbled_rings without_host_memory)
# QEMU 7.2 aborts when the child of a process with several threads starts a thread, as these cases do after `fork`.
skipped+=(a_child_gets_errors at_the_fork a_child_of_fork_starts_its_own)

export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
cargo test --target aarch64-unknown-linux-gnu --no-fail-fast -p memferry -p memferry-cuda \
  --lib --test conformance --test contract -- "${skipped[@]/#/--skip=}" "$@"
