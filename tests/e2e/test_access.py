"""Who may use the server: keys, origins and the address that it listens on."""

import httpx
import pytest
from support.apis import request_body
from support.replay import replay

CHAT = "/v1/chat/completions"
HELLO = request_body("chat", "Hi")
KEYED = {"headers": {"authorization": "Bearer first"}}


@pytest.fixture(scope="module")
def server():
    with replay(["Hello."]) as running:
        yield running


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


def test_control_routes_are_off_by_default(server):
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
