"""The `memferry` command."""

import signal
import sys
from pathlib import Path

from memferry import _native


def main() -> int:
    # Restore the default signal actions. Python's handlers cannot run during the native call, and a signal that
    # Python ignores would stay ignored in the program that `memferry run` starts.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    launcher = [sys.executable, "-P", "-m", "memferry"]
    return _native.main(launcher, str(Path(__file__).parent), ["memferry", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
