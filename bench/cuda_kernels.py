"""What can be known of the CUDA kernels' speed without a GPU. `make cuda-figures` runs it.

  code    registers, spills and instructions for each HMMA in the machine code, beside FlashInfer's
  memory  bank conflicts, useful bytes, bytes read and blocks, counted by the emulator at published widths
  host    the host's time to prepare a step of 256 streams

docs/cuda-measuring.md explains the figures.
"""

import argparse
import json
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sass
from published import MODELS, Model
from support.emulator import BUILD, LIBRARY, build_flashinfer, nvcc_program
from support.flashinfer_kernels import TILE_IN_NAME

Launch = dict[str, Any]

PTX_FOLDER = BUILD / "src" / "backends" / "cuda"
CUDA_STEP = BUILD / "bench" / "cuda_step"
POSITION = 2048
DECODE, PREFILL, CROWD = f"1x1@{POSITION}", "1x128@256", f"256x1@{POSITION}"


def print_table(columns: list[str], rows: Iterable[list[object]]) -> None:
    lines: list[Iterable[object]] = [columns, ["---"] * len(columns), *rows]
    for row in lines:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def code_row(name: str, kernel: sass.Kernel) -> list[object]:
    loop = kernel.loop()
    products = kernel.count("HMMA", within=loop)
    spills = [kernel.count("LDL", "STL"), kernel.count("LDL", "STL", within=loop) if products else ""]
    ratios = (
        [f"{length / products:.2f}" for length in (kernel.usual_path(loop), len(loop))]
        if products
        else ["", ""]
    )
    return [name, kernel.registers, *spills, *ratios]


def print_code(architecture: int, modules: str, scratch: Path) -> None:
    tools = nvcc_program().parent
    rows = [
        code_row(kernel.name, kernel)
        for ptx in sorted(PTX_FOLDER.glob("*.ptx"))
        if re.search(modules, ptx.stem)
        for kernel in sass.compile_kernels(tools, ptx, architecture)
    ]
    if not (scratch / "flashinfer.ptx").exists():
        build_flashinfer(scratch)
    for kernel in sass.compile_kernels(tools, scratch / "flashinfer.ptx", architecture):
        if tile := re.match(TILE_IN_NAME.format(r"(\d+)"), kernel.name):
            rows.append(code_row(f"FlashInfer, heads of 128, {tile[1]} rows", kernel))
    columns = [f"sm_{architecture}", "Registers", "Local accesses", "in the main loop"]
    print_table([*columns, "Instructions for each HMMA: usual path", "whole loop"], rows)


def steps(model: Model, scratch: Path, *arguments: str, **variables: str) -> list[dict[str, Any]]:
    command = [CUDA_STEP, model.write(scratch / "model"), *["--fp8-cache"] * model.fp8_cache, *arguments]
    return list(map(json.loads, subprocess.check_output(command, env=os.environ | variables).splitlines()))


def counted_steps(model: Model, scratch: Path) -> tuple[list[Launch], list[Launch]]:
    """The launches of a decode step and of a prefill."""
    counters = scratch / "counters"
    counters.write_text("")
    emulator = {"LD_LIBRARY_PATH": str(LIBRARY.parent), "SLUICE_EMULATED_GPUS": "1x80GiB:sm_90"}
    decode, _ = steps(
        model, scratch, "--once", DECODE, PREFILL, SLUICE_EMULATOR_COUNTERS=str(counters), **emulator
    )
    launches = list(map(json.loads, counters.read_text().splitlines()))
    return launches[: decode["launches"]], launches[decode["launches"] :]


def memory_row(name: str, launches: list[Launch], loop: range) -> list[object]:
    def sites(*kinds: str, lines: range | None = None) -> list[dict[str, int]]:
        every = [site for launch in launches for kind in kinds for site in launch[kind]]
        return [site for site in every if lines is None or site["line"] in lines]

    def ratio(some: list[dict[str, int]], part: str, whole: str, form: str) -> str:
        return format(sum(x[part] for x in some) / sum(x[whole] for x in some), form) if some else ""

    shared = [sites("shared_loads", "shared_stores", lines=lines) for lines in (loop, None)]
    loads = [sites("global_loads", lines=lines) for lines in (loop, None)]
    conflicts = [ratio(some, "wavefronts", "ideal_wavefronts", ".2f") for some in shared]
    return [name, *conflicts, *(ratio(some, "useful_bytes", "sector_bytes", ".1%") for some in loads)]


def print_memory(names: list[str], scratch: Path) -> None:
    by_kernel: dict[str, list[Launch]] = {}
    rows: list[list[object]] = []
    for name in names:
        model = MODELS[name].shortened()
        decode, prefill = counted_steps(model, scratch)
        for launch in decode + prefill:
            by_kernel.setdefault(launch["kernel"], []).append(launch)
        read = sum(launch["distinct_bytes_read"] for launch in decode)
        large = [
            x for x in decode if x["kernel"].startswith("gemm") and x["distinct_bytes_read"] > read / 100
        ]
        fewest = min(math.prod(launch["grid"]) for launch in large)
        rows.append([name, f"{read / model.step_bytes(POSITION + 1):.3f}", fewest])
    print_table(
        ["Decoding one row", "Bytes read, over weights and cache", "Fewest blocks in a large GEMM"], rows
    )

    loops = {name: loop for ptx in PTX_FOLDER.glob("*.ptx") for name, loop in sass.ptx_loops(ptx).items()}
    print_table(
        [
            "Kernel",
            "Wavefronts over the ideal: main loop",
            "all",
            "Useful bytes of global loads: main loop",
            "all",
        ],
        (memory_row(name, launches, loops[name]) for name, launches in sorted(by_kernel.items())),
    )


def print_host(names: list[str], scratch: Path) -> None:
    rows = ([name, steps(MODELS[name], scratch, "--host", CROWD)[0]["microseconds"]] for name in names)
    print_table([f"256 streams at position {POSITION}", "Microseconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ["code", "memory", "host"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--architectures", nargs="+", type=int, default=[80, 90, 120])
    parser.add_argument("--modules", default="", help="a pattern that their names hold, such as gemm_bf16")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for architecture in options.architectures if "code" in options.only else []:
            print_code(architecture, options.modules, Path(scratch))
        if "memory" in options.only:
            print_memory(options.models, Path(scratch))
        if "host" in options.only:
            print_host(options.models, Path(scratch))


if __name__ == "__main__":
    main()
