"""The CUDA emulator, through the driver's functions, and the compiler that makes kernels for it."""

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
from numpy.typing import NDArray

from support.server import ROOT

BUILD = ROOT / "build"
LIBRARY = BUILD / "cuda-emulator" / "libcuda.so.1"
CHECKS = ROOT / "tests" / "cuda" / "emulator" / "checks"
NON_BLOCKING = 1
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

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


class DriverError(Exception):
    """Its text is the name of the driver's code."""


class Gpu:
    """`gpu.cuName(...)` calls the driver. An int stands for a pointer, a handle or any integer."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(str(LIBRARY))

    def __getattr__(self, name: str) -> Any:
        function = getattr(self.library, name + "_v2", None) or getattr(self.library, name)

        def call(*arguments: Any) -> None:
            code = function(*(ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments))
            if code != 0:
                text = ctypes.c_char_p()
                self.library.cuGetErrorName(code, ctypes.byref(text))
                raise DriverError((text.value or b"").decode())

        return call

    def get(self, name: str, *arguments: Any) -> int:
        """Calls a function whose first parameter receives its result."""
        result = ctypes.c_uint64()
        getattr(self, name)(ctypes.byref(result), *arguments)
        return result.value

    @contextlib.contextmanager
    def context(self, device: int = 0) -> Iterator[int]:
        context = self.get("cuDevicePrimaryCtxRetain", device)
        self.cuCtxPushCurrent(context)
        try:
            yield context
        finally:
            self.cuCtxPopCurrent(None)
            self.cuDevicePrimaryCtxRelease(device)

    def upload(self, array: NDArray[Any]) -> int:
        address = self.get("cuMemAlloc", array.nbytes)
        self.cuMemcpyHtoD(address, array.tobytes(), array.nbytes)
        self.cuCtxSynchronize()
        return address

    def download(self, address: int, dtype: Any, *shape: int) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        self.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes)
        return array

    def kernel(self, name: str, image: bytes | None = None) -> int:
        """By default, one of checks/kernels.cu."""
        image = image or compiled(CHECKS / "kernels.cu")
        return self.get("cuModuleGetFunction", self.get("cuModuleLoadData", image), name.encode())

    def launch(
        self,
        kernel: int,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        *arguments: int | float | bytes,
        shared: int = 0,
        stream: int = 0,
    ) -> None:
        values = [
            x
            if isinstance(x, bytes)
            else np.array(x).astype("f4" if isinstance(x, float) else "i8").tobytes()
            for x in arguments
        ]
        sizes = [size for shape in (grid, block) for size in [*np.atleast_1d(shape).tolist(), 1, 1][:3]]
        self.cuLaunchKernel(kernel, *sizes, shared, stream, (ctypes.c_char_p * len(values))(*values), None)


@contextlib.contextmanager
def fresh_gpu() -> Iterator[Gpu]:
    """A new context on the first of two cards."""
    gpu = Gpu()
    with mock.patch.dict(os.environ, SLUICE_EMULATED_GPUS="2x24GiB:sm_89"):
        gpu.cuInit(0)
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
