"""Several engines behind one port, and changing their number."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zmq
from support.emulator import LIBRARY, needs_emulator
from support.kv_transfer import BLOCK, FLAGS, complete, completion
from support.server import run, serve, wait_for
from support.tiny import PASSAGE, write_checkpoint
from test_cache_events import TOPIC, Index

CONTROL = "--enable-control-routes"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen3.5")
    return folder


@pytest.fixture(scope="module")
def pair(model):
    with serve(model, *FLAGS, "-dp", 2, CONTROL) as server:
        yield server


def engines(server, key):
    return [engine[key] for engine in server.post("/is_scaling_elastic_ep")["engines"]]


def gains(server, action):
    """How many sequences each engine got."""
    before = engines(server, "total_sequences")
    action()
    return [now - then for now, then in zip(engines(server, "total_sequences"), before, strict=True)]


def on_engine(server, rank, request):
    reply = server.http.post("/v1/completions", json=request, headers={"X-data-parallel-rank": str(rank)})
    return reply.raise_for_status().json()["choices"][0]["logprobs"]


def words(seed, count):
    return " ".join(random.Random(seed).choices(PASSAGE.split(), k=count))


def test_conversations_with_one_system_prompt_spread_out_and_then_stay(pair):
    system = {"role": "system", "content": words("system", 150)}
    # Agents start their first message alike too.
    chats = [[system, {"role": "user", "content": words("start", 40) + words(seed, 5)}] for seed in range(6)]
    lengths = [0] * len(chats)

    def take_turn(number):
        reply = pair.post("/v1/chat/completions", messages=chats[number], max_tokens=2)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] > lengths[number] - BLOCK
        lengths[number] = reply["usage"]["prompt_tokens"]
        chats[number] += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": words(0, 30)}]
        wait_for(lambda: engines(pair, "open_sequences") == [0, 0])

    homes = [gains(pair, lambda number=number: take_turn(number)) for number in range(6)]
    assert sorted(homes) == [[0, 1]] * 3 + [[1, 0]] * 3
    for number in random.Random(1).choices(range(6), k=12):
        assert gains(pair, lambda number=number: take_turn(number)) == homes[number]


def test_a_busy_engine_passes_its_prefix_on_and_a_pause_stops_all(pair):
    pair.post("/pause?mode=keep")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(pair.post, "/v1/completions", **completion(1), n=12)
        wait_for(lambda: sum(engines(pair, "open_sequences")) == 12)
        assert sorted(engines(pair, "open_sequences")) == [4, 8]
        wait_for(lambda: pair.metric("vllm:num_requests_waiting") == 12)
        pair.post("/resume")
        assert len(reply.result()["choices"]) == 12


def test_each_engine_gives_a_lone_servers_bits(pair, model):
    request = completion(2)
    with serve(model, *FLAGS) as lone:
        expected = complete(lone, request)[0]
    for rank in range(2):
        replies = []
        assert (
            gains(pair, lambda rank=rank, into=replies: into.append(on_engine(pair, rank, request)))[rank]
            == 1
        )
        assert replies == [expected]
    refusal = pair.http.post("/v1/completions", json=request, headers={"X-data-parallel-rank": "-1"})
    assert refusal.status_code == 400 and "X-data-parallel-rank" in refusal.text
    refusal = pair.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 1})
    assert refusal.status_code == 400 and "--enable-elastic-ep" in refusal.text


def test_scaling_under_load_loses_no_request(model):
    requests = [completion(seed, 40, max_tokens=24) for seed in range(4)]
    with serve(model, *FLAGS, "--enable-elastic-ep") as server:
        expected = [complete(server, request)[0] for request in requests]
        stop = threading.Event()

        def client(number):
            count = 0
            while not stop.is_set():
                count += 1
                salted = requests[number] | {"cache_salt": f"{number} {count}"}
                assert complete(server, salted)[0] == expected[number]
            return count

        with ThreadPoolExecutor(len(requests)) as pool:
            clients = [pool.submit(client, number) for number in range(len(requests))]
            try:
                for size in (3, 2, 1):
                    reply = server.post("/scale_elastic_ep", new_data_parallel_size=size)
                    assert reply == {"message": f"Scaled to {size} data parallel engines"}
                    assert len(engines(server, "placement")) == size
                    wait_for(lambda: min(engines(server, "total_sequences")) > 0)
            finally:
                stop.set()
        total = sum(client.result() + 1 for client in clients)
        # The counters of the engines that are gone still count.
        assert server.metric("vllm:prefix_cache_queries_total") == 40 * total
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_fixed_shares_keep_their_caches_and_a_leaving_engine_finishes_its_work(model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    flags = [*FLAGS, CONTROL, "-dp", 2, "--enable-elastic-ep", "--elastic-ep-max-dp-size", 2]
    with serve(copy, *flags) as server, ThreadPoolExecutor(1) as pool:
        expected = on_engine(server, 0, completion(3))
        server.post("/pause?mode=keep&clear_cache=false")
        held = pool.submit(on_engine, server, 1, completion(3))
        wait_for(lambda: engines(server, "open_sequences") == [0, 1])
        server.post("/scale_elastic_ep", new_data_parallel_size=1, drain_timeout=1)
        server.post("/resume")
        assert held.result() == expected
        assert complete(server, completion(3)) == (expected, 1)

        for size in (0, 3, "many", None):
            refusal = server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": size})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "new_data_parallel_size")
        Path(shutil.copy(copy / "model.safetensors", tmp_path / "new")).replace(copy / "model.safetensors")
        assert server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": 2}).status_code == 500
        assert "files have changed" in server.log()
        assert complete(server, completion(3)) == (expected, 1)


def test_cache_events_tell_of_what_any_engine_holds(tmp_path):
    write_checkpoint(tmp_path, "llama")
    events = {"enable_kv_cache_events": True, "topic": TOPIC.decode()}
    flags = [*FLAGS, CONTROL, "-dp", 2, "--enable-elastic-ep", "--elastic-ep-max-dp-size", 2]
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(TOPIC)
        socket.rcvtimeo = 60_000
        events["endpoint"] = f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"
        with serve(tmp_path, *flags, "--kv-events-config", json.dumps(events)) as server:
            index = Index(socket)
            socket.poll(200)  # a socket sends its subscriptions only while it is in use
            both, second = completion(4), completion(5)
            for rank, request in [(0, both), (1, both), (1, second)]:
                on_engine(server, rank, request)
            index.read_until(lambda: index.cached(second["prompt"]) == 192)
            server.post("/scale_elastic_ep", new_data_parallel_size=1)
            index.read_until(lambda: index.cached(second["prompt"]) == 0)
            assert index.cached(both["prompt"]) == 192


def test_the_plan_counts_every_engine(model):
    def host(*flags):
        plan = run("plan", model, "--json", "--threads", 1, "--language-model-only", *flags)
        return json.loads(plan.stdout)["devices"][-1]

    assert host("-dp", 3)["weight_bytes"] == 3 * host()["weight_bytes"]


def test_fewer_engines_start_if_memory_is_short(model):
    flags = ["--threads", 1, "--language-model-only", "--max-model-len", 256]
    available = json.loads(run("plan", model, "--json", *flags).stdout)["devices"][-1]["available_bytes"]
    # An engine is planned with at least 256 MiB, so this is for about four.
    share = min(1, 1100 * 2**20 / available)
    with serve(model, *flags, "-dp", 16, "--gpu-memory-utilization", share) as server:
        count = len(engines(server, "total_sequences"))
        assert 1 < count < 16
        assert f"it is lowered from 16 to {count}, because there is too little memory" in server.log()


@needs_emulator
def test_each_engine_has_a_card_of_its_own(tmp_path):
    write_checkpoint(tmp_path, "llama")
    env = {"LD_LIBRARY_PATH": str(LIBRARY.parent), "SLUICE_EMULATED_GPUS": "2x8GiB"}
    flags = [*FLAGS, "--device", "cuda", "--kv-cache-memory-bytes", "8M", "-dp", 4]
    with serve(tmp_path, *flags, env=env | {"XDG_CACHE_HOME": str(tmp_path)}) as server:
        assert "there are 2 engines rather than 4" in server.log()
        assert engines(server, "placement") == ["cuda:0", "cuda:1"]
        request = completion(6, 5, max_tokens=2)
        assert on_engine(server, 0, request) == on_engine(server, 1, request)
