"""The server as an operator meets it: connections, limits, shutdown and metrics."""

import contextlib
import json
import resource
import signal
import socket
import ssl
import subprocess

import httpx
import pytest
from support.apis import APIS, FOLDS, ROUTES, ask, events, request_body
from support.replay import replay
from support.server import ROOT, run, wait_for

CHAT = "/v1/chat/completions"
HELLO = request_body("chat", "Hi")


@pytest.fixture(scope="module")
def server():
    flags = ["--enable-control-routes", "--sse-keep-alive-interval", 0.25, "--max-model-len", "100m"]
    with replay(["Hello."], *flags) as running:
        yield running


def load(server):
    return server.http.get("/load").json()["server_load"]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def raw_request(route, body, *headers):
    content = json.dumps(body)
    return "\r\n".join(
        [f"POST {route} HTTP/1.1", "Host: x", f"Content-Length: {len(content)}", *headers, "", content]
    ).encode()


def read_all(connection):
    return b"".join(iter(lambda: connection.recv(65536), b""))


def test_a_port_in_use_is_one_line(server):
    result = run("serve", "some/model", "--port", server.port, "--log-level", "error")
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "--port" in result.stderr


def test_a_unix_socket_works_again_after_a_kill(tmp_path):
    for _ in range(2):
        transport = httpx.HTTPTransport(uds=str(tmp_path / "socket"), verify=False)
        with replay(["Hello."], "--uds", tmp_path / "socket", client={"transport": transport}) as server:
            assert ask(server, "chat", HELLO, streamed=True).text == "Hello."


