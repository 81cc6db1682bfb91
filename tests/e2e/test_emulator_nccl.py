"""The stand-in for NCCL moves the right bytes, and refuses what NCCL's guide forbids."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cuda_driver import NON_BLOCKING, DriverError
from support.emulator import fresh_gpu, needs_emulator
from support.server import wait_for

pytestmark = needs_emulator

UINT8, THREAD_LOCAL = 1, 1
SUCCESS, CUDA_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 0, 1, 4, 5


class UniqueId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_uint8 * 128)]


class Rank:
    """Rank r has the bytes 10r to 10r + 7 at `source`."""

    def __init__(self, gpu, number):
        self.gpu, self.number = gpu, number
        self.stream = gpu.get("cuStreamCreate", NON_BLOCKING)
        self.source = gpu.upload(np.arange(8, dtype="u1") + 10 * number)
        self.target = gpu.upload(np.zeros(8, "u1"))
        self.communicator = ctypes.c_void_p()

    def call(self, name, count, *root, target=None):
        addresses = map(ctypes.c_uint64, (self.source, target or self.target, count))
        function = getattr(self.gpu.library, name)
        return function(*addresses, UINT8, *root, self.communicator, ctypes.c_uint64(self.stream))

    def capture(self, name, count):
        self.gpu.cuStreamBeginCapture(self.stream, THREAD_LOCAL)
        assert self.call(name, count) == SUCCESS
        graph = ctypes.c_uint64()
        self.gpu.cuStreamEndCapture(self.stream, ctypes.byref(graph))
        return self.gpu.get("cuGraphInstantiateWithFlags", graph.value, 0)

    def result(self):
        return self.gpu.download(self.target, "u1", 8).tolist()


@pytest.fixture
def on_two_ranks(monkeypatch):
    """Calls a function with each rank, on a thread of its own."""
    monkeypatch.setenv("SLUICE_EMULATOR_NCCL_TIMEOUT", "30")

    def run(work, devices=(0, 1), joins=SUCCESS):
        with fresh_gpu() as gpu, contextlib.ExitStack() as contexts, ThreadPoolExecutor(2) as threads:
            shared_id = UniqueId()
            assert gpu.library.ncclGetUniqueId(ctypes.byref(shared_id)) == SUCCESS
            ranks = [(contexts.enter_context(gpu.context(d)), Rank(gpu, n)) for n, d in enumerate(devices)]

            def as_rank(context, rank):
                gpu.cuCtxSetCurrent(context)
                status = gpu.library.ncclCommInitRank(
                    ctypes.byref(rank.communicator), 2, shared_id, rank.number
                )
                assert status == joins
                return work(rank)

            return list(threads.map(as_rank, *zip(*ranks, strict=True)))

    return run


@pytest.mark.parametrize(
    ("call", "first", "second"),
    [
        (("ncclAllGather", 4), [0, 1, 2, 3, 10, 11, 12, 13], [0, 1, 2, 3, 10, 11, 12, 13]),
        (("ncclAlltoAll", 4), [0, 1, 2, 3, 10, 11, 12, 13], [4, 5, 6, 7, 14, 15, 16, 17]),
        (("ncclGather", 3, 1), [0] * 8, [0, 1, 2, 10, 11, 12, 0, 0]),
    ],
)
def test_collectives(on_two_ranks, call, first, second):
    assert on_two_ranks(lambda rank: (rank.call(*call), rank.result())) == [
        (SUCCESS, first),
        (SUCCESS, second),
    ]


def test_a_graph_runs_its_collective_only_when_launched_and_must_end_first(on_two_ranks):
    def work(rank):
        graph = rank.capture("ncclAllGather", 1)
        before = rank.result()[1]
        rank.gpu.cuGraphLaunch(graph, rank.stream)
        return before, rank.result()[1], rank.gpu.library.ncclCommAbort(rank.communicator)

    assert on_two_ranks(work) == [(0, 10, INVALID_USAGE)] * 2


def launched(rank, graph):
    try:
        rank.gpu.cuGraphLaunch(graph, rank.stream)
    except DriverError:
        return CUDA_ERROR
    return SUCCESS


FAULTS = {
    "other sizes": lambda rank: rank.call("ncclAllGather", 1 + rank.number),
    "other collectives": lambda rank: rank.call(["ncclAllGather", "ncclAlltoAll"][rank.number], 1),
    "other roots": lambda rank: rank.call("ncclGather", 1, rank.number),
    "one captures": lambda rank: (
        launched(rank, rank.capture("ncclAllGather", 1)) if rank.number else rank.call("ncclAllGather", 1)
    ),
    "other captures": lambda rank: launched(
        rank, [rank.capture("ncclAllGather", 1) for _ in "ab"][rank.number]
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_ranks_must_agree(on_two_ranks, capfd, fault):
    assert on_two_ranks(FAULTS[fault]) == [CUDA_ERROR] * 2
    assert "but rank 1 is at call" in capfd.readouterr().err


def test_buffers_must_be_large_enough_and_apart(on_two_ranks):
    def work(rank):
        return rank.call("ncclAllGather", 5), rank.call("ncclAllGather", 2, target=rank.source + 1)

    assert on_two_ranks(work) == [(INVALID_ARGUMENT, INVALID_ARGUMENT)] * 2


def test_two_ranks_cannot_share_a_gpu(on_two_ranks):
    assert on_two_ranks(lambda rank: rank.communicator.value, (0, 0), INVALID_USAGE) == [None, None]


def test_allocating_while_a_rank_waits_is_a_deadlock(on_two_ranks):
    def work(rank):
        if rank.number == 1:
            with pytest.raises(DriverError, match="ILLEGAL_STATE"):
                wait_for(lambda: rank.gpu.cuMemFree(rank.gpu.get("cuMemAlloc", 4)), 20)
        return rank.call("ncclAllGather", 1)

    assert on_two_ranks(work) == [SUCCESS] * 2
