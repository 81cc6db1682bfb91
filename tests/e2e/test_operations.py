"""The server as an operator meets it: access, connections, shutdown, metrics, record and replay."""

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
from support.replay import replay, replay_arguments
from support.server import ROOT, run, serve, wait_for

CHAT = "/v1/chat/completions"
HELLO = request_body("chat", "Hi")
KEYED = {"headers": {"authorization": "Bearer first"}}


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


def test_a_key_guards_every_route_but_the_public_ones():
    public = {"/", "/health", "/ping", "/version", "/metrics", "/load", "/docs", "/redoc", "/openapi.json"}
    with replay(
        ["Hello."], "--api-key", "first", "second", "--enable-control-routes", client=KEYED
    ) as server:
        stranger = httpx.Client(base_url=server.url, trust_env=False, verify=False)
        paths = stranger.get("/openapi.json").json()["paths"]
        assert {"/tokenize", "/invocations", "/pause"} < set(paths)
        for path, methods in paths.items():
            for method in methods:
                for headers in ({}, {"authorization": "Bearer firs"}, {"x-api-key": ""}):
                    status = stranger.request(method, path, headers=headers).status_code
                    assert status == (200 if path in public else 401), path
        for headers in ({"x-api-key": "second"}, {"authorization": "bearer first"}):
            assert stranger.post(CHAT, json=HELLO, headers=headers).status_code == 200
        assert stranger.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert "second" not in server.log()


def test_the_key_may_come_from_the_environment_and_may_cover_metrics():
    with replay(["Hello."], "--metrics-need-api-key", env={"VLLM_API_KEY": "first"}, client=KEYED) as server:
        assert server.http.get("/metrics").status_code == 200
        assert server.http.get("/metrics", headers={"authorization": ""}).status_code == 401


def test_control_routes_are_off_by_default():
    with replay(["Hello."]) as server:
        assert server.http.post("/pause").status_code == 404


def test_a_page_from_another_origin_cannot_use_a_keyless_server(server):
    def status(origin, **headers):
        return server.http.post(CHAT, json=HELLO, headers={"origin": origin, **headers}).status_code

    assert status(server.url) == 200
    assert status("https://example.com") == status("null") == status("http://127.0.0.1:1") == 403
    assert status("http://rebound.example:80", host="rebound.example:80") == 403


def test_an_allowed_origin_gets_cors_headers():
    flags = ["--allowed-origins", '["https://a.example"]', "--allow-credentials"]
    with replay(
        ["Hello."], *flags, "--allowed-methods", '["POST"]', "--allowed-headers", "x-one", "x-two"
    ) as server:
        asks = {"origin": "https://a.example", "access-control-request-method": "POST"}
        allowed = server.http.options(CHAT, headers=asks).headers
        assert [
            allowed[f"access-control-allow-{name}"] for name in ("methods", "headers", "credentials")
        ] == ["POST", "x-one, x-two", "true"]
        reply = server.http.post(CHAT, json=HELLO, headers={"origin": "https://a.example"})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, "https://a.example")
        assert server.http.options(CHAT, headers={**asks, "origin": "https://b.example"}).status_code == 403


def test_it_listens_on_loopback_and_warns_when_exposed_without_a_key(server):
    assert f"http://127.0.0.1:{server.port}" in server.log() and "--api-key" not in server.log()
    with replay(["Hello."], "--host", "0.0.0.0") as exposed:
        assert "open to the network with no --api-key" in exposed.log()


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
def test_a_waiting_stream_gets_the_keep_alive_that_its_clients_count(server, api, sign):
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


def test_a_recording_replays_as_it_was(tmp_path):
    record = tmp_path / "record.jsonl"
    bodies = [request_body("chat", "One\n"), request_body("chat", "Two", limit=4)]
    with replay(["<think>Hm.</think>First 🌊", "Second"], "--record", record) as server:
        turns = [ask(server, "chat", body, streamed=False) for body in bodies]
        lines = [json.loads(line) for line in record.read_text().splitlines()]
    assert [(line["version"], line["path"], line["finish"]) for line in lines] == [
        (1, CHAT, "stop"),
        (1, CHAT, "length"),
    ]
    assert lines[0]["body"]["messages"] == bodies[0]["messages"]
    with serve(*replay_arguments(tmp_path, ["unused"]), "--replay", record) as server:
        assert [ask(server, "chat", HELLO, streamed=True) for _ in range(4)] == turns * 2


def test_a_line_with_match_answers_only_prompts_that_hold_it():
    with replay([{"match": "pear", "raw": "P"}, "any"]) as server:
        texts = [
            server.post("/v1/completions", prompt=prompt)["choices"][0]["text"]
            for prompt in ["fig", "fig", "a pear"]
        ]
    assert texts == ["any", "any", "P"]


def test_a_script_as_editors_save_it_reads_like_a_clean_one(tmp_path):
    arguments = replay_arguments(tmp_path, [])
    (tmp_path / "script.jsonl").write_bytes(b'\xef\xbb\xbf{"raw": "A"}\r\n\r\n{"raw": "B"}')
    with serve(*arguments) as server:
        assert [choice["text"] for choice in server.post("/v1/completions", prompt="x", n=2)["choices"]] == [
            "A",
            "B",
        ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ('{"raw": "A"}\n{"raw"', "line 2"),
        ('{"text": "A"}', 'no "raw"'),
        ('{"version": 2, "raw": ""}', "version 2"),
    ],
)
def test_a_broken_script_is_refused_by_line(tmp_path, text, words):
    arguments = replay_arguments(tmp_path, [])
    (tmp_path / "script.jsonl").write_text(text)
    result = run("serve", *arguments, "--port", 0)
    assert result.returncode == 1 and words in result.stderr.splitlines()[-1]
