"""The CUDA emulator, and the compiler that makes kernels for it."""

import contextlib
import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pytest

from support.cuda_driver import Gpu
from support.server import ROOT

BUILD = ROOT / "build"
LIBRARY = BUILD / "cuda-emulator" / "libcuda.so.1"
CHECKS = ROOT / "tests" / "cuda" / "emulator" / "checks"

needs_emulator = pytest.mark.skipif(not LIBRARY.exists(), reason="run `make cuda-emulator`")


def nvcc_program() -> Path:
    found = re.search(r"^SLUICE_NVCC:\w+=(.+)$", (BUILD / "CMakeCache.txt").read_text(), re.M)
    assert found, "the build has no nvcc"
    return Path(found[1])


@functools.cache
def compiled(source: Path, *options: str, architecture: int = 80) -> bytes:
    """A fatbin that holds the PTX of `source`."""
    with tempfile.TemporaryDirectory() as folder:
        fatbin = Path(folder) / "out.fatbin"
        command = [nvcc_program(), "-std=c++20", "-fatbin", f"-arch=compute_{architecture}", *options]
        subprocess.run([*command, source, "-o", fatbin], check=True)
        return fatbin.read_bytes()


class EmulatedGpu(Gpu):
    def kernel(self, name: str, image: bytes | None = None) -> int:
        """By default, one of checks/kernels.cu."""
        return super().kernel(name, image or compiled(CHECKS / "kernels.cu"))


@contextlib.contextmanager
def fresh_gpu() -> Iterator[EmulatedGpu]:
    """A new context on the first of two cards."""
    with mock.patch.dict(os.environ, SLUICE_EMULATED_GPUS="2x24GiB:sm_89"):
        gpu = EmulatedGpu(str(LIBRARY))
    with gpu.context():
        yield gpu


def flashinfer_options() -> list[str]:
    """What nvcc needs for FlashInfer's and CuTe's headers, which are fetched on first use."""
    folder = BUILD / "flashinfer"
    if not folder.exists():
        install = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--no-deps"]
        subprocess.run(
            [*install, "--target", folder, "--requirement", CHECKS / "requirements.txt"], check=True
        )
    parts = ["include", "cutlass/include", "cccl/libcudacxx/include", "cccl/cub", "cccl/thrust"]
    return ["--expt-relaxed-constexpr", *(f"-I{folder}/flashinfer/data/{part}" for part in parts)]


def build_flashinfer(folder: Path, architecture: int = 80) -> None:
    """Writes the two files that flashinfer_kernels.py reads."""
    command = [nvcc_program(), "-std=c++17", f"-arch=compute_{architecture}", "--keep", "--shared"]
    command += ["-Xcompiler=-fPIC", f"-L{nvcc_program().parents[1]}/lib", *flashinfer_options()]
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [*command, CHECKS / "flashinfer.cu", "-o", folder / "flashinfer.so"], cwd=scratch, check=True
        )
        shutil.copy(Path(scratch, "flashinfer.ptx"), folder)
