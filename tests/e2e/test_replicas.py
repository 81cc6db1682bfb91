"""Two replicas behind the real vllm-router, as deploy/router starts it."""

import contextlib
import json
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest
from support.server import ROOT, Server, free_port, serve, wait_for
from support.tiny import PASSAGE, write_checkpoint

CLIENTS = 6
REPLY_TOKENS = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    return folder


@pytest.fixture
def cluster(model, tmp_path):
    """The router and the replicas. Requests name no model, so a reply's `model` is its replica's number."""
    flags = ["--threads", 1, "--max-model-len", 4096, "--enable-control-routes", "--served-model-name"]
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(serve(model, *flags, number)) for number in range(2)]
        port = free_port()
        command = [ROOT / "deploy/router", "--port", port, "--prometheus-port", free_port(), "--worker-urls"]
        log = stack.enter_context(open(tmp_path / "log", "wb"))
        process = subprocess.Popen(
            map(str, command + [replica.url for replica in replicas]),
            stdout=log,
            stderr=log,
            env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)},
        )
        router = Server(process, port, tmp_path / "log", {})
        stack.callback(router.close)
        router.wait_until_ready(120)
        router.model = None
        yield router, replicas


def some_words(generator):
    return " ".join(generator.choices(PASSAGE.split(), k=40))


def open_sequences(replica):
    return replica.http.get("/load").json()["server_load"]


class Conversation:
    def __init__(self, router, seed):
        self.router = router
        self.generator = random.Random(seed)
        self.messages = []
        self.prompt_tokens = 0
        self.replicas = set()

    def take_turn(self):
        self.messages.append({"role": "user", "content": some_words(self.generator)})
        reply = self.router.post("/v1/chat/completions", messages=self.messages, max_tokens=4)
        self.messages.append(
            {"role": "assistant", "content": reply["choices"][0]["message"]["content"] or ""}
        )
        # The last token of a prompt may merge with the reply's first.
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= self.prompt_tokens - 1
        self.prompt_tokens = reply["usage"]["prompt_tokens"]
        self.replicas.add(reply["model"])


def test_conversations_keep_their_cache_hits(cluster):
    router, replicas = cluster
    conversations = [Conversation(router, seed) for seed in range(8)]
    # A new conversation goes to the replica with less to do, so the first turns are made to overlap.
    for replica in replicas:
        replica.post("/pause?mode=keep")
    with ThreadPoolExecutor(len(conversations)) as pool:
        turns = []
        for conversation in conversations:
            turns.append(pool.submit(conversation.take_turn))
            wait_for(lambda: sum(map(open_sequences, replicas)) == len(turns))
        for replica in replicas:
            replica.post("/resume")
        for turn in turns:
            turn.result()
        for _ in range(3):
            random.Random(1).shuffle(conversations)
            list(pool.map(Conversation.take_turn, conversations))
    assert sorted(list(conversation.replicas) for conversation in conversations) == [["0"]] * 4 + [["1"]] * 4


@dataclass
class Stream:
    began: float
    status: int | None = None
    replica: str | None = None
    tokens: int = 0

    @property
    def is_whole(self):
        return self.status == 200 and self.tokens == REPLY_TOKENS


def read_stream(router, text):
    stream = Stream(time.monotonic())
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": REPLY_TOKENS}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with (
        contextlib.suppress(httpx.TransportError),
        router.http.stream("POST", "/v1/chat/completions", json=body) as reply,
    ):
        stream.status = reply.status_code
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line[6:])
                stream.replica = chunk.get("model", stream.replica)
                stream.tokens = (chunk.get("usage") or {}).get("completion_tokens", 0)
    return stream


@contextlib.contextmanager
def load(router):
    """Clients that stream without a break, each with its own prompt. Gives the streams that have ended."""
    streams, stop = [], threading.Event()

    def client(seed):
        text = some_words(random.Random(seed))
        while not stop.is_set():
            streams.append(read_stream(router, text))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client, seed) for seed in range(CLIENTS)]
        try:
            wait_for(lambda: {stream.replica for stream in list(streams)} >= {"0", "1"})
            yield streams
            count = len(streams)
            wait_for(lambda: len(streams) > count + 10 * CLIENTS)
        finally:
            stop.set()
    for finished in clients:
        finished.result()


def test_killing_a_replica_loses_only_its_open_streams(cluster):
    router, (victim, _) = cluster
    with load(router) as streams:
        victim.post("/pause?mode=keep")
        wait_for(lambda: open_sequences(victim) > 0)
        victim.process.kill()
        victim.process.wait()
        died = time.monotonic()
    lost = [stream for stream in streams if not stream.is_whole]
    print(len(streams), "streams, of which were lost:", lost)
    assert all(stream.began < died and stream.replica != "1" for stream in lost), lost
    assert len(lost) < CLIENTS


def test_draining_a_replica_loses_nothing(cluster):
    router, (leaver, _) = cluster
    with load(router) as streams:
        # This keeps it busy for long enough that the router sends it requests while it drains.
        body = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True, "stream": True}
        with leaver.http.stream("POST", "/v1/completions", json=body) as long_reply:
            wait_for(lambda: open_sequences(leaver) > 1)
            leaver.process.terminate()
            assert long_reply.read().endswith(b"data: [DONE]\n\n")
        assert leaver.process.wait(60) == 0
    print(len(streams), "streams")
    assert "POST /v1/chat/completions 503" in leaver.log()
    assert [stream for stream in streams if not stream.is_whole] == []


def test_the_elastic_expert_routes_point_at_replicas(model):
    with serve(model) as server:
        status = server.post("/is_scaling_elastic_ep")
        assert status["is_scaling_elastic_ep"] is False and status["phase"] == "idle"
        refusal = server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 4})
        assert refusal.status_code == 400 and "replicas behind a router" in refusal.json()["error"]["message"]
