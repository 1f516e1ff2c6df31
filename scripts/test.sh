#!/usr/bin/env bash
# Runs every test. It installs the package, PyTorch and the rest into target/python, which takes about 6 GB.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo test
scripts/test_rdma.sh

python3 -m venv target/python
target/python/bin/pip install --quiet --disable-pip-version-check -r python/tests/requirements.txt
target/python/bin/pip install --quiet --disable-pip-version-check --force-reinstall .
target/python/bin/pytest
