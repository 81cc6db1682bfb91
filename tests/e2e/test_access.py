"""Who may use the server: keys, origins and the address that it listens on."""

import httpx
import pytest
from support.apis import APIS, ROUTES, request_body
from support.replay import replay
from support.server import run, serve
from support.tiny import PASSAGE, write_checkpoint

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


def test_no_spelling_of_a_path_or_header_gets_past_the_key():
    spellings = ["/v1/models/", "//v1/models", "/root/v1/models", "/health/../v1/models", "/v1/%6dodels"]
    spellings += ["/v1/models?/health", "/v1/models/health", "/v1/models#/health"]
    with replay(["Hello."], "--api-key", "first", "--root-path", "/root", client=KEYED) as server:
        for target in spellings:
            for host in ("localhost", "localhost/health?"):
                headers = {"authorization": "Bearer wrong-key", "host": host, "x-forwarded-prefix": "/health"}
                reply = server.http.get("/", headers=headers, extensions={"target": target.encode()})
                assert reply.status_code in (401, 404) and "error" in reply.json(), target
                assert "wrong-key" not in reply.text and "first" not in reply.text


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


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "llama")
    return folder


PROMPTS = {ROUTES[api]: request_body(api, PASSAGE[:400], limit=1) for api in APIS} | {
    "/v1/completions": {"prompt": PASSAGE[400:800], "max_tokens": 1},
    "/invocations": {"prompt": PASSAGE[800:1200], "max_tokens": 1},
    "/inference/v1/generate": {"token_ids": list(range(20, 200)), "sampling_params": {"max_tokens": 1}},
}


def hits(server, route, body, headers):
    before = server.metric("vllm:prefix_cache_hits_total")
    reply = server.http.post(route, json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return server.metric("vllm:prefix_cache_hits_total") > before


def test_keys_share_the_prefix_cache_and_cache_salt_isolates_it_on_every_api(model):
    second = {"authorization": "Bearer second"}
    with serve(model, "--api-key", "first", "second", client=KEYED) as server:
        for route, body in PROMPTS.items():
            mine, other = body | {"cache_salt": route}, body | {"cache_salt": route + "!"}
            found = [hits(server, route, *asked) for asked in [(mine, {}), (mine, second), (other, {})]]
            assert found == [False, True, False], route


def test_each_key_may_have_its_own_cache(model):
    second = {"authorization": "Bearer second"}
    first_again = {"authorization": "Bearer wrong", "x-api-key": "first"}
    flags = ["--api-key", "first", "second", "--prefix-cache-per-api-key", "--enable-control-routes"]
    with serve(model, *flags, client=KEYED) as server:
        for route, body in PROMPTS.items():
            server.http.post("/reset_prefix_cache").raise_for_status()
            found = [hits(server, route, body, headers) for headers in ({}, second, first_again, second)]
            assert found == [False, False, True, True], route
            assert not hits(server, route, body | {"cache_salt": "mine"}, {}), route
        for route in ROUTES.values():
            assert "cache_salt" not in server.post(route + "/render", **PROMPTS[route])
    result = run("serve", model, "--port", 0, "--prefix-cache-per-api-key")
    assert result.returncode == 2 and "needs --api-key" in result.stderr


def test_embeddings_are_kept_apart_by_key_and_by_salt(model):
    flags = ["--runner", "pooling", "--api-key", "first", "second", "--prefix-cache-per-api-key"]
    body, second = {"input": PASSAGE[:400]}, {"authorization": "Bearer second"}
    with serve(model, *flags, client=KEYED) as server:
        asks = [(body, {}), (body, {}), (body, second), (body | {"cache_salt": "mine"}, {})]
        assert [hits(server, "/v1/embeddings", *asked) for asked in asks] == [False, True, False, False]
