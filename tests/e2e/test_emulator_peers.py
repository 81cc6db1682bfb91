"""The CUDA emulator runs kernels that others wrote, and have run on real cards: CuTe's and FlashInfer's."""

import ctypes
import re
import subprocess

import numpy as np
import pytest
import torch
from support.emulator import (
    CHECKS,
    MAX_DYNAMIC_SHARED_SIZE_BYTES,
    compiled,
    flashinfer_options,
    fresh_gpu,
    needs_emulator,
    nvcc_program,
)

pytestmark = [needs_emulator, pytest.mark.slow]

HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 8, 2, 128, 32


@pytest.fixture
def gpu():
    with fresh_gpu() as gpu:
        yield gpu


def upload(gpu, tensor):
    return gpu.upload(tensor.contiguous().view(torch.uint8).numpy())


def download(gpu, address, like):
    return torch.from_numpy(gpu.download(address, "u1", like.nbytes)).view(like.dtype).view(like.shape)


@pytest.mark.parametrize("name", re.findall(r"^PRODUCT\((\w+)", (CHECKS / "cute.cu").read_text(), re.M))
def test_cute_layouts(gpu, name):
    dtype = getattr(torch, name.split("_")[0].replace("float8", "float8_e4m3fn"))
    torch.manual_seed(0)
    a, b = torch.randint(-16, 16, (2, 16, 64)).to(dtype)
    c = torch.randint(-99, 99, (16, 16)).to(torch.float32 if dtype.is_floating_point else torch.int32)
    image = compiled(CHECKS / "cute.cu", *flashinfer_options(), architecture=89)
    out = upload(gpu, c)
    gpu.launch(gpu.kernel(name, image), 1, 32, upload(gpu, a), upload(gpu, b), out)
    assert download(gpu, out, c).double().equal(a.double() @ b.double().T + c)


@pytest.fixture(scope="module")
def flashinfer(tmp_path_factory):
    """The kernels' PTX, and a library that fills in their parameters."""
    folder = tmp_path_factory.mktemp("flashinfer")
    command = [nvcc_program(), "-std=c++17", "-arch=compute_89", "--keep", "--shared", "-Xcompiler=-fPIC"]
    command += [f"-L{nvcc_program().parents[1]}/lib", *flashinfer_options(), CHECKS / "flashinfer.cu"]
    subprocess.run([*command, "-o", "parameters.so"], cwd=folder, check=True)
    return (folder / "flashinfer.ptx").read_bytes(), ctypes.CDLL(str(folder / "parameters.so"))


def kernel_named(gpu, ptx, part):
    return gpu.kernel(re.search(rf"\.entry (\w*{part}\w*)", ptx.decode())[1], ptx)


def filled_in(function, *arguments):
    parameters = ctypes.create_string_buffer(4096)
    return function(parameters, *map(ctypes.c_uint64, arguments)), parameters.raw


def attention(q, k, v, window):
    """Of the last tokens of a sequence, in double."""
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    visible = (distance >= 0) & (distance <= window)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)


def test_flashinfer_paged_prefill(gpu, flashinfer):
    ptx, library = flashinfer
    queries, length, window, pages = 50, 217, 150, 7
    torch.manual_seed(0)
    q = torch.randn(queries, HEADS, HEAD_SIZE).bfloat16()
    k, v = torch.randn(2, pages, PAGE_SIZE, KV_HEADS, HEAD_SIZE).bfloat16()
    order = torch.randperm(pages).int()
    lists = np.array([0, queries, 0, pages, length % PAGE_SIZE, length, 0, 0, 0, 1], "i4")
    out = gpu.get("cuMemAlloc", q.nbytes)
    buffers = [upload(gpu, q), upload(gpu, k), upload(gpu, v), out, upload(gpu, order), gpu.upload(lists)]
    shared, parameters = filled_in(library.prefill_parameters, *buffers, HEADS, KV_HEADS, window)
    kernel = kernel_named(gpu, ptx, "BatchPrefill")
    gpu.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared)
    gpu.launch(kernel, (2, 1, KV_HEADS), (32, 4), parameters, shared=shared)
    expected = attention(q, *(x[order].flatten(0, 1)[:length] for x in (k, v)), window)
    torch.testing.assert_close(download(gpu, out, q).double(), expected, rtol=0, atol=5e-3)


def test_flashinfer_decode_from_fp8(gpu, flashinfer):
    ptx, library = flashinfer
    length, window = 217, 150
    torch.manual_seed(0)
    q = torch.randn(1, HEADS, HEAD_SIZE).half()
    k, v = torch.randn(2, length, KV_HEADS, HEAD_SIZE).to(torch.float8_e4m3fn)
    out = gpu.get("cuMemAlloc", q.nbytes)
    buffers = [upload(gpu, q), upload(gpu, k), upload(gpu, v), out]
    _, parameters = filled_in(library.decode_parameters, *buffers, length, HEADS, KV_HEADS, window)
    # Two stages of 16 keys and values, and two floats for each of 16 heads' parts.
    shared = 2 * 2 * 16 * HEAD_SIZE + 2 * 16 * 4
    gpu.launch(kernel_named(gpu, ptx, "SingleDecode"), (1, KV_HEADS), (8, 4, 4), parameters, shared=shared)
    torch.testing.assert_close(download(gpu, out, q).double(), attention(q, k, v, window), rtol=0, atol=3e-4)
