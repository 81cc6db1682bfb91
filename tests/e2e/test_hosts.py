"""Ranks, prefill and decode servers, Valkey and the real vllm-router, each on a host of its own."""

import contextlib
import itertools
import random
import re
import shlex
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.apis import APIS, ROUTES, request_body
from support.kv_transfer import (
    BLOCK,
    FLAGS,
    complete,
    completion,
    computed_tokens,
    transfer_config,
    valkey_program,
)
from support.network import SUBNET, private_network
from support.server import ROOT, SLUICE, serve, wait_for
from support.tiny import PASSAGE, write_checkpoint

CLIENTS = 3


@pytest.fixture
def network():
    with private_network() as made:
        yield made


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_checkpoint(folder, "qwen3.5")
    return folder


@pytest.fixture(scope="module")
def lone(model):
    with serve(model, *FLAGS) as server:
        yield server


def start_router(network, *flags):
    router = network.start_http(network.add_host(), ROOT / "deploy/router", *flags)
    wait_for(router.is_ready, 120)
    router.model = "tiny"
    return router


def disaggregate(network, model, prefill_count):
    prefills = []
    for _ in range(prefill_count):
        host = network.add_host()
        config = transfer_config("NixlConnector", "kv_producer")
        env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": host.address}
        prefills.append(network.serve(host, model, *FLAGS, *config, "--enable-control-routes", env=env))
    config = transfer_config("NixlConnector", "kv_consumer", peers=[SUBNET])
    decode = network.serve(network.add_host(), model, *FLAGS, *config)
    flags = ["--vllm-pd-disaggregation", "--policy", "round_robin", "--decode", decode.url]
    for prefill in prefills:
        flags += ["--prefill", prefill.url]
    return start_router(network, *flags), prefills, decode


@contextlib.contextmanager
def load(router):
    """Clients that send one new prompt after another. Gives each request with its reply."""
    ended, seeds, stop = [], itertools.count(1000), threading.Event()

    def client():
        while not stop.is_set():
            request = completion(next(seeds), 80, model="tiny", max_tokens=2)
            ended.append((request, router.http.post("/v1/completions", json=request)))

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(client) for _ in range(CLIENTS)]
        try:
            wait_for(lambda: len(ended) >= 2 * CLIENTS)
            yield ended
            count = len(ended)
            wait_for(lambda: sum(reply.is_success for _, reply in ended[count:]) >= 4 * CLIENTS)
        finally:
            stop.set()
    for finished in clients:
        finished.result()


def test_two_ranks_on_two_hosts_serve_one_model(network, model):
    first, second = network.add_host(), network.add_host()
    # In place of ssh.
    agent = network.folder / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(second.enter).replace(" --user", "")} sh -c "$*"\n')
    agent.chmod(0o755)
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", 2]
    mpirun += ["--host", f"{first.address},{second.address}", "--mca", "plm_rsh_agent", agent]
    mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "--mca", "mpi_yield_when_idle", 1]
    flags = [*FLAGS, "--dtype", "float32"]
    team = network.start_http(first, *mpirun, SLUICE, "serve", model, *flags, "-tp", 2)
    try:
        team.wait_until_ready()
        sent = [*second.enter, "cat", "/sys/class/net/eth0/statistics/tx_bytes"]
        before = int(subprocess.check_output(sent))
        request = completion(1, temperature=0)
        with serve(model, *flags) as alone:
            found, expected = (complete(server, request)[0] for server in (team, alone))
        assert found["tokens"] == expected["tokens"]
        assert found["token_logprobs"] == pytest.approx(expected["token_logprobs"], abs=1e-3)
        # Its share of each token's hidden state has crossed the wire.
        assert int(subprocess.check_output(sent)) - before > 200 * 4 * 64
    finally:
        team.process.terminate()
        team.process.wait(60)


def check_disaggregated(router, decode, lone):
    for length in (200, 4 * BLOCK, 4 * BLOCK + 1, 1100):
        request = completion(length, length)
        before = computed_tokens(decode)
        assert complete(router, request)[0] == complete(lone, request)[0]
        assert 0 < computed_tokens(decode) - before <= BLOCK
    for api in APIS:
        words = " ".join(random.Random(api).choices(PASSAGE.split(), k=100))
        body = request_body(api, words, limit=6) | {"temperature": 0, "stream": api == "chat"}
        before = computed_tokens(decode)
        reply = router.http.post(ROUTES[api], json=body | {"model": "tiny"})
        assert reply.status_code == 200, reply.text
        assert 0 < computed_tokens(decode) - before <= BLOCK


def test_a_decode_server_gives_a_lone_servers_bits_and_outlives_a_prefill_server(network, model, lone):
    router, (victim, _), decode = disaggregate(network, model, 2)
    check_disaggregated(router, decode, lone)

    with load(router) as ended:
        victim.post("/pause?mode=keep")
        wait_for(lambda: victim.http.get("/load").json()["server_load"] > 0)
        victim.process.kill()
        victim.process.wait()
        # Every other request goes to it, until the router's health check has noticed.
        count = len(ended)
        wait_for(lambda: [reply.is_success for _, reply in ended[count:][-12:]] == [True] * 12)
    # The router does not repeat a prefill that has failed, and says 500 for the client to do so.
    for request, reply in ended:
        if not reply.is_success:
            assert reply.status_code == 500 and victim.url in reply.text, reply.text
            reply = router.http.post("/v1/completions", json=request)
        assert reply.json()["choices"][0]["logprobs"] == complete(lone, request)[0]
    assert not re.search(r"POST \S+ [45]\d\d$", decode.log(), re.M)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", "gemma4-e2b", "gpt-oss", "qwen3-moe"])
def test_other_kinds_of_layer_are_transferred_too(network, tmp_path, variant):
    write_checkpoint(tmp_path, variant)
    router, _, decode = disaggregate(network, tmp_path, 1)
    with serve(tmp_path, *FLAGS) as lone:
        check_disaggregated(router, decode, lone)


def test_replicas_share_prefixes_through_valkey_and_outlive_it(network, model, lone):
    store = network.add_host()
    command = [
        valkey_program("valkey-server"),
        "--bind",
        store.address,
        "--protected-mode",
        "no",
        "--save",
        "",
    ]
    log = network.folder / "valkey.log"
    valkey = network.run(store.enter, *command, "--dir", network.folder, log=log)
    wait_for(lambda: "Ready to accept" in log.read_text())
    config = transfer_config("ValkeyConnector", valkey_url=f"valkey://{store.address}")
    first, second = (network.serve(network.add_host(), model, *FLAGS, *config) for _ in range(2))
    seeds = itertools.count()

    # Blocks are saved in the background, so the second replica may ask too early.
    def is_shared():
        request = completion(next(seeds))
        complete(first, request)
        expected = complete(lone, request)[0]
        found, computed = complete(second, request)
        assert found == expected
        return computed <= BLOCK

    wait_for(is_shared)
    router = start_router(network, "--policy", "round_robin", "--worker-urls", first.url, second.url)
    with load(router) as ended:
        valkey.kill()
        valkey.wait()
    for request, reply in ended:
        assert reply.status_code == 200, reply.text
        assert reply.json()["choices"][0]["logprobs"] == complete(lone, request)[0]
    assert "cannot read KV blocks from Valkey" in first.log()

    network.run(store.enter, *command, "--dir", network.folder, log=log)
    wait_for(is_shared)
