"""The CUDA emulator runs kernels that others wrote, and have run on real cards: CuTe's and FlashInfer's."""

import re

import pytest
import torch
from support.emulator import CHECKS, build_flashinfer, compiled, flashinfer_options, fresh_gpu, needs_emulator
from support.flashinfer_kernels import HEAD_SIZE, PAGE_SIZE, FlashInfer

pytestmark = [needs_emulator, pytest.mark.slow]

HEADS, KV_HEADS, LENGTH, WINDOW = 8, 2, 217, 150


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
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flashinfer")
    build_flashinfer(folder, architecture=89)
    return folder


def attention(q, k, v):
    """Of the last tokens of a sequence, in double."""
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    q, k, v = (x.double().transpose(0, 1) for x in (q, k, v))
    visible = (distance >= 0) & (distance <= WINDOW)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize("queries", [50, 1])
def test_flashinfer_paged_attention(gpu, folder, queries):
    torch.manual_seed(0)
    q = torch.randn(2, queries, HEADS, HEAD_SIZE).bfloat16()
    k, v = torch.randn(2, 14, PAGE_SIZE, KV_HEADS, HEAD_SIZE).bfloat16()
    pages = torch.randperm(14).view(2, 7)
    out = gpu.get("cuMemAlloc", q.nbytes)
    buffers = [upload(gpu, q), upload(gpu, k), upload(gpu, v), out]
    FlashInfer(gpu, folder, HEADS, KV_HEADS, WINDOW).paged_attention(pages.numpy(), queries, LENGTH)(*buffers)
    expected = [attention(q[i], *(x[pages[i]].flatten(0, 1)[:LENGTH] for x in (k, v))) for i in range(2)]
    torch.testing.assert_close(download(gpu, out, q).double(), torch.stack(expected), rtol=0, atol=5e-3)


def test_flashinfer_decode_from_fp8(gpu, folder):
    torch.manual_seed(0)
    q = torch.randn(1, HEADS, HEAD_SIZE).half()
    k, v = torch.randn(2, LENGTH, KV_HEADS, HEAD_SIZE).to(torch.float8_e4m3fn)
    out = gpu.get("cuMemAlloc", q.nbytes)
    buffers = [upload(gpu, q), upload(gpu, k), upload(gpu, v), out]
    FlashInfer(gpu, folder, HEADS, KV_HEADS, WINDOW).decode(LENGTH, *buffers)
    torch.testing.assert_close(download(gpu, out, q).double(), attention(q, k, v), rtol=0, atol=3e-4)
