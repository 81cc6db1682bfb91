"""Serves Qwen3-8B's shape with random bf16 weights, and prints its times beside vLLM's on an H100."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

from check import SLUICE, serve
from published import MODELS

# Streams, tokens in each prompt and reply, the figure, and vLLM 0.30's as tgarg01/silybench-data has it.
LOADS = [
    (1, 128, 128, "median_tpot_ms", 6.8),
    (64, 128, 128, "median_tpot_ms", 8.1),
    (256, 128, 128, "median_tpot_ms", 12.8),
    (1, 8192, 1, "median_ttft_ms", 254),
]


def measure(url: str, streams: int, prompt: int, reply: int, figure: str) -> float:
    command = [SLUICE, "bench", "serve", "--base-url", url, "--json", f"--num-warmups={streams}"]
    command += [f"--max-concurrency={streams}", f"--num-prompts={3 * streams}"]
    report = json.loads(subprocess.check_output([*command, f"--input-len={prompt}", f"--output-len={reply}"]))
    if report["failed"]:
        raise RuntimeError(f"{report['failed']} requests failed")
    return float(report[figure])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="a checkpoint, or a folder with its config and tokenizer, in its place"
    )
    parser.add_argument("--flags", default="", help="more for `sluice serve`, as --flags='--dtype float32'")
    options = parser.parse_args()
    flags = ["--device", "cuda", "--load-format", "dummy", "--max-model-len", "8448", "--max-num-seqs", "256"]
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or MODELS["Qwen3-8B"].write(Path(folder))
        start = time.monotonic()
        with serve(model, *flags, "--no-enable-prefix-caching", *options.flags.split()) as (url, log):
            print(f"{log}\nReady in {time.monotonic() - start:.1f} s, which includes making the weights.\n")
            print(f"{'streams':>8}{'prompt':>8}{'reply':>8}  {'figure':<16}{'sluice':>10}{'vLLM':>10}")
            for streams, prompt, reply, figure, published in LOADS:
                found = measure(url, streams, prompt, reply, figure)
                print(
                    f"{streams:>8}{prompt:>8}{reply:>8}  {figure:<16}{found:>10.1f}{published:>10}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
