#!/usr/bin/env bash
# Checks that programs written for the last release still work: its Rust API by cargo-semver-checks, and its Python API by
# running its own tests and examples on today's package.
#
# The argument `rust` or `python` chooses one of the two.
set -euo pipefail
cd "$(dirname "$0")/.."

release=537eabd20fe770fa8982839751229f4d464edd9b

if ! git cat-file -e "$release^{commit}" 2>/dev/null; then
  echo "skipped the check of compatibility: this clone lacks the release, $release; run \`git fetch --unshallow\`"
  exit
fi
old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git archive "$release" | tar -x -C "$old"

check_rust() {
  local tools=$PWD/target/semver-checks
  # Optimising the tool would take much longer than it runs.
  cargo install --quiet --locked --debug --root "$tools" cargo-semver-checks@0.51.0 \
    --config profile.dev.debug=false --config 'profile.dev.package."*".opt-level=0'
  # A minor release may add to the API and break nothing, whatever the version numbers say.
  "$tools/bin/cargo-semver-checks" semver-checks --package memferry --baseline-root "$old" --release-type minor
}

check_python() {
  local pytest=$PWD/target/python/bin/pytest
  # The release's tests look for the simulated driver under their own target directory.
  cargo test --no-run
  scripts/install_for_tests.sh
  rm -rf "$old/target"
  ln -s "$PWD/target" "$old/target"
  # The release's test takes the truth value of an array, which raises whenever the loop has to wait.
  sed -i 's/while alive():/while alive() is not None:/' "$old/python/tests/test_buffers.py"
  (cd "$old" && "$pytest" --numprocesses auto --maxprocesses 8)
}

case ${1:-} in
rust) check_rust ;;
python) check_python ;;
"")
  check_rust
  check_python
  ;;
*)
  echo "usage: $0 [rust|python]" >&2
  exit 2
  ;;
esac
