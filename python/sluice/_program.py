"""The wheel's `sluice` command, which becomes the program."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    program = Path(__file__).parent / "bin" / "sluice"
    os.execv(program, [str(program), *sys.argv[1:]])
