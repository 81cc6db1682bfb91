"""The CUDA emulator catches planted faults, and lets the same code pass without them."""

import ctypes
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.cuda_driver import MAX_DYNAMIC_SHARED_SIZE_BYTES, NON_BLOCKING, DriverError
from support.emulator import LIBRARY, fresh_gpu, needs_emulator

pytestmark = needs_emulator

NO_FAULT, NO_BARRIER_AFTER_WAIT, NO_BARRIER_BEFORE_REUSE, ONE_WAIT_TOO_FEW, NO_SWIZZLE = range(5)
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
GIB = 1 << 30


@pytest.fixture
def gpu():
    with fresh_gpu() as gpu:
        yield gpu


def refused(code):
    return pytest.raises(DriverError, match=f"^CUDA_ERROR_{code}$")


def zeros(gpu):
    return gpu.upload(np.zeros(32, "f4"))


def add(gpu, out, source, addend, stream=0):
    gpu.launch(gpu.kernel("add"), 1, 32, out, source, 1, addend, stream=stream)


def value_at(gpu, address):
    return gpu.download(address, "f4", 1)[0]


def product_is_right(gpu, fault):
    a, b = (np.random.default_rng(rows).integers(-9, 9, (rows, 256)).astype("f4") for rows in (64, 8))
    inputs = [gpu.upload((x.view("u4") >> 16).astype("u2")) for x in (a, b)]
    c = gpu.get("cuMemAlloc", 64 * 8 * 4)
    gpu.launch(gpu.kernel("product"), 1, 128, *inputs, c, 256, fault)
    return np.array_equal(gpu.download(c, "f4", 64, 8), a @ b.T)


@pytest.mark.parametrize("fault", [NO_BARRIER_AFTER_WAIT, NO_BARRIER_BEFORE_REUSE, ONE_WAIT_TOO_FEW])
def test_a_race_in_a_pipeline_spoils_the_result_every_time(gpu, fault):
    assert all(product_is_right(gpu, NO_FAULT) for _ in range(5))
    assert not any(product_is_right(gpu, fault) for _ in range(5))


def test_blocks_share_results_only_through_a_fence_and_an_atomic(gpu, capfd):
    out = zeros(gpu)
    gpu.launch(gpu.kernel("sum_of_blocks"), 5, 1, zeros(gpu), zeros(gpu), out, True)
    assert value_at(gpu, out) == 10
    gpu.launch(gpu.kernel("sum_of_blocks"), 5, 1, zeros(gpu), zeros(gpu), out, False)
    with refused("LAUNCH_FAILED"):
        gpu.cuCtxSynchronize()
    assert "a race: another block has written these bytes" in capfd.readouterr().err


def test_two_blocks_cannot_write_the_same_bytes(gpu):
    gpu.launch(gpu.kernel("read_shared"), 2, 1, zeros(gpu), 0, shared=4)
    with refused("LAUNCH_FAILED"):
        gpu.cuCtxSynchronize()


