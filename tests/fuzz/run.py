"""Seeds each fuzz target and runs it. `make fuzz` builds them first.

Corpora grow in build-address/fuzz/TARGET, and an input that breaks an invariant is saved beside that folder.
"""

import argparse
import functools
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import seeds
from support.apis import APIS
from support.server import ROOT

BUILD = ROOT / "build-address"
TARGETS = {
    "parser": ("parser", seeds.parser),
    **{api: ("requests", functools.partial(seeds.requests, api)) for api in APIS},
    "completions": ("requests", seeds.completions),
    "reply": ("reply", seeds.reply),
    "uploads": ("uploads", seeds.uploads),
    "safetensors": ("safetensors", seeds.safetensors),
    "gguf": ("gguf", seeds.gguf_heads),
    "record": ("record", seeds.record),
}


def write_seeds(corpus, inputs):
    corpus.mkdir(parents=True)
    for number, seed in enumerate(inputs):
        contents = seed if isinstance(seed, bytes) else json.dumps(seed, separators=(",", ":")).encode()
        (corpus / f"seed-{number}").write_bytes(contents)


def write_dictionary(file):
    """The short strings in the readers' source: field names, their values, and the dialects' markers."""
    sources = [*(ROOT / "src/api").glob("*.cpp"), *(ROOT / "src/chat").glob("**/*.cpp")]
    words = {word for source in sources for word in re.findall(r'"([!#-\[\]-~]{2,40})"', source.read_text())}
    file.write_text("".join(f'"{word}"\n"\\"{word}\\":"\n' for word in sorted(words)))


def cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def fuzz(target, seconds):
    program, make_seeds = TARGETS[target]
    corpus = BUILD / "fuzz" / target
    if not corpus.is_dir():
        write_seeds(corpus, list(make_seeds()))
    command = [BUILD / "tests" / "fuzz" / f"fuzz_{program}", corpus, f"-artifact_prefix={corpus}-"]
    command += ["-timeout=20", "-print_final_stats=1"]
    if program in ("parser", "requests", "reply"):
        write_dictionary(corpus.with_suffix(".dict"))
        command.append(f"-dict={corpus}.dict")
    environment = os.environ | {"FUZZ_API": target, "TMPDIR": "/dev/shm"}
    log = corpus.with_suffix(".log")
    with log.open("wb") as out, subprocess.Popen(command, env=environment, stderr=out) as process:
        # libFuzzer's own limit is by the clock, which counts for little on a busy machine.
        while process.poll() is None and cpu_seconds(process) < seconds:
            time.sleep(0.5)
        process.send_signal(signal.SIGUSR1)
    text = log.read_text(errors="replace")
    if process.returncode != 0:
        print(f"{target}: FAILED; all of it is in {log}\n{text[-4000:]}", flush=True)
        return False
    inputs, edges = re.findall(r"executed_units: (\d+)", text)[-1], re.findall(r"cov: (\d+)", text)[-1]
    print(f"{target}: {int(inputs):,} inputs reached {int(edges):,} edges, and none failed", flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time, for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TARGETS)}")
    passed = [fuzz(target, arguments.seconds) for target in arguments.targets or TARGETS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
