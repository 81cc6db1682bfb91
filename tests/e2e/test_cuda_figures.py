"""The counts that stand for the CUDA kernels' speed stay within their targets. Nothing here is timed."""

import os
import subprocess
import sys

import pytest
from support.emulator import needs_emulator
from support.server import ROOT

pytestmark = [needs_emulator, pytest.mark.slow]


def figures(*arguments):
    """The rows of all tables that bench/cuda_kernels.py prints, by their first cell."""
    command = [sys.executable, ROOT / "bench" / "cuda_kernels.py", "--only", *arguments]
    text = subprocess.check_output(
        command, text=True, env=os.environ | {"PYTHONPATH": str(ROOT / "tests/e2e")}
    )
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line)
    return {name: cells for name, *cells in rows}


def test_the_large_gemm_tiles_and_attention():
    rows = figures("code", "--architectures", "90", "--modules", "gemm_(bf16|fp4)|attention_128")
    targets = {"gemm_bf16_128": 3.5, "gemm_fp4_128": 6, "attention_128_f16": 4.5}
    targets["attention_128_prefill_f16"] = float(rows["FlashInfer, heads of 128, 128 rows"][3])
    for kernel, most in targets.items():
        _, _, spills_in_loop, per_product, _ = rows[kernel]
        assert spills_in_loop == "0" and 1 < float(per_product) <= most, kernel


def test_the_traffic_of_a_step():
    rows = figures("memory", "--models", "Qwen3.5-2B")
    assert 1 <= float(rows["Qwen3.5-2B"][0]) <= 1.05
    for kernel in ("gemm_bf16_16", "gemm_bf16_128", "attention_256_f16", "gated_delta"):
        wavefronts, _, useful, _ = rows[kernel]
        assert wavefronts == "1.00" and float(useful.rstrip("%")) >= 90, kernel
