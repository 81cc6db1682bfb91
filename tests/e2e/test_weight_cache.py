"""--weight-cache-dir, and the flags that place threads. Every start must answer as one without them does."""

import json
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import tiny
from support.server import run, serve

FLAGS = ["--max-model-len", 256]
TWO_NODES = {"HWLOC_SYNTHETIC": "package:2 [numa] core:2 pu:1"}


def logprobs(server):
    reply = server.post("/v1/completions", prompt=list(range(3, 40)), max_tokens=4, temperature=0, logprobs=2)
    return reply["choices"][0]["logprobs"]


def start(model, *flags, env=None):
    with serve(model, *FLAGS, *flags, env=env) as server:
        return logprobs(server), server.log()


def entries(cache):
    return sorted(cache.glob("*.sluice-weights"))


def overwrite(file, at, data):
    """The file keeps its size and its date."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(at)
        stream.write(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write_checkpoint(folder, "gpt-oss")
    return folder


@pytest.fixture(scope="module")
def expected(model):
    return start(model)[0]


@pytest.fixture(scope="module")
def filled(model, expected, tmp_path_factory):
    folder = tmp_path_factory.mktemp("filled") / "made at first use"
    answer, log = start(model, "--weight-cache-dir", folder)
    assert answer == expected and "weight cache: stored" in log
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_a_copy_of_the_model_maps_the_same_entry(model, expected, cache, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy", copy_function=shutil.copy)
    with serve(copy, *FLAGS, "--weight-cache-dir", cache, "--threads", 3) as server:
        assert logprobs(server) == expected and "weight cache: found" in server.log()
        (entry,) = entries(cache)
        assert str(entry) in Path(f"/proc/{server.process.pid}/maps").read_text()

        with entry.open("r+b") as stream:
            stream.truncate(4096)
        reply = server.http.post("/v1/completions", json={"model": server.model, "prompt": [5, 6]})
        assert reply.status_code == 500 and "overwritten or truncated" in server.log()


def test_an_entry_that_is_damaged_after_it_was_verified_is_replaced(model, expected, cache):
    assert "weight cache: found" in start(model, "--weight-cache-dir", cache)[1]
    (entry,) = entries(cache)
    sound = entry.read_bytes()
    overwrite(entry, len(sound) // 2, b"\x55" * 64)
    answer, log = start(model, "--weight-cache-dir", cache)
    assert answer == expected and "is damaged" in log
    assert entries(cache) == [entry] and entry.read_bytes() == sound


def test_other_weights_miss_and_their_entry_cannot_stand_in(model, expected, cache, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    assert "weight cache: found" in start(other, "--weight-cache-dir", cache)[1]
    (own,) = entries(cache)
    (weights,) = other.glob("*.safetensors")
    data = weights.read_bytes()
    (header,) = struct.unpack("<Q", data[:8])
    tensors = json.loads(data[8 : 8 + header])
    first, end = tensors["model.layers.0.self_attn.q_proj.weight"]["data_offsets"]
    overwrite(weights, 8 + header + (first + end) // 2, bytes(64))

    answer, log = start(other, "--weight-cache-dir", cache)
    assert "weight cache: stored" in log and answer == start(other)[0] != expected
    (foreign,) = set(entries(cache)) - {own}
    foreign.replace(own)
    answer, log = start(model, "--weight-cache-dir", cache)
    assert answer == expected and "is damaged" in log


def test_the_cap_removes_the_oldest_entry_and_nothing_else(model, cache):
    (old,) = entries(cache)
    (cache / "notes.txt").write_text("mine")
    (cache / "partial.sluice-writing").write_text("left by a process that was killed")
    flags = ["--weight-cache-dir", cache, "--quantization", "int8", "--weight-cache-dir-max-bytes"]
    answer, log = start(model, *flags, 1000)
    assert "--weight-cache-dir is not used" in log and entries(cache) == [old]
    assert start(model, *flags, old.stat().st_size)[0] == answer
    assert len(entries(cache)) == 1 and not old.exists()
    assert (cache / "notes.txt").exists() and not list(cache.glob("partial*"))


def test_replicas_that_start_together_pack_once(model, expected, tmp_path):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: start(model, "--weight-cache-dir", tmp_path), range(2)))
    assert [answer for answer, _ in results] == [expected] * 2
    assert sorted("weight cache: stored" in log for _, log in results) == [False, True]


def test_a_folder_that_cannot_be_made_only_warns(model, expected):
    answer, log = start(model, "--weight-cache-dir", model / "config.json" / "cache")
    assert answer == expected and "--weight-cache-dir is not used" in log


def test_weights_that_are_sharded_over_nodes_are_another_entry(model, expected, cache):
    for word in ("stored", "found"):
        answer, log = start(model, "--weight-cache-dir", cache, "--threads", 4, env=TWO_NODES)
        assert answer == expected and f"weight cache: {word}" in log
        assert "4 threads pinned to CPUs 0-3 of NUMA nodes 0-1" in log


def test_vllms_settings_bind_threads(model, expected):
    cpu = min(os.sched_getaffinity(0))
    with serve(model, *FLAGS, "--threads", 2, env={"VLLM_CPU_OMP_THREADS_BIND": str(cpu)}) as server:
        assert logprobs(server) == expected and f"2 threads pinned to CPUs {cpu}," in server.log()
        masks = [os.sched_getaffinity(int(task)) for task in os.listdir(f"/proc/{server.process.pid}/task")]
        assert {cpu} in masks and os.sched_getaffinity(0) in masks
    answer, log = start(model, "--numa-bind", "--numa-bind-nodes", 1, "--threads", 2, env=TWO_NODES)
    assert answer == expected and "pinned to CPUs 2-3 of NUMA nodes 1" in log


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cpu-bind", "0-x"], "'0-x', which is not a list of CPUs"),
        (["--numa-bind-nodes", "one"], "--numa-bind-nodes must be numbers from 0, but has 'one'"),
        (["--numa-bind-nodes", "[900, 901]"], "names nodes 900-901, but this process may use only"),
    ],
)
def test_a_bad_binding_is_named(model, flags, message):
    result = run("serve", model, *flags)
    assert result.returncode != 0 and message in result.stderr
