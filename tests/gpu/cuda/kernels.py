"""Times each kernel of a step of Qwen3-8B beside cuBLAS, PyTorch's SDPA and FlashInfer, on the same shapes.

Every side replays one CUDA graph that has a launch for each layer, each on weights or a cache of its own.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from check import KIT
from published import MODELS
from support.cuda_driver import Gpu
from support.flashinfer_kernels import HEAD_SIZE, PAGE_SIZE, FlashInfer

MODEL = MODELS["Qwen3-8B"]
HEADS, KV_HEADS = MODEL.config["num_attention_heads"], MODEL.config["num_key_value_heads"]
MAX_SHORT_CHUNK = 64
SHAPES = ["1x1@2048", "64x1@2048", "256x1@192", "1x8192"]


def random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def microseconds(launch_all: Callable[[], object]) -> float:
    launch_all()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch_all()
    times = []
    for _ in range(9):
        start = time.perf_counter()
        graph.replay()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def cublas(tokens: int, rows: int, columns: int, layers: int) -> float:
    x, weights = random(tokens, columns), random(layers, rows, columns)
    out = random(tokens, rows)
    return microseconds(lambda: [torch.mm(x, weight.T, out=out) for weight in weights])


def sdpa(sequences: int, queries: int, length: int, layers: int) -> float:
    """Its cache is contiguous, which spares it the pages."""
    q = random(sequences, HEADS, queries, HEAD_SIZE)
    caches = random(layers, 2, sequences, KV_HEADS, length, HEAD_SIZE)
    attend = torch.nn.functional.scaled_dot_product_attention

    def launch_all() -> None:
        for k, v in caches:
            attend(q, k, v, is_causal=queries > 1, enable_gqa=True)

    return microseconds(launch_all)


def flashinfer(gpu: Gpu, sequences: int, queries: int, length: int, layers: int) -> float:
    pages = np.arange(sequences * -(-length // PAGE_SIZE)).reshape(sequences, -1)
    q, out = random(2, sequences * queries, HEADS, HEAD_SIZE)
    caches = random(layers, 2, pages.size, PAGE_SIZE, KV_HEADS, HEAD_SIZE)
    attend = FlashInfer(gpu, KIT, HEADS, KV_HEADS).paged_attention(pages, queries, length)

    def launch_all() -> None:
        for k, v in caches:
            attend(*(x.data_ptr() for x in (q, k, v, out)), stream=torch.cuda.current_stream().cuda_stream)

    return microseconds(launch_all)


def peers(gpu: Gpu, shape: str, kernel: str, launches: int) -> dict[str, float]:
    sequences, queries, depth = [*map(int, re.split("[x@]", shape)), 0][:3]
    if sizes := re.search(r" (\d+)x(\d+)$", kernel):
        # What feeds no cache runs only on the rows that want logits, and then in the tile for that many.
        rows = sequences * queries
        tile = 16 if rows <= 16 else 64 if rows <= 64 else 128
        tokens = rows if f"_{tile} " in kernel else sequences
        return {"cuBLAS": cublas(tokens, int(sizes[1]), int(sizes[2]), launches)}
    if not re.fullmatch(r"attention_\d+_\w+", kernel):
        return {}
    if queries > MAX_SHORT_CHUNK and "prefill" not in kernel:
        return {}  # the last layer's one row
    problem = (sequences, queries, depth + queries, launches)
    # With few sequences FlashInfer's own planner would split them, and the kit has only its kernels.
    is_fair = sequences * queries >= 32
    return {"SDPA": sdpa(*problem)} | ({"FlashInfer": flashinfer(gpu, *problem)} if is_fair else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES, help="SEQUENCESxROWS[@DEPTH]")
    options = parser.parse_args()
    environment = os.environ | {"LD_LIBRARY_PATH": f"{KIT}/lib:{os.environ.get('LD_LIBRARY_PATH', '')}"}
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for shape in options.shapes:
            command = [KIT / "cuda_step", MODEL.write(Path(folder)), "--time", shape]
            lines += map(json.loads, subprocess.check_output(command, env=environment).splitlines())
    print(f"{'step':<12}{'kernel':<32}{'launches':>9}{'µs in all':>12}  peers' µs")
    gpu = Gpu()
    with gpu.context():
        for line in lines:
            shape, kernel, launches = line["shape"], line["kernel"], line["launches"]
            print(
                f"{shape:<12}{kernel or 'the whole step':<32}{launches:>9}{line['microseconds']:>12.0f}",
                end="  ",
            )
            times = peers(gpu, shape, kernel, launches)
            print(", ".join(f"{name} {value:.0f}" for name, value in times.items()), flush=True)
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
