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
from support.replay import replay
from support.server import ROOT, Server, free_port, serve, wait_for
from support.tiny import PASSAGE, write_checkpoint

FLAGS = ["--threads", 1, "--max-model-len", 4096]
CLIENTS = 6
REPLY_TOKENS = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    return folder


@contextlib.contextmanager
def route_to(replicas, folder, *flags):
    port = free_port()
    command = [ROOT / "deploy/router", "--port", port, "--prometheus-port", free_port(), *flags]
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            map(str, [*command, "--worker-urls", *(replica.url for replica in replicas)]),
            stdout=log,
            stderr=log,
            env={"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(folder)},
        )
    with contextlib.closing(Server(process, port, folder / "log", {})) as router:
        wait_for(router.is_ready, 120)
        yield router


@pytest.fixture
def replicas(model):
    """Requests name no model, so a reply's `model` is its replica's number."""
    flags = [*FLAGS, "--enable-control-routes", "--served-model-name"]
    with serve(model, *flags, 0) as first, serve(model, *flags, 1) as second:
        yield first, second


@pytest.fixture
def cluster(replicas, tmp_path):
    with route_to(replicas, tmp_path) as router:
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


def test_a_session_header_keeps_messages_on_one_replica(replicas, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with route_to(replicas, tmp_path, "--policy", "consistent_hash") as router:

        def answered_by(session):
            headers = {"X-Session-ID": f"session-{session}"}
            return router.http.post("/v1/messages", json=body, headers=headers).json()["model"]

        first, second = ([answered_by(session) for session in range(40)] for _ in range(2))
    assert first == second and set(first) == {"0", "1"}


def test_cache_events_lead_the_router_to_prefixes_that_it_never_sent(model, tmp_path):
    generator = random.Random(1)
    flags = ["--policy", "kv_aware", "--kv-event-block-size", 32, "--kv-event-model", model]
    with contextlib.ExitStack() as stack:
        replicas = []
        for _ in range(2):
            events, replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))
            config = {
                "enable_kv_cache_events": True,
                "bind": True,
                "endpoint": events,
                "replay_endpoint": replay,
            }
            replica = stack.enter_context(serve(model, *FLAGS, "--kv-events-config", json.dumps(config)))
            flags += ["--kv-event-source", f"{replica.url}={events}"]
            flags += ["--kv-event-replay-source", f"{replica.url}={replay}"]
            replicas.append(replica)
        router = stack.enter_context(route_to(replicas, tmp_path, *flags))
        router.model = str(model)

        def all_hit():
            chats = [[{"role": "user", "content": some_words(generator)}] for _ in range(16)]
            for chat in chats:
                generator.choice(replicas).post("/v1/chat/completions", messages=chat, max_tokens=1)
            replies = [router.post("/v1/chat/completions", messages=chat, max_tokens=1) for chat in chats]
            return all(reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 32 for reply in replies)

        # Events take a moment, so a round may miss. By chance, one round in 65,536 would pass.
        assert any(all_hit() for _ in range(20))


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


def test_no_character_cuts_a_streams_line():
    """A random model writes one of these now and then, and httpx ends a line at each."""
    text = "a\x85b\u2028c\u2029d"
    body = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}
    with replay([text]) as server, server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        chunks = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == text


def test_the_elastic_expert_routes_point_at_replicas(model):
    with serve(model) as server:
        status = server.post("/is_scaling_elastic_ep")
        assert status["is_scaling_elastic_ep"] is False and status["phase"] == "idle"
        refusal = server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 4})
        assert refusal.status_code == 400 and "replicas behind a router" in refusal.json()["error"]["message"]
