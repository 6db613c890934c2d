"""The `ferrow` command.

It runs this file as a script, in an interpreter that has loaded nothing else. A server then holds
no memory or threads of NumPy's, and does not depend on the directory that it was started in.
"""

import os
import sys


def program() -> list[str]:
    """The command line that runs the command."""
    return [sys.executable, "-S", os.path.abspath(__file__)]


def main() -> None:
    """Becomes the command."""
    os.execv(sys.executable, program() + sys.argv[1:])


def _run() -> int:
    import importlib
    import signal

    # Python's handler would only set a flag, and its ignoring would pass to a job's ranks.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.path.append(os.path.dirname(__file__))
    status: int = importlib.import_module("_native").main(program(), sys.argv[1:])
    return status


if __name__ == "__main__":
    sys.exit(_run())