def test_tls_with_client_certificates(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    known, unknown = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(certificate, key)
    known.maximum_version = ssl.TLSVersion.TLSv1_2
    cipher = "ECDHE-ECDSA-CHACHA20-POLY1305"
    flags = ["--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-ca-certs", certificate]
    flags += ["--ssl-cert-reqs", 2, "--ssl-ciphers", cipher]
    with replay(
        ["Hello."], *flags, client={"base_url": "https://127.0.0.1:{port}", "verify": known}
    ) as server:
        assert ask(server, "chat", HELLO, streamed=True).text == "Hello."
        with known.wrap_socket(connect(server), server_hostname="127.0.0.1") as secured:
            assert secured.cipher()[0] == cipher
        with pytest.raises(httpx.TransportError):
            httpx.get(f"https://127.0.0.1:{server.port}/health", verify=unknown, trust_env=False)


def test_pipelined_chunked_and_old_style_requests(server):
    with connect(server) as connection:
        connection.sendall(
            raw_request(CHAT, HELLO)
            + b"HEAD / HTTP/1.1\r\n\r\n"
            + raw_request(CHAT, HELLO, "Connection: close")
        )
        replies = read_all(connection)
    assert (replies.count(b"HTTP/1.1 200"), replies.count(b'"Hello."'), replies.count(b"<!doctype")) == (
        3,
        2,
        0,
    )
    pieces = (bytes([byte]) for byte in json.dumps(HELLO).encode())
    assert server.http.post(CHAT, content=pieces).status_code == 200
    with connect(server) as connection:
        connection.sendall(raw_request(CHAT, {**HELLO, "stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0"))
        assert events(read_all(connection).decode().split("\r\n\r\n")[1])[-1] == "[DONE]"


def test_a_client_that_waits_for_100_continue_gets_it(server):
    head, body = raw_request(CHAT, HELLO, "Expect: 100-continue", "Connection: close").split(b"\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(head + b"\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert b'"Hello."' in read_all(connection)


def test_what_is_not_a_known_request_is_refused(server):
    assert (server.http.get("/nowhere").status_code, server.http.get(CHAT).status_code) == (404, 405)
    assert server.http.put("/v1/responses/resp_1").headers["allow"] == "GET, HEAD, DELETE"
    assert server.http.get("/health", headers={"x": "y" * 62000}).status_code == 431
    with connect(server) as connection:
        connection.sendall(b"\x16\x03\x01 nonsense\r\n\r\n")
        assert read_all(connection).startswith(b"HTTP/1.1 400")


def test_limits_on_bodies_connections_queue_and_slow_clients():
    flags = [
        "--max-body-bytes",
        "1k",
        "--max-connections",
        3,
        "--client-timeout",
        2,
        "--max-num-queued-reqs",
        1,
    ]
    with replay(["Hello."], *flags, "--enable-control-routes") as server:
        server.http.post("/pause?mode=keep")
        with connect(server) as waiting, connect(server) as slow:
            waiting.sendall(raw_request(CHAT, HELLO, "Connection: close"))
            slow.sendall(b"GET /health HTTP/1.1\r\n")
            with connect(server) as surplus:
                surplus.sendall(raw_request(CHAT, HELLO))
                assert b"--max-connections" in read_all(surplus)
            wait_for(lambda: load(server) == 1)
            full = server.http.post(CHAT, json=HELLO)
            assert (full.status_code, full.headers["retry-after"], full.json()["error"]["code"]) == (
                429,
                "1",
                "rate_limit_exceeded",
            )
            server.http.post("/resume")
            assert b'"Hello."' in read_all(waiting)
            assert read_all(slow).startswith(b"HTTP/1.1 408")
        large = server.http.post(CHAT, content=b" " * 5_000_000)
        assert large.status_code == 413 and "--max-body-bytes" in large.text


@pytest.mark.parametrize("streamed", [False, True])
def test_a_disconnect_cancels_the_request(server, streamed):
    aborted = server.metric("vllm:request_success_total", "abort")
    server.http.post("/pause?mode=keep")
    with connect(server) as connection:
        connection.sendall(raw_request(CHAT, {**HELLO, "stream": streamed, "n": 3}))
        wait_for(lambda: load(server) == 3)
    wait_for(lambda: load(server) == 0)
    server.http.post("/resume")
    assert server.metric("vllm:request_success_total", "abort") == aborted + 3


def test_a_client_that_does_not_read_pauses_only_its_own_sequence(server):
    counts = [-1.0]

    def has_stopped():
        assert ask(server, "chat", HELLO, streamed=False).text == "Hello."
        counts.append(server.metric("vllm:generation_tokens_total"))
        return counts[-1] - counts[-2] == len("Hello.") + 1

    with connect(server) as connection:
        body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": 10**7}
        connection.sendall(raw_request("/v1/completions", body))
        connection.recv(1)
        wait_for(has_stopped)
        assert load(server) == 1
        stopped_at = counts[-1]
        wait_for(
            lambda: connection.recv(1 << 24) and server.metric("vllm:generation_tokens_total") > stopped_at
        )
    wait_for(lambda: load(server) == 0)


@pytest.mark.parametrize(
    ("api", "sign"), list(zip(APIS, [": keep-alive", "event: ping", "event: keepalive"], strict=True))
)
def test_a_waiting_stream_gets_its_apis_keep_alive(server, api, sign):
    server.http.post("/pause?mode=keep")
    body = {**request_body(api, "Hi"), "stream": True, "stream_options": {"include_usage": True}}
    text = ""
    with server.http.stream("POST", ROUTES[api], json=body) as reply:
        for piece in reply.iter_text():
            text += piece
            if sign in piece:
                server.http.post("/resume")
    assert sign in text and FOLDS[api](events(text))["usage"]


def test_a_thousand_open_streams_hold(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server.http.post("/pause?mode=keep")
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(1000)]
        for connection in connections:
            connection.sendall(raw_request(CHAT, {**HELLO, "stream": True}, "Connection: close"))
        wait_for(lambda: load(server) == 1000)
        server.http.post("/resume")
        assert all(b"data: [DONE]" in read_all(connection) for connection in connections)


def test_pause_aborts_open_requests_and_turns_new_ones_away(server):
    server.http.post("/pause?mode=keep")
    with server.http.stream("POST", CHAT, json={**HELLO, "stream": True}) as reply:
        assert server.http.post("/sleep").status_code == 200
        assert events(reply.read().decode())[-2]["choices"][0]["finish_reason"] == "abort"
    assert server.http.get("/is_paused").json() == {"is_paused": True}
    assert server.http.post(CHAT, json=HELLO).status_code == 503
    server.http.post("/wake_up")
    assert server.http.get("/is_sleeping").json() == {"is_sleeping": False}
    assert server.http.post(CHAT, json=HELLO).status_code == 200


def test_sigterm_lets_open_requests_finish():
    tokens = 100_000  # more than the socket's buffers hold
    with replay(["Hello."], "--max-model-len", "1m") as server:
        body = {"prompt": "Hi", "stream": True, "ignore_eos": True, "max_tokens": tokens}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.http.get("/health").status_code == 503)
            assert server.http.post(CHAT, json=HELLO).status_code == 503
            assert reply.read().count(b"data: ") == tokens + 2
        assert server.process.wait(60) == 0


def test_the_shutdown_timeout_bounds_that_wait():
    with replay(["Hello."], "--shutdown-timeout", 0.1, "--enable-control-routes") as server:
        server.http.post("/pause?mode=keep")
        server.post("/v1/responses", input="Hi", background=True)
        with (
            contextlib.suppress(httpx.TransportError),
            server.http.stream("POST", CHAT, json={**HELLO, "stream": True}),
        ):
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(20) == 0
        assert "2 sequences were cut off" in server.log()


def test_a_body_is_recorded_once_for_all_its_choices(tmp_path):
    with replay(["Hello."], "--record", tmp_path / "record.jsonl") as server:
        server.post(CHAT, **HELLO, n=3)
    first, *others = map(json.loads, (tmp_path / "record.jsonl").read_text().splitlines())
    assert first["body"]["n"] == 3 and [line["body"] for line in others] == [None, None]


def test_metrics_count_tokens_and_requests_and_are_all_documented():
    with replay(["Hello."]) as server:
        server.post("/v1/completions", prompt="abc", n=2, max_tokens=4)
        assert (server.metric("vllm:prompt_tokens_total"), server.metric("vllm:generation_tokens_total")) == (
            6,
            8,
        )
        assert server.metric("vllm:request_success_total", 'finished_reason="length"') == 2
        assert server.metric("vllm:time_to_first_token_seconds_count") == 2
        assert server.metric("vllm:inter_token_latency_seconds_count") == 6
        assert server.metric("vllm:request_generation_tokens_sum", 'model_name="local-model"') == 8
        lines = server.http.get("/metrics").text.splitlines()
    page = (ROOT / "docs" / "metrics.md").read_text()
    assert [
        name for line in lines if line.startswith("# TYPE") and f"`{(name := line.split()[2])}`" not in page
    ] == []


def test_every_route_is_documented(server):
    page = (ROOT / "docs" / "api.md").read_text()
    assert [path for path in server.http.get("/openapi.json").json()["paths"] if f"{path}`" not in page] == []
