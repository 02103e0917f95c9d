"""The `hanzo-engine` command."""

import signal
import sys

from . import _native


def main() -> None:
    # Python's own handler would only take note of Ctrl-C, and act when the command had ended.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.run_command(["hanzo-engine", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
