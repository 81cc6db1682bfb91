"""Measures how soon sluice is ready with a model, how much memory it then takes, and how fast it runs.

python bench/footprint.py FOLDER [flags of sluice serve]
"""

import argparse
import os
import time
from pathlib import Path

from compare import BUILD, WORKS, load
from engines import Engine, Setting


def peak_megabytes() -> float:
    """Of this script's one child, with the pages of mapped files counted."""
    (child,) = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
    status = dict(line.split(":", 1) for line in Path(f"/proc/{child}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    arguments, flags = parser.parse_known_args()
    model: Path = arguments.model
    files = [model] if model.is_file() else list(model.glob("*.safetensors"))
    print(f"weights on disk: {sum(file.stat().st_size for file in files) / 1e6:.0f} MB")

    setting = Setting(model, len(os.sched_getaffinity(0)), clients=8, context=8192)
    start = time.monotonic()
    with Engine("sluice", str(BUILD / "sluice")).serve(setting, "--no-speculation", *flags) as url:
        print(f"ready after {time.monotonic() - start:.2f} s, with a peak of {peak_megabytes():.0f} MB")
        for name in ["decode", "prefill", "clients8"]:
            figures = load(url, WORKS[name])
            for reading in WORKS[name].readings:
                print(
                    f"{reading.label}: {reading.rate(figures):.1f} tokens/s; peak {peak_megabytes():.0f} MB"
                )


if __name__ == "__main__":
    main()
