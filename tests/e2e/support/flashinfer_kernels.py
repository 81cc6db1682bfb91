"""Launches the kernels of tests/cuda/emulator/checks/flashinfer.cu. `make gpu-kit` takes it along."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.cuda_driver import MAX_DYNAMIC_SHARED_SIZE_BYTES, Gpu

HEAD_SIZE = 128
PAGE_SIZE = 32
# How a kernel's mangled name gives its tile's rows, after its mask.
TILE_IN_NAME = r"\w*BatchPrefill\w*?MaskModeE1ELj{}E\w*"


class FlashInfer:
    """Buffers are device addresses. A query sees `window` earlier positions, or all if that is -1."""

    def __init__(self, gpu: Gpu, folder: Path, heads: int, kv_heads: int, window: int = -1) -> None:
        self.gpu = gpu
        self.ptx = (folder / "flashinfer.ptx").read_bytes()
        self.library = ctypes.CDLL(str(folder / "flashinfer.so"))
        self.heads, self.kv_heads, self.window = heads, kv_heads, window

    def kernel(self, pattern: str) -> int:
        return self.gpu.kernel(re.findall(rf"\.entry ({pattern})", self.ptx.decode())[0], self.ptx)

    def parameters(self, function: Any, *arguments: int) -> bytes:
        filled = ctypes.create_string_buffer(4096)
        function(filled, *map(ctypes.c_int64, (*arguments, self.heads, self.kv_heads, self.window)))
        return filled.raw

    def paged_attention(self, pages: NDArray[Any], queries: int, length: int) -> Callable[..., None]:
        """For the last `queries` of `length` positions in each row of `pages`, in bf16, without split-KV."""
        sequences, rows = len(pages), queries * self.heads // self.kv_heads
        tile = 16 if rows <= 16 else 128
        blocks = np.indices((sequences, -(-rows // tile))).reshape(2, -1)
        ends = np.arange(sequences + 1)
        lists = [
            pages,
            ends * pages.shape[1],
            np.full(sequences, (length - 1) % PAGE_SIZE + 1),
            ends * queries,
        ]
        lists += [*blocks, np.zeros_like(blocks[0]), np.array([length])]
        plan = [self.gpu.upload(values.astype("i4")) for values in lists]
        kernel, shared = self.kernel(TILE_IN_NAME.format(tile)), self.library.prefill_shared_bytes(tile)
        self.gpu.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
        grid, block = (blocks.shape[1], 1, self.kv_heads), (32, 1, 4) if tile == 16 else (32, 4, 1)

        def launch(q: int, k: int, v: int, out: int, stream: int = 0) -> None:
            parameters = self.parameters(self.library.prefill_parameters, q, k, v, out, *plan, sequences)
            self.gpu.launch(kernel, grid, block, parameters, shared=shared, stream=stream)

        return launch

    def decode(self, length: int, q: int, k: int, v: int, out: int) -> None:
        """One f16 query against a contiguous fp8 cache, without the tensor cores."""
        parameters = self.parameters(self.library.decode_parameters, q, k, v, out, length)
        # Two stages of 16 keys and values, and two floats for each of 16 partial results.
        shared = 2 * 2 * 16 * HEAD_SIZE + 2 * 16 * 4
        kernel = self.kernel(r"\w*SingleDecode\w*")
        self.gpu.launch(kernel, (1, self.kv_heads), (8, 4, 4), parameters, shared=shared)
