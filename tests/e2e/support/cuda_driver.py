"""NVIDIA's driver, or its emulator. It needs only NumPy, since `make gpu-kit` takes it along."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

NON_BLOCKING = 1
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


class DriverError(Exception):
    """Its text is the name of the driver's code."""


class Gpu:
    """`gpu.cuName(...)` calls the driver. An int stands for a pointer, a handle or any integer."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        self.library = ctypes.CDLL(library)
        self.cuInit(0)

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

    def kernel(self, name: str, image: bytes) -> int:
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
