"""Runs a script or a module that was written for vLLM on sluice.

Usage: python -m sluice SCRIPT [ARGUMENTS]
       python -m sluice -m MODULE [ARGUMENTS]
"""

import runpy
import sys
from pathlib import Path

from .compatibility import install_as_vllm


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if arguments in ([], ["-m"]):
        sys.exit(__doc__)
    install_as_vllm()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return
    script = Path(arguments[0])
    if not script.exists():
        sys.exit(
            f"python -m sluice: there is no script {arguments[0]!r}. The server's command is `sluice serve`."
        )
    sys.argv = arguments
    sys.path.insert(0, str(script.resolve().parent))
    runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
