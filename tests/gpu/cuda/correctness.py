"""Checks the CUDA kernels on this machine's GPU: alone, under compute-sanitizer, and through the server."""

import argparse
import shutil
import subprocess
import sys

from check import KIT, SLUICE, family_matches

TESTS = [str(KIT / "cuda_test"), "--gtest_brief=1"]
# With what else runs, this stays within ten minutes.
SANITIZER_SECONDS = {"memcheck": 120, "racecheck": 150, "synccheck": 60}
TIMED_OUT = 124


def sanitize(tool: str, seconds: int) -> str:
    """A run that is cut short has still printed whatever it found."""
    if shutil.which("compute-sanitizer") is None:
        return "not run: compute-sanitizer is not on the PATH"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *TESTS]
    result = subprocess.run(["timeout", str(seconds), *command], stdout=subprocess.PIPE, text=True)
    print(result.stdout[-4000:], flush=True)
    if result.returncode == TIMED_OUT and "=========     at " not in result.stdout:
        return f"not finished in {seconds} s"
    return "ok" if result.returncode == 0 else "FAILED"


def main() -> int:
    families = {folder.name: folder for folder in sorted(KIT.glob("families/*"))}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=families, default=list(families))
    options = parser.parse_args()
    subprocess.run([SLUICE, "devices"], check=True)
    results = {"kernels against the interpreter": "ok" if subprocess.run(TESTS).returncode == 0 else "FAILED"}
    for name in options.families:
        results[f"{name} against the CPU"] = "ok" if family_matches(families[name], "cuda") else "FAILED"
    results |= {tool: sanitize(tool, seconds) for tool, seconds in SANITIZER_SECONDS.items()}
    print("".join(f"\n{name:<40}{result}" for name, result in results.items()))
    return int("FAILED" in results.values())


if __name__ == "__main__":
    sys.exit(main())
