"""Run test files with pytest on the real libraries and then on the stand-ins, and print how the outcomes differ.

The exit status is 1 if a test that passes on the real libraries does not on the stand-ins, or if none passes.
"""

import argparse
import collections
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

STAND_INS = [sys.executable, "-m", "memferry", "run", "--as", "nixl,mooncake", "--"]

# For each test, "passed", "failed" or "skipped", and the reason.
Outcomes = dict[str, tuple[str, str]]


def run_tests(launcher: Sequence[str], arguments: Sequence[str]) -> Outcomes:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        command = [
            *launcher,
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            f"--junitxml={report}",
        ]
        ended = subprocess.run([*command, *arguments], capture_output=True, text=True, check=False)
        if not report.exists():
            sys.exit(
                f"pytest ended with status {ended.returncode} and no report:\n{ended.stdout}{ended.stderr}"
            )
        cases = ElementTree.parse(report).iter("testcase")
        return {f"{case.get('classname')}::{case.get('name')}": outcome(case) for case in cases}


def outcome(case: ElementTree.Element) -> tuple[str, str]:
    for tag, name in [("failure", "failed"), ("error", "failed"), ("skipped", "skipped")]:
        if (found := case.find(tag)) is not None:
            return name, found.get("message", "").partition("\n")[0]
    return "passed", ""


def summary(outcomes: Outcomes) -> str:
    counts = collections.Counter(name for name, _ in outcomes.values())
    return ", ".join(f"{counts[name]} {name}" for name in ("passed", "failed", "skipped"))


def main() -> int:
    parser = argparse.ArgumentParser("scripts/stacks/check.py pytest", description=__doc__)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="files, and then any of pytest's options")
    arguments = parser.parse_args().arguments
    real, ours = run_tests([], arguments), run_tests(STAND_INS, arguments)
    absent = ("absent", "")
    for test in sorted(real.keys() | ours.keys()):
        (there, their_reason), (here, our_reason) = real.get(test, absent), ours.get(test, absent)
        if there != here or here == "failed":
            print(f"{test}\n  real: {there} {their_reason}\n  stand-ins: {here} {our_reason}")
    print(f"real: {summary(real)}\nstand-ins: {summary(ours)}")
    passed_there, passed_here = (
        {test for test in side if side[test][0] == "passed"} for side in (real, ours)
    )
    return 0 if passed_here and passed_there <= passed_here else 1


if __name__ == "__main__":
    sys.exit(main())
