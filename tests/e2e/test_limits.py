"""Requests at and past each limit, while a good client keeps asking and must get the same answer."""

import contextlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import tiny
from support.apis import APIS, ROUTES, request_body
from support.replay import replay
from support.server import serve

CHAT, PLAIN = ROUTES["chat"], "/v1/completions"
USER = [{"role": "user", "content": "Hi"}]
CONTEXT = 2048


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.write_checkpoint(folder, "qwen3.5")
    with serve(folder, "--max-model-len", CONTEXT, "--tool-call-parser", "qwen3_coder") as running:
        yield running


def good_answer(server):
    return server.post(CHAT, messages=USER, max_tokens=12, seed=1, logprobs=True)["choices"]


@contextlib.contextmanager
def beside_a_good_client(server):
    alone = good_answer(server)
    done = threading.Event()

    def keep_asking():
        while not done.wait(0.005):
            assert good_answer(server) == alone

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
        client.result()
    assert good_answer(server) == alone


def chat(**fields):
    return {"messages": USER, "max_tokens": 1, "seed": 1, **fields}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters or {}, **fields}}


def nested(depth, wrap=lambda inner: [inner]):
    value = {}
    for _ in range(depth):
        value = wrap(value)
    return value


def chain(links, link):
    """Each definition holds a reference to the next."""
    definitions = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"const": 7}}}


def doubling(links):
    return chain(links, lambda next: {"allOf": [{"anyOf": [next, {"minLength": 1}]}] * 2})


