"""A large reply, an unread log, a container's PID 1 and a read-only home hold nothing up."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import pytest
from support import tiny
from support.apis import ROUTES, request_body
from support.replay import replay, replay_arguments
from support.server import SLUICE, free_port, serve, wait_for

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny.write_checkpoint(folder, "llama")
    return folder


def peak_bytes(server):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


def test_a_large_reply_takes_less_than_twice_its_size(model):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 40, "max_tokens": 250, "ignore_eos": True}
    with serve(model, "--threads", 1, "--no-enable-prefix-caching") as server:
        server.post(CHAT, **body)
        before = peak_bytes(server)
        reply = server.http.post(CHAT, json=body | {"logprobs": True, "top_logprobs": 20})
        assert peak_bytes(server) - before < 2 * len(reply.content)
    assert int(reply.headers["content-length"]) == len(reply.content) > 10_000_000
    assert [len(choice["logprobs"]["content"]) for choice in reply.json()["choices"]] == [250] * 40


@pytest.mark.slow
def test_80_choices_of_2000_tokens_stay_within_twice_their_size_and_health_is_answered(model):
    body = {"messages": [{"role": "user", "content": "Hi"}], "n": 80, "max_tokens": 2000, "ignore_eos": True}
    flags = [
        "--threads",
        1,
        "--no-enable-prefix-caching",
        "--allow-long-max-model-len",
        "--max-model-len",
        2100,
    ]
    with serve(model, *flags) as server, ThreadPoolExecutor() as pool:
        server.post(CHAT, **body)
        before = peak_bytes(server)
        pending = pool.submit(server.http.post, CHAT, json=body | {"logprobs": True, "top_logprobs": 20})
        waits = []
        while not wait([pending], timeout=0.1).done:
            waits.append(server.http.get("/health").raise_for_status().elapsed.total_seconds())
        reply = pending.result()
        grown = peak_bytes(server) - before
    print(f"{len(reply.content)} bytes of reply took {grown}, and /health at most {max(waits):.2f} s")
    assert grown < 2 * len(reply.content) and max(waits) < 4
    assert reply.content.count(b'"top_logprobs"') == 80 * 2000 and len(reply.content) > 150_000_000


def test_one_text_to_embed_does_not_wait_for_another_clients_thousand(model):
    inputs = [[20 + index % 400, 20 + index // 400] * 500 for index in range(1000)]
    body = json.dumps({"input": inputs}).encode()
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n"
    with (
        serve(model, "--convert", "embed", "--threads", 1, "--max-num-seqs", 8) as server,
        socket.create_connection(("127.0.0.1", server.port)) as other,
    ):
        other.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
        wait_for(lambda: server.metric("vllm:num_requests_waiting") > 500)
        server.post("/v1/embeddings", input="word")
        assert server.metric("vllm:num_requests_waiting") > 0


def test_an_unread_log_drops_lines_and_counts_them(tmp_path):
    port = free_port()
    command = [
        SLUICE,
        "serve",
        *replay_arguments(tmp_path, ["Hello."]),
        "--port",
        port,
        "--enable-log-requests",
    ]
    with (
        subprocess.Popen(
            [str(part) for part in command],
            stderr=subprocess.PIPE,
            env=os.environ | {"XDG_STATE_HOME": str(tmp_path)},
        ) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        deadline = threading.Timer(120, process.kill)
        deadline.start()
        try:
            next(line for line in process.stderr if b"ready in" in line)
            for _ in range(40):
                body = {"prompt": "x" * 100_000, "max_tokens": 1}
                assert client.post("/v1/completions", json=body).status_code == 200
            assert client.get("/health").status_code == 200
            counted = client.get("/metrics").text.split("\nsluice:log_lines_dropped_total ")[1].split()[0]
            report = next(line for line in process.stderr if b"log lines were dropped" in line)
            assert int(counted) == int(report.split()[0])
            assert int(report.split()[0]) >= 15
        finally:
            deadline.cancel()
            process.kill()


def test_sigterm_ends_pid_1_while_it_loads(tmp_path):
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--kill-child"]
    if subprocess.run([*namespace, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine allows no PID namespace")
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        places = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
        env = places | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "PATH": os.environ["PATH"]}
        with subprocess.Popen([*namespace, SLUICE, "serve", "some/model", "--port", "0"], env=env) as parent:
            try:
                with hub.accept()[0]:
                    child = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text()
                    os.kill(int(child), signal.SIGTERM)
                    assert parent.wait(20) == 128 + signal.SIGTERM
            finally:
                parent.kill()


def test_an_unwritable_home_is_named_and_responses_still_chain(tmp_path):
    (tmp_path / "file").touch()
    with replay(["Hello."], env={"XDG_STATE_HOME": str(tmp_path / "file" / "state")}) as server:
        assert "kept in memory" in server.log() and "--response-store" in server.log()
        first = server.post("/v1/responses", input="Hi")
        second = server.post("/v1/responses", input="Again", previous_response_id=first["id"])
        assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"]


def test_requests_that_are_cut_off_at_shutdown_get_errors():
    with (
        replay(["Hello."], "--shutdown-timeout", 0.1, "--enable-control-routes") as server,
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor() as pool,
    ):
        server.http.post("/pause?mode=keep")
        streams = {
            api: stack.enter_context(
                server.http.stream("POST", ROUTES[api], json=request_body(api, "Hi") | {"stream": True})
            )
            for api in ("chat", "messages", "responses")
        }
        whole = pool.submit(server.http.post, CHAT, json=request_body("chat", "Hi"))
        wait_for(lambda: server.http.get("/load").json()["server_load"] == 4)
        server.process.send_signal(signal.SIGTERM)
        last = {
            api: [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")][-1]
            for api, reply in streams.items()
        }
        assert whole.result().status_code == 503
        assert server.process.wait(20) == 0
    assert (last["messages"]["type"], last["responses"]["type"]) == ("error", "response.failed")
    for event in (last["chat"], last["messages"], last["responses"]["response"], whole.result().json()):
        assert event["error"]["message"] == "the server is shutting down"


def test_sleep_leaves_the_disk_cache_alone(model, tmp_path):
    with serve(model, "--threads", 1, "--kv-cache-dir", tmp_path, "--enable-control-routes") as server:
        body = {"prompt": list(range(20, 117)), "max_tokens": 1}
        server.post("/v1/completions", **body)
        wait_for(lambda: len(list(tmp_path.glob("*.kv"))) == 4)
        for route in ("/sleep", "/wake_up"):
            assert server.http.post(route).status_code == 200
        assert server.post("/v1/completions", **body)["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
