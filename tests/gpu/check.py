"""Checks a device against the CPU backend, and measures both. It runs in the folder of `make gpu-kit`."""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import mixed_batches

KIT = Path(__file__).resolve().parent
SLUICE = str(KIT / "sluice")
# Clients, and the tokens in each prompt and reply.
LOADS = {"prefill": (1, 512, 1), "decode, 1 client": (1, 16, 64), "decode, 16 clients": (16, 16, 64)}


@contextlib.contextmanager
def serve(model: Path | str, *flags: str) -> Iterator[tuple[str, str]]:
    """Gives the server's address and its start-up log."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as state, open(Path(state, "log"), "w") as log:
        command = [SLUICE, "serve", str(model), "--port", str(port), *flags]
        process = subprocess.Popen(command, stderr=log, env={**os.environ, "XDG_STATE_HOME": state})
        try:
            while "ready in" not in (text := Path(log.name).read_text()):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}", text
        finally:
            process.kill()
            process.wait()


def resolve(device: str) -> str:
    """The names of the devices that the server takes. Unlike auto, they cannot fall back to the CPU."""
    with serve(KIT / "families" / "llama", *mixed_batches.FLAGS, "--device", device) as (_, log):
        chosen = re.search(r" on (.*) through ggml", log)
    if chosen is None:
        sys.exit("There is no GPU. DEVICE=ggml-cpu checks ggml's CPU device instead.")
    return chosen[1].replace(" ", "")


def family_matches(model: Path, device: str) -> bool:
    try:
        with (
            serve(model, *mixed_batches.FLAGS, "--device", device) as (url, _),
            serve(model, *mixed_batches.FLAGS, "--device", "cpu", "--dtype", "float32") as (reference, _),
        ):
            found = mixed_batches.distances(url, reference)
    except (RuntimeError, OSError) as error:
        print(f"{model.name:<12} FAILED: {error}", flush=True)
        return False
    matches = bool(mixed_batches.within_f16_rounding(found))
    print(f"{model.name:<12} {'ok' if matches else 'FAILED'}: {mixed_batches.summary(found)}", flush=True)
    return matches


def measure(model: str, device: str) -> list[float]:
    """Tokens a second under each load."""
    rates = []
    flags = ["--device", device, "--max-model-len", "1024", "--no-enable-prefix-caching"]
    with serve(model, *flags) as (url, _):
        for clients, prompt, reply in LOADS.values():
            command = [SLUICE, "bench", "serve", "--base-url", url, "--json", "--num-warmups", "1"]
            command += [f"--max-concurrency={clients}", f"--num-prompts={2 * clients}"]
            command += [f"--input-len={prompt}", f"--output-len={reply}"]
            report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            rates.append(report["total_token_throughput" if reply == 1 else "output_throughput"])
    return rates


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--model", default=str(KIT / "model"))
    options = parser.parse_args()
    subprocess.run([SLUICE, "devices"], check=True)
    device = resolve(options.device)
    ops = subprocess.run(
        [KIT / "ggml_test", "--gtest_brief=1"], env={**os.environ, "SLUICE_TEST_DEVICE": device}
    )
    results = [ops.returncode == 0] + [
        family_matches(model, device) for model in sorted(KIT.glob("families/*"))
    ]

    print(f"\n{'tokens a second':<20}{device:>18}{'cpu':>10}{'ratio':>8}")
    for load, found, cpu in zip(
        LOADS, measure(options.model, device), measure(options.model, "cpu"), strict=True
    ):
        print(f"{load:<20}{found:>18.1f}{cpu:>10.1f}{found / cpu:>8.2f}")
    print(f"\n{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