STOPS = [f"{index:1024}" for index in range(256)]
# What is sent just within a limit, what is sent just past it, and what the refusal then says.
LIMITS = {
    "nesting": (lambda over: chat(unknown=nested(126 + over)), "limit of 128"),
    "n": (lambda over: chat(n=1024 + over), "at most 1024"),
    "prompts": (lambda over: {"prompt": ["a"] * (512 + over), "n": 2, "max_tokens": 1}, "1024"),
    "stop strings": (lambda over: chat(stop=STOPS + ["a"] * over), "limit of 256"),
    "a stop string": (lambda over: chat(stop="a" * (1024 + over)), "1024 bytes"),
    "stop tokens": (lambda over: chat(stop_token_ids=[5] * (4096 + over)), "limit of 4096"),
    "choices": (lambda over: chat(guided_choice=[*map(str, range(4096 + over))]), "limit of 4096"),
    "logprobs": (lambda over: chat(logprobs=True, top_logprobs=20 + over), "--max-logprobs"),
    "cache_salt": (lambda over: chat(cache_salt="s" * (1024 + over)), "1024 bytes"),
    "copies": (lambda over: chat(stop=STOPS, n=64 + over), "limit is 16777216"),
    "tools": (
        lambda over: chat(tools=[tool(f"t{n}") for n in range(2048 + over)], truncate_prompt_tokens=9),
        "limit of 2048",
    ),
    "messages": (
        lambda over: chat(messages=USER * (20000 + over), truncate_prompt_tokens=9),
        "limit of 20000",
    ),
    "a pattern": (lambda over: chat(guided_regex="a" * (65536 + over)), "limit of 65536"),
    "a schema's patterns": (
        lambda over: chat(
            guided_json={"anyOf": [{"pattern": "a" * 32768}, {"pattern": "b" * (32768 + over)}]}
        ),
        "limit of 65536",
    ),
    "a schema": (
        lambda over: chat(guided_json={"title": "t" * ((1 << 20) - 12 + over)}),
        "limit of 1048576",
    ),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_limit_is_where_it_is_stated_and_is_named(server, limit):
    body, words = LIMITS[limit]
    route = PLAIN if "prompt" in body(0) else CHAT
    with beside_a_good_client(server):
        within, past = (server.http.post(route, json=body(over)) for over in (0, 1))
    assert within.status_code == 200, within.text
    assert past.status_code == 400 and words in past.json()["error"]["message"], past.text[:300]


COSTLY = {
    "doubling": {"guided_json": doubling(40)},
    "deep schema": {"guided_json": nested(110, lambda inner: {"items": inner})},
    "huge count": {"guided_regex": "((((a{999}){999}){999}){999}){999}b{9999999999}"},
    "deep pattern": {"guided_regex": "(" * 30_000 + "a" + ")" * 30_000},
    "deep GBNF": {"guided_grammar": "root ::= " + "(" * 30_000 + '"a"' + ")" * 30_000},
    "deep Lark": {"guided_grammar": "start: " + "(" * 30_000 + '"a"' + ")" * 30_000},
    "strict doubling": {"tools": [tool("a", doubling(40), strict=True)]},
    "strict chain": {"tools": [tool("a", chain(40, lambda next: next), strict=True)]},
    "strict patterns": {"tools": [tool(name, {"pattern": "a" * 40_000}, strict=True) for name in "ab"]},
}


@pytest.mark.parametrize("case", COSTLY)
def test_a_grammar_that_costs_too_much_is_refused(server, case):
    with beside_a_good_client(server):
        reply = server.http.post(CHAT, json=chat(**COSTLY[case], truncate_prompt_tokens=9))
    assert reply.status_code == 400, reply.text[:300]
    assert [reply.json()["error"]["param"]] == list(COSTLY[case])


def test_a_long_chain_of_references_overflows_no_stack(server):
    with beside_a_good_client(server):
        reply = server.post(PLAIN, prompt="Hi", guided_json=chain(25_000, lambda next: next))
    assert json.loads(reply["choices"][0]["text"]) == 7


@pytest.mark.parametrize(
    "fields", [{"guided_grammar": 'start: ("a"{9999}){9999}'}, {"guided_json": {"$ref": "#"}}], ids=str
)
def test_a_grammar_that_fails_later_ends_the_reply_as_the_clients_fault(server, fields):
    with beside_a_good_client(server):
        reply = server.http.post(PLAIN, json={"prompt": "Hi", **fields})
    assert reply.status_code == 400 and "the grammar cannot go on" in reply.text, reply.text[:300]


def test_tools_that_are_not_strict_are_relaxed_where_they_cost_too_much(server):
    wide = {"properties": {f"key{n}": {} for n in range(3000)}, "allOf": [{"anyOf": [{}, {}]}] * 9}
    tools = [tool("a", doubling(40)), tool("b", {"pattern": r"\w" * 400_000}), tool("c", wide)]
    with beside_a_good_client(server):
        reply = server.post(CHAT, **chat(tools=tools, tool_choice="required", truncate_prompt_tokens=9))
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("api", [*APIS, "completions"])
def test_a_prompt_far_too_long_is_refused_from_its_start(server, api):
    # The second half has several times the tokens of the first, which an estimate from the start misses.
    first, second = "the " * 250_000, "\x01" * 1_000_000
    route, body = (
        (PLAIN, {"prompt": first + second})
        if api == "completions"
        else (ROUTES[api], request_body(api, first + second))
    )
    with beside_a_good_client(server):
        reply = server.http.post(route, json=body)
    said = re.fullmatch(
        rf"prompt is too long: (\d+) tokens > {CONTEXT} maximum", reply.json()["error"]["message"]
    )
    expected = 2000 * server.post("/tokenize", prompt=first[:1000])["count"]
    assert reply.status_code == 400 and int(said[1]) == pytest.approx(expected, rel=0.02)


# It takes seconds for a message that asks for it.
SLOW_TEMPLATE = (
    "{% if messages[0].content == 'slow' %}{% for i in range(99999) %}{% for j in range(99999) %}"
    "{% endfor %}{% endfor %}{% endif %}{{ messages[0].content }}"
)


def send_large(server, content):
    body = json.dumps(chat(messages=[{"role": "user", "content": content}], padding=" " * (2 << 20))).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
    return connection


def test_slow_large_requests_hold_up_no_small_one():
    with replay(["Hello."], "--chat-template", SLOW_TEMPLATE) as server, contextlib.ExitStack() as stack:
        slow = [stack.enter_context(send_large(server, "slow")) for _ in range(8)]
        for _ in range(20):
            assert server.post(CHAT, messages=USER)["choices"][0]["message"]["content"] == "Hello."
        for connection in slow:
            connection.setblocking(False)
            with pytest.raises(BlockingIOError):
                connection.recv(1)


def test_a_request_whose_client_has_left_is_never_started():
    slow_for_a_while = SLOW_TEMPLATE.replace("i in range(99999)", "i in range(100)")
    flags = ["--chat-template", slow_for_a_while, "--enable-log-requests"]
    with replay(["Hello."], *flags) as server, contextlib.ExitStack() as stack:
        waiting = [stack.enter_context(send_large(server, "slow")) for _ in range(4)]
        send_large(server, "withdrawn").close()
        waiting.append(stack.enter_context(send_large(server, "patient")))
        assert all(connection.recv(12) == b"HTTP/1.1 200" for connection in waiting)
        assert "patient" in server.log() and "withdrawn" not in server.log()
