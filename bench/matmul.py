"""Times sluice's matmul kernels beside oneDNN's, through PyTorch, on one thread and Qwen3-0.6B's shapes.

Weights are packed beforehand and come from memory. oneDNN has no bf16 kernel for some CPUs, such as those
with only AVX2, and is then given f32 weights.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch

PROGRAM = Path(__file__).resolve().parents[1] / "build" / "bench" / "matmul_bench"
SHAPES = [(4096, 1024), (1024, 3072)]  # outputs and inputs of qkv_proj and down_proj
WEIGHT_BYTES = 256 << 20

Linear = Callable[[], object]


def float_linear(outputs: int, inputs: int, rows: int, dtype: torch.dtype) -> Linear:
    weight, x = torch.randn(outputs, inputs, dtype=dtype), torch.randn(rows, inputs, dtype=dtype)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
    copies = itertools.cycle([packed.clone() for _ in range(WEIGHT_BYTES // weight.nbytes)])
    return lambda: torch.ops.mkldnn._linear_pointwise(x, next(copies), None, "none", [], "")


def int8_linear(outputs: int, inputs: int, rows: int) -> Linear:
    weight = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8)
    x = torch.randint(0, 256, (rows, inputs), dtype=torch.uint8)
    packed = torch.ops.onednn.qlinear_prepack(weight, [rows, inputs])
    copies = itertools.cycle([packed.clone() for _ in range(WEIGHT_BYTES // weight.nbytes)])
    scales, zeros = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
    return lambda: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 0, next(copies), scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def median_seconds(linear: Linear) -> float:
    linear()  # the first call compiles the kernel
    times: list[float] = []
    while len(times) < 3 or sum(times) < 0.15:
        start = time.perf_counter()
        linear()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 512])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dtype = torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    print(f"Billions of multiply-adds a second. oneDNN's float weights are {dtype}.\n")
    print("| Weights | Rows x inputs x outputs | Ratio | sluice | oneDNN |\n| --- | --- | --- | --- | --- |")
    for name, (outputs, inputs), rows in itertools.product(["bf16", "w8a8"], SHAPES, arguments.rows):
        sizes = outputs, inputs, rows
        linear = float_linear(*sizes, dtype) if name == "bf16" else int8_linear(*sizes)
        ours: list[float] = []
        theirs: list[float] = []
        for _ in range(arguments.rounds):
            ours += json.loads(subprocess.check_output([str(part) for part in (PROGRAM, name, *sizes)]))
            theirs.append(1e-9 * rows * inputs * outputs / median_seconds(linear))
        our, their = statistics.median(ours), statistics.median(theirs)
        print(f"| {name} | {rows} x {inputs} x {outputs} | {our / their:.2f}x | {our:.1f} | {their:.1f} |")


if __name__ == "__main__":
    main()
