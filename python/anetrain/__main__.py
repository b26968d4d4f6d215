"""The `anetrain` command."""

import signal
import sys

from . import _native


def main() -> None:
    # The command answers Ctrl-C itself, and Python must not raise for it as well.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.main(sys.argv))


if __name__ == "__main__":
    main()
