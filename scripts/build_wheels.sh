#!/usr/bin/env bash
# Builds the sdist and the manylinux_2_28 wheels into dist/, and checks the wheels. Arguments choose among x86_64 and aarch64.
#
# Rust must have the standard library of each: `rustup target add aarch64-unknown-linux-gnu`. Zig, from PyPI, compiles the
# C parts and links against the old glibc, so the build needs no container and no cross-compiler.
set -euo pipefail
cd "$(dirname "$0")/.."

architectures=("$@")
[ $# -gt 0 ] || architectures=(x86_64 aarch64)
max_bytes=10000000

for architecture in "${architectures[@]}"; do
  target=$architecture-unknown-linux-gnu
  if [ ! -d "$(rustc --print target-libdir --target "$target")" ]; then
    echo "Rust has no standard library for $architecture: run \`rustup target add $target\`" >&2
    exit 1
  fi
done

tools=$PWD/target/wheel-tools
python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check -r scripts/wheel_requirements.txt
PATH=$tools/bin:$PATH

rm -f dist/memferry-*
maturin sdist --out dist
for architecture in "${architectures[@]}"; do
  # The wheel that is built for 3.11 uses the stable ABI, and so suits every later Python too.
  for python in 3.10 3.11; do
    maturin build --release --locked --zig --compatibility manylinux_2_28 --out dist \
      --target "$architecture-unknown-linux-gnu" --interpreter "python$python"
  done
  for wheel in dist/*"_$architecture.whl"; do
    # The command succeeds whichever glibc the wheel's libraries need, so its report is checked.
    if ! auditwheel show --json "$wheel" | grep "\"overall_tag\": \"manylinux_2_28_$architecture\""; then
      echo "$wheel is not a manylinux_2_28 wheel: run \`auditwheel show\` on it" >&2
      exit 1
    fi
    if [ "$(stat --format %s "$wheel")" -gt $max_bytes ]; then
      echo "$wheel has more than $max_bytes bytes" >&2
      exit 1
    fi
  done
done
