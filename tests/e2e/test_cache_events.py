"""--kv-events-config, read as a router reads it."""

import json

import msgspec
import pytest
import zmq
from support.server import free_port, run, serve
from support.tiny import write_checkpoint

PAGE = 32
TOPIC = b"kv@pod@model"
END_OF_REPLAY = b"\xff" * 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    return folder


class Index:
    """The prefixes that the events say are cached."""

    def __init__(self, socket):
        self.socket = socket
        self.prefixes = {}
        self.messages = []

    def read_until(self, condition):
        while not condition():
            topic, number, payload = message = self.socket.recv_multipart()
            assert topic == TOPIC and number == len(self.messages).to_bytes(8, "big")
            self.messages.append(message)
            _, events, _ = msgspec.msgpack.decode(payload, type=tuple[float, list[dict], int])
            for event in events:
                self.apply(event)

    def apply(self, event):
        if event["type"] == "AllBlocksCleared":
            self.prefixes.clear()
        elif event["type"] == "BlockRemoved":
            for block in event["block_hashes"]:
                del self.prefixes[block]
        else:
            assert event["type"] == "BlockStored" and event["block_size"] == PAGE
            assert len(event["token_ids"]) == PAGE * len(event["block_hashes"])
            parent = event["parent_block_hash"]
            before = [] if parent is None else self.prefixes[parent]
            for count, block in enumerate(event["block_hashes"], 1):
                self.prefixes[block] = before + event["token_ids"][: count * PAGE]

    def cached(self, prompt):
        return max((len(held) for held in self.prefixes.values() if prompt[: len(held)] == held), default=0)


@pytest.fixture
def published(model):
    """The subscriber binds and the server connects, as with llm-d."""
    with zmq.Context() as context, context.socket(zmq.SUB) as events, context.socket(zmq.DEALER) as replay:
        for socket in (events, replay):
            socket.rcvtimeo, socket.linger = 60_000, 0
        events.subscribe(b"kv@")
        config = {
            "enable_kv_cache_events": True,
            "topic": TOPIC.decode(),
            "endpoint": f"tcp://127.0.0.1:{events.bind_to_random_port('tcp://127.0.0.1')}",
            "replay_endpoint": f"tcp://127.0.0.1:{free_port()}",
        }
        flags = ["--max-model-len", 128, "--num-gpu-blocks-override", 12, "--enable-control-routes"]
        with serve(model, *flags, "--kv-events-config", json.dumps(config)) as server:
            events.poll(200)  # a socket sends its subscriptions only while it is in use
            replay.connect(config["replay_endpoint"])
            yield server, Index(events), replay


def complete(server, prompt, **options):
    reply = server.post("/v1/completions", prompt=prompt, max_tokens=1, **options)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_kv_events_predict_cache_hits_across_evictions(published):
    server, index, _ = published
    prompts = [[first] + list(range(100, 195)) for first in range(20, 28)]
    for prompt in prompts:
        complete(server, prompt)
    index.read_until(lambda: index.cached(prompts[-1]) == 96)
    assert index.cached(prompts[0]) == 0
    assert [complete(server, prompt + [7]) for prompt in (prompts[-1], prompts[0])] == [96, 0]

    server.post("/reset_prefix_cache")
    index.read_until(lambda: not index.prefixes)


def test_salted_prompts_stay_private(published):
    server, index, _ = published
    secret, public = list(range(100, 164)), list(range(200, 264))
    complete(server, secret, cache_salt="tenant")
    complete(server, public)
    index.read_until(lambda: index.cached(public) == 64)
    assert sorted(index.prefixes.values()) == [public[:32], public]


def test_missed_messages_are_replayed(published):
    server, index, replay = published
    for prompt in (list(range(first, first + 40)) for first in (100, 200, 300)):
        complete(server, prompt)
        index.read_until(lambda prompt=prompt: index.cached(prompt))
    replay.send_multipart([b"", b"not a number"])
    replay.send_multipart([b"", (1).to_bytes(8, "big")])
    replayed = []
    while (message := replay.recv_multipart()[1:])[1] != END_OF_REPLAY:
        replayed.append(message)
    assert len(replayed) >= 2 and replayed == index.messages[1:]


@pytest.mark.parametrize(
    ("config", "words"),
    [({"endpoint": "nowhere"}, "cannot connect to nowhere"), ({"publisher": "kafka"}, "publisher")],
)
def test_a_bad_config_is_one_line(model, config, words):
    config = json.dumps(config | {"enable_kv_cache_events": True})
    result = run("serve", model, "--port", 0, "--kv-events-config", config)
    last_line = result.stderr.splitlines()[-1]
    assert result.returncode != 0 and "--kv-events-config" in last_line and words in last_line, result.stderr
