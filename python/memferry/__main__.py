"""The `memferry` command."""

import signal
import sys
from pathlib import Path

from memferry import _native


def main() -> int:
    # Python's handlers would never run, and its ignored signals would pass to the program of `memferry run`.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    launcher = [sys.executable, "-P", "-m", "memferry"]
    return _native.main(launcher, str(Path(__file__).parent), ["memferry", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
