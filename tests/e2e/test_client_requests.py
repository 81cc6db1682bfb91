"""Requests in the shapes that Claude Code, Codex and OpenCode send, under each core model's own template."""

import json
import random
from pathlib import Path

import pytest
from support.apis import FOLDS, ROUTES, events, prompt_text
from support.replay import DIALECTS, answer_text, replay

CASES = sorted((Path(__file__).parent / "cases" / "requests").glob("*.json"))


@pytest.fixture(scope="module", params=DIALECTS)
def server(request):
    answer = answer_text(request.param, '{"a": "b"}')
    with replay([answer], dialect=request.param, published=True) as running:
        assert running.http.get("/tokenizer_info").json()["dialect"] == request.param
        yield running


def load(case):
    request = json.loads(case.read_text())
    return request["path"].split("?")[0].removesuffix("/count_tokens"), request["body"]


def said(value):
    """The text of every message and result in a part of a request, in order, and the name of each call."""
    if isinstance(value, str):
        return [] if value.startswith("x-anthropic-billing-header") else value.strip().splitlines()
    if isinstance(value, list):
        return [text for item in value for text in said(item)]
    if not isinstance(value, dict) or value.get("type") in ("reasoning", "additional_tools"):
        return []
    keys = ["text", "content", "output", "tool_calls", "function", "name", "tool_name"]
    return [text for key in keys for text in said(value.get(key))]


def tool_names(tools):
    for tool in tools:
        if tool.get("type") == "namespace":
            yield from tool_names(tool["tools"])
        elif tool.get("defer_loading") is None and not tool.get("type", "").startswith("web_search"):
            yield tool.get("function", tool).get("name", tool.get("type"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_the_request_is_answered(server, case):
    request = json.loads(case.read_text())
    reply = server.http.post(request["path"], headers=request["headers"], json=request["body"])
    assert reply.status_code == 200, reply.text
    if request["body"].get("stream"):
        (api,) = (api for api, route in ROUTES.items() if route == load(case)[0])
        assert FOLDS[api](events(reply.text))["usage"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_its_messages_tools_and_results_reach_the_prompt_in_order(server, case):
    route, body = load(case)
    prompt = prompt_text(server, route, **body)
    items = body.get("messages", body.get("input"))
    position = 0
    for text in said(body.get("system")) + said(items):
        # Gemma's template puts the text that came with a call after that call's result.
        beside_call = text in ("Looking now.", "Checking.", "Editing.")
        found = prompt.find(text, 0 if beside_call else position)
        assert found >= 0, f"{text!r} is missing after {position} of:\n{prompt}"
        position = position if beside_call else found + len(text)
    offered = body.get("tools", []) + [
        tool for item in items if item.get("type") == "additional_tools" for tool in item["tools"]
    ]
    for name in tool_names(offered):
        assert name in prompt
    assert "billing" not in prompt and "base64" not in prompt and "iVBOR" not in prompt


def case_named(word):
    (case,) = (case for case in CASES if word in case.name)
    return load(case)


def test_a_deferred_tool_is_defined_where_it_is_referenced(server):
    route, body = case_named("deferred")
    prompt = prompt_text(server, route, **body)
    assert prompt.index("Sample note on WebFetch") > prompt.index("select:WebFetch")
    assert "DeferredToolPlaceholder" not in prompt
    listed = [tool for tool in body["tools"] if not tool.get("defer_loading")]
    before = prompt_text(server, route, **{**body, "tools": listed, "messages": body["messages"][:2]})
    shared = before[: before.index("Find a page about pears.")]
    assert prompt.startswith(shared)


def test_equal_content_renders_equally_whatever_its_form(server):
    route, body = case_named("first-turn")
    other = json.loads(json.dumps(body))
    other["system"][0]["text"] = "x-anthropic-billing-header: cc_version=2.1.358.fff;"
    other["messages"][1]["content"] = other["messages"][1]["content"][0]["text"]
    assert prompt_text(server, route, **other) == prompt_text(server, route, **body)


def test_each_api_turns_thinking_on_and_off(server):
    question = {"messages": [{"role": "user", "content": "Hi"}], "input": "Hi"}

    def prompt(api, **fields):
        return prompt_text(server, ROUTES[api], **question, **fields)

    on, off = prompt("chat", reasoning_effort="high"), prompt("chat", reasoning_effort="none")
    assert on != off
    assert prompt("responses", reasoning={"effort": "high"}) == on
    assert prompt("responses", reasoning={"effort": "none"}) == off
    assert prompt("messages", thinking={"type": "adaptive"}, output_config={"effort": "high"}) == on
    assert prompt("messages", thinking={"type": "adaptive"}) != off
    assert prompt("messages", thinking={"type": "disabled"}, output_config={"effort": "high"}) == off


def places(value):
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(child, dict | list) and key != "properties":
            yield from places(child)


def test_a_damaged_request_is_answered_or_refused_and_never_fails_the_server(server):
    generator = random.Random(0)
    oddities = [
        None,
        True,
        -1,
        1e300,
        2**64,
        "",
        "\x00{",
        [],
        [None],
        [[]],
        {},
        {"type": None},
        {"type": "text"},
    ]
    for _ in range(400):
        route, body = load(generator.choice(CASES))
        body.update(stream=False, store=False)
        for parent, key in generator.sample(list(places(body)), 2):
            parent[key] = generator.choice(oddities)
        reply = server.http.post(route, json=body)
        assert reply.status_code in (200, 400, 404), (reply.text, body, server.log()[-300:])
