"""Seeds each fuzz target and runs it. `make fuzz` builds them first.

Corpora grow in build-address/fuzz/TARGET, and an input that breaks a promise is saved beside that folder.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build-address"
sys.path.insert(0, str(ROOT / "tests" / "e2e"))

ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
COMPLETION = {"prompt": ["a", [1, 2]], "echo": True, "logprobs": 2, "stop": ["x"], "logit_bias": {"5": -1}}


def parser_seeds():
    for file in (ROOT / "tests/chat/cases").glob("*.jsonl"):
        for number, line in enumerate(file.read_text().splitlines()):
            # The first byte picks the dialect, and libFuzzer keeps the seeds that reach something.
            yield from (
                bytes([index, number % 8 | 1]) + json.loads(line)["raw"].encode() for index in range(48)
            )


def request_seeds(api):
    for file in (ROOT / "tests/e2e/cases/requests").iterdir():
        case = json.loads(file.read_text())
        if case["path"].startswith(ROUTES[api]):
            yield json.dumps(case["body"]).encode()


def safetensors_seeds():
    import numpy
    from safetensors.numpy import save

    for kind in "f4", "f2", "i4", "u1":
        yield save({"a": numpy.ones((2, 3), kind), "b": numpy.arange(4, dtype=kind)}, {"format": "pt"})


def gguf_seeds():
    import gguf
    from support import llama_cpp, tiny

    with tempfile.TemporaryDirectory() as folder:
        jobs = []
        for variant in "llama", "qwen3.5-moe", "gemma4", "gpt-oss":
            tiny.write_checkpoint(Path(folder, variant), variant)
            extra = ["--no-mtp"] if variant.startswith("qwen3.5") else []
            jobs.append((Path(folder, variant), Path(folder, f"{variant}.gguf"), *extra))
        llama_cpp.convert(jobs)
        for _, file, *_ in jobs:
            yield file.read_bytes()[: gguf.GGUFReader(file).data_offset]


TARGETS = {
    "parser": ("parser", parser_seeds),
    **{api: ("requests", lambda api=api: request_seeds(api)) for api in ROUTES},
    "completions": ("requests", lambda: [json.dumps(COMPLETION).encode()]),
    "safetensors": ("safetensors", safetensors_seeds),
    "gguf": ("gguf", gguf_seeds),
    "record": ("record", lambda: [bytes(60), b"0" * 64 + b".kv"]),
}


def fuzz(target, seconds):
    program, seeds = TARGETS[target]
    corpus = BUILD / "fuzz" / target
    if not corpus.is_dir():
        inputs = list(seeds())
        corpus.mkdir(parents=True)
        for number, seed in enumerate(inputs):
            (corpus / f"seed-{number}").write_bytes(seed)
    command = [BUILD / "tests" / "fuzz" / f"fuzz_{program}", corpus, f"-artifact_prefix={corpus}-"]
    command += [f"-max_total_time={seconds}", "-timeout=20"]
    done = subprocess.run(command, env=os.environ | {"FUZZ_API": target}, stderr=subprocess.PIPE)
    log = done.stderr.decode(errors="replace")
    print(f"{target}: {log.splitlines()[-1] if done.returncode == 0 else log[-5000:]}", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=600)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"{', '.join(unknown)} is not one of {', '.join(TARGETS)}")
    passed = [fuzz(target, arguments.seconds) for target in arguments.targets or TARGETS]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