def test_counters(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("SLUICE_EMULATOR_COUNTERS", str(tmp_path / "counters"))
    assert product_is_right(gpu, NO_FAULT) and product_is_right(gpu, NO_SWIZZLE)
    source = gpu.get("cuMemAlloc", 4096)
    for offset, stride in [(0, 1), (16, 1), (0, 8), (0, 0)]:
        gpu.launch(gpu.kernel("add"), 1, 32, zeros(gpu), source + offset, stride, 0.0)
    gpu.cuCtxSynchronize()
    swizzled, plain, *adds = map(json.loads, (tmp_path / "counters").read_text().splitlines())

    def conflicts(launch):
        return {site["wavefronts"] / site["ideal_wavefronts"] for site in launch["shared_loads"]}

    assert (conflicts(swizzled), conflicts(plain)) == ({1}, {8})
    assert swizzled["kernel"] == "product" and swizzled["block"] == [128, 1, 1]
    assert (swizzled["mma"], swizzled["distinct_bytes_read"]) == (4 * 16, 72 * 256 * 2)
    loads = [
        (site["useful_bytes"], site["sector_bytes"]) for launch in adds for site in launch["global_loads"]
    ]
    assert loads == [(128, 128), (128, 160), (128, 1024), (4, 32)]


def test_blocks_and_warps_run_in_shuffled_order(gpu):
    order = gpu.get("cuMemAlloc", 4 * 64)
    gpu.launch(gpu.kernel("arrival_order"), 16, 128, zeros(gpu), order)
    blocks = gpu.download(order, "i4", 16, 4)
    assert sorted(blocks.flat) == list(range(64))
    assert (np.diff(blocks[:, 0]) < 0).any() and len({tuple(warps % 4) for warps in blocks}) > 1


def test_what_was_never_written_is_nan(gpu):
    out = gpu.get("cuMemAlloc", 128)
    assert np.isnan(gpu.download(out, "f4", 32)).all() and np.isnan(gpu.download(out, "f2", 64)).all()
    out = zeros(gpu)
    gpu.launch(gpu.kernel("read_shared"), 1, 1, out, 3, shared=16)
    assert np.isnan(value_at(gpu, out))
    gpu.launch(gpu.kernel("shuffle_from_absent_lane"), 1, 32, out)
    assert np.isnan(gpu.download(out, "f4", 16)).tolist() == [False] * 8 + [True] * 8


def test_a_card_has_its_size_and_takes_no_ram(gpu):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = resident()
    cache = gpu.get("cuMemAlloc", 23 * GIB)
    gpu.cuMemsetD8Async(cache + 4, 0, 23 * GIB - 8, 0)
    ends = [value_at(gpu, cache + offset) for offset in (0, 4, 9 * GIB, 23 * GIB - 8, 23 * GIB - 4)]
    np.testing.assert_equal(ends, [np.nan, 0, 0, 0, np.nan])
    assert resident() - before < GIB // 10
    with refused("OUT_OF_MEMORY"):
        gpu.get("cuMemAlloc", GIB)
    with gpu.context(1):
        gpu.get("cuMemAlloc", GIB)
    gpu.cuMemFree(cache)
    gpu.get("cuMemAlloc", GIB)


@pytest.mark.parametrize(
    ("offset", "code", "reason"),
    [
        (4, "ILLEGAL_ADDRESS", "4 bytes at offset 128 are outside an allocation of 128 bytes"),
        (-4, "ILLEGAL_ADDRESS", "4 bytes at offset -4 are outside an allocation of 128 bytes"),
        (2, "MISALIGNED_ADDRESS", "is not a multiple of 4"),
    ],
)
@pytest.mark.parametrize("is_write", [False, True])
def test_a_bad_access_stops_the_context(gpu, capfd, offset, code, reason, is_write):
    add(gpu, zeros(gpu) + offset * is_write, zeros(gpu) + offset * (not is_write), 1.0)
    with refused(code):
        gpu.cuCtxSynchronize()
    message = capfd.readouterr().err
    assert "kernel add, block (0, 0, 0), warp 0, line " in message and reason in message
    with refused(code):
        gpu.get("cuMemAlloc", 4)


@pytest.mark.parametrize("memory", ["freed", "pageable", "of another card"])
def test_a_kernel_cannot_reach(gpu, memory):
    pageable = np.zeros(32, "f4")
    freed = zeros(gpu)
    gpu.cuMemFree(freed)
    with gpu.context(1):
        other = zeros(gpu)
        with gpu.context(0), refused("ILLEGAL_ADDRESS"):
            add(gpu, zeros(gpu), {"freed": freed, "pageable": pageable.ctypes.data}.get(memory, other), 1.0)
            gpu.cuCtxSynchronize()


@pytest.mark.parametrize(
    ("name", "argument", "code", "reason"),
    [
        ("read_shared", 4, "ILLEGAL_ADDRESS", "offset 16 are outside the 16 bytes of shared memory"),
        ("barrier_in_branches", 0, "LAUNCH_TIMEOUT", "deadlock: lanes 0x"),
        pytest.param("wait_for_flag", 0, "LAUNCH_TIMEOUT", "waits for another block", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_is_stopped(gpu, capfd, name, argument, code, reason):
    gpu.launch(gpu.kernel(name), 1, 32, zeros(gpu), argument, shared=16)
    with refused(code):
        gpu.cuCtxSynchronize()
    assert reason in capfd.readouterr().err


def test_an_assertion(gpu, capfd):
    gpu.launch(gpu.kernel("expect_positive"), 1, 1, 1)
    gpu.cuCtxSynchronize()
    gpu.launch(gpu.kernel("expect_positive"), 1, 1, 0)
    with refused("ASSERT"):
        gpu.cuCtxSynchronize()
    assert "assertion `value > 0` failed" in capfd.readouterr().err


def test_launch_limits(gpu):
    kernel, out = gpu.kernel("read_shared"), zeros(gpu)
    for grid, block, shared in [
        (0, 1, 4),
        ((1, 65536), 1, 4),
        (1, (1, 1, 65), 4),
        (1, 513, 4),
        (1, 1, 49153),
    ]:
        with refused("INVALID_VALUE"):
            gpu.launch(kernel, grid, block, out, 0, shared=shared)
    with refused("LAUNCH_OUT_OF_RESOURCES"):
        gpu.launch(gpu.kernel("expect_positive"), 1, 257, 1)
    with refused("INVALID_VALUE"):
        gpu.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, 99 * 1024 + 1)
    gpu.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_SIZE_BYTES, 99 * 1024)
    gpu.launch(kernel, 1, 512, out, 99 * 256 - 1, shared=99 * 1024)
    gpu.cuCtxSynchronize()
    with gpu.context(1), refused("INVALID_HANDLE"):
        gpu.launch(kernel, 1, 1, out, 0, shared=4)
    with ThreadPoolExecutor() as pool, refused("INVALID_CONTEXT"):
        pool.submit(gpu.launch, kernel, 1, 1, out, 0, shared=4).result()


@pytest.mark.parametrize(
    ("instruction", "reason"),
    [
        ("wgmma.fence.sync.aligned", "line 4: wgmma.fence.sync.aligned is not emulated"),
        ("add.sat.s32 r, r, r", "is not emulated with .sat"),
        ("mov.u32 r, %clock", "uses %clock, which is unknown"),
        ("atom.shared.add.f32 r, [r], r", "the sum would depend on the order of the threads"),
        ("add.u32 r, r r", "line 4: unexpected 'r'"),
    ],
)
def test_unknown_ptx_is_refused_even_where_it_would_not_run(gpu, capfd, instruction, reason):
    ptx = f".version 8.0\n.target sm_80\n.entry k() {{ .reg .b32 r; ret;\n{instruction}; }}"
    with refused("INVALID_PTX"):
        gpu.launch(gpu.kernel("k", ptx.encode()), 1, 1)
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("waits", [True, False])
def test_a_stream_that_does_not_wait_for_another_reads_the_old_value(gpu, waits):
    first, second = (gpu.get("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    x, y, event = zeros(gpu), zeros(gpu), gpu.get("cuEventCreate", 0)
    add(gpu, x, x, 1.0, first)
    gpu.cuEventRecord(event, first)
    if waits:
        gpu.cuStreamWaitEvent(second, event, 0)
    add(gpu, y, x, 10.0, second)
    gpu.cuCtxSynchronize()
    assert value_at(gpu, y) == (11 if waits else 10)


@pytest.mark.parametrize(("flags", "expected"), [(0, 1), (NON_BLOCKING, 0)])
def test_the_default_stream_waits_only_for_blocking_streams(gpu, flags, expected):
    x = zeros(gpu)
    add(gpu, x, x, 1.0, gpu.get("cuStreamCreate", flags))
    assert value_at(gpu, x) == expected


def test_copies_with_page_locked_memory_happen_late(gpu):
    stream, x = gpu.get("cuStreamCreate", NON_BLOCKING), zeros(gpu)
    host = gpu.get("cuMemHostAlloc", 8, 0)
    values = (ctypes.c_float * 2).from_address(host)
    values[:] = [1, 2]
    gpu.cuMemcpyHtoDAsync(x, host, 4, stream)
    gpu.cuMemcpyDtoHAsync(host + 4, x, 4, stream)
    values[0] = 3
    assert values[1] == 2
    with refused("NOT_READY"):
        gpu.cuStreamQuery(stream)
    gpu.cuStreamSynchronize(stream)
    assert values[1] == 3
    with refused("INVALID_VALUE"):
        gpu.cuMemcpyHtoDAsync(x, host, 9, stream)


@pytest.mark.parametrize("joins", [True, False])
def test_a_graph_replays_what_was_captured(gpu, joins):
    origin, side = (gpu.get("cuStreamCreate", NON_BLOCKING) for _ in range(2))
    x, event, kernel = zeros(gpu), gpu.get("cuEventCreate", 0), gpu.kernel("add")
    gpu.cuStreamBeginCapture(origin, GLOBAL)
    gpu.launch(kernel, 1, 32, x, x, 1, 1.0, stream=origin)
    gpu.cuEventRecord(event, origin)
    gpu.cuStreamWaitEvent(side, event, 0)
    gpu.launch(kernel, 1, 32, x, x, 1, 10.0, stream=side)
    graph = ctypes.c_uint64()
    if not joins:
        with refused("STREAM_CAPTURE_UNJOINED"):
            gpu.cuStreamEndCapture(origin, ctypes.byref(graph))
        return
    gpu.cuEventRecord(event, side)
    gpu.cuStreamWaitEvent(origin, event, 0)
    gpu.cuStreamEndCapture(origin, ctypes.byref(graph))
    executable = gpu.get("cuGraphInstantiateWithFlags", graph, 0)
    gpu.cuGraphDestroy(graph)
    for expected in (0, 11, 22):
        gpu.cuCtxSynchronize()
        assert value_at(gpu, x) == expected
        gpu.cuGraphLaunch(executable, origin)
    gpu.cuMemFree(x)
    gpu.cuGraphLaunch(executable, origin)
    with refused("ILLEGAL_ADDRESS"):
        gpu.cuStreamSynchronize(origin)


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda gpu, stream, x, event: gpu.cuStreamSynchronize(stream), "UNSUPPORTED"),
        (lambda gpu, stream, x, event: gpu.cuCtxSynchronize(), "UNSUPPORTED"),
        (lambda gpu, stream, x, event: gpu.get("cuMemAlloc", 4), "UNSUPPORTED"),
        (lambda gpu, stream, x, event: gpu.cuMemFree(x), "UNSUPPORTED"),
        (lambda gpu, stream, x, event: gpu.cuMemcpyHtoDAsync(x, b"pageable", 8, stream), "UNSUPPORTED"),
        (lambda gpu, stream, x, event: gpu.cuStreamWaitEvent(stream, event, 0), "ISOLATION"),
        (lambda gpu, stream, x, event: gpu.cuMemsetD8Async(x, 0, 4, 0), "IMPLICIT"),
    ],
)
def test_what_capture_forbids(gpu, call, code):
    stream, x, event = gpu.get("cuStreamCreate", 0), zeros(gpu), gpu.get("cuEventCreate", 0)
    gpu.cuEventRecord(event, stream)
    gpu.cuStreamBeginCapture(stream, THREAD_LOCAL)
    with refused(f"STREAM_CAPTURE_{code}"):
        call(gpu, stream, x, event)
    with refused("STREAM_CAPTURE_INVALIDATED"):
        gpu.cuStreamEndCapture(stream, ctypes.byref(ctypes.c_uint64()))
    call(gpu, stream, x, event)


def test_only_a_global_capture_forbids_other_threads_to_allocate(gpu):
    def allocate():
        with gpu.context():
            gpu.get("cuMemAlloc", 4)

    with ThreadPoolExecutor() as pool:
        gpu.cuStreamBeginCapture(gpu.get("cuStreamCreate", NON_BLOCKING), THREAD_LOCAL)
        pool.submit(allocate).result()
        gpu.cuStreamBeginCapture(gpu.get("cuStreamCreate", NON_BLOCKING), GLOBAL)
        with refused("STREAM_CAPTURE_UNSUPPORTED"):
            pool.submit(allocate).result()


@pytest.mark.parametrize(
    ("setting", "output"),
    [
        ("3x512MiB:sm_90", "0 3 536870912"),
        ("0x1GiB", "100 0 0"),
        ("2x24GB", "SLUICE_EMULATED_GPUS is '2x24GB'"),
        ("1x1GiB:sm_75", "SLUICE_EMULATED_GPUS is '1x1GiB:sm_75'"),
    ],
)
def test_the_environment_sets_the_cards(setting, output):
    script = """if True:
        from ctypes import *
        cuda, count, size = CDLL("libcuda.so.1"), c_int(), c_size_t()
        code = cuda.cuInit(0)
        cuda.cuDeviceGetCount(byref(count)), cuda.cuDeviceTotalMem_v2(byref(size), 0)
        print(code, count.value, size.value)"""
    environment = {"LD_LIBRARY_PATH": str(LIBRARY.parent), "SLUICE_EMULATED_GPUS": setting}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert output in result.stdout + result.stderr
