"""The server is killed while it writes, and its disk fills up."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support import tiny
from support.disk_cache import wait_until_quiet
from support.replay import replay
from support.server import serve, wait_for

RESPONSES = "/v1/responses"
CLIENTS = 4


def kill_while_busy(server, request, acknowledged, count):
    """Keeps calling request(key) until `count` more have answered, and records the replies by key."""
    keys = itertools.count(max(acknowledged, default=0) + 1)
    goal = len(acknowledged) + count

    def client():
        with contextlib.suppress(httpx.TransportError):
            for key in keys:
                acknowledged[key] = request(server, key)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            wait_for(lambda: len(acknowledged) >= goal or any(client.done() for client in clients))
        finally:
            server.process.kill()
        for finished in clients:
            finished.result()
    assert len(acknowledged) >= goal


def store(server, key):
    return server.post(RESPONSES, input=f"Question {key}. " * 300)


def complete(server, key):
    prompt = [100 + key % 200, 100 + key // 200, *range(100, 260)]
    return server.post("/v1/completions", prompt=prompt, max_tokens=4, temperature=0, logprobs=2)


def cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_kill_loses_no_acknowledged_response(tmp_path):
    flags = ["--response-store", tmp_path / "responses.db"]
    acknowledged = {}
    for _ in range(4):
        with replay(["Noted."], *flags) as server:
            kill_while_busy(server, store, acknowledged, 20)
    with replay(["Noted."], *flags) as server:
        for response in acknowledged.values():
            assert server.http.get(f"{RESPONSES}/{response['id']}").json() == response


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write_checkpoint(folder, "qwen3.5")
    return folder


def test_a_kill_does_not_corrupt_the_disk_cache(model, tmp_path):
    acknowledged = {}
    for _ in range(4):
        with serve(model, "--kv-cache-dir", tmp_path) as server:
            kill_while_busy(server, complete, acknowledged, 12)
    with serve(model, "--kv-cache-dir", tmp_path) as server:
        again = {key: complete(server, key) for key in acknowledged}
    assert all(again[key]["choices"] == reply["choices"] for key, reply in acknowledged.items())
    assert any(cached_tokens(reply) > 100 for reply in again.values())


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(4 << 20))
    return disk / "filler"


def test_a_full_disk_loses_no_reply_and_no_stored_response(small_disk):
    with replay(["Noted."], "--response-store", small_disk / "responses.db") as server:
        before = store(server, 1)
        filler = fill(small_disk)
        assert store(server, 2)["status"] == "completed"
        assert "disk is full" in server.log()
        filler.unlink()
        for response in before, store(server, 3):
            assert server.http.get(f"{RESPONSES}/{response['id']}").json() == response


def test_a_full_disk_leaves_the_cache_in_memory_until_there_is_room(model, small_disk):
    folder = small_disk / "kv"
    with serve(model, "--kv-cache-dir", folder) as server:
        filler = fill(small_disk)
        first = complete(server, 1)
        wait_for(lambda: "No space left" in server.log())
        second = complete(server, 1)
        assert second["choices"] == first["choices"] and cached_tokens(second) > 100
        filler.unlink()
        complete(server, 2)
        wait_until_quiet(folder)
    with serve(model, "--kv-cache-dir", folder) as server:
        assert cached_tokens(complete(server, 2)) > 100
