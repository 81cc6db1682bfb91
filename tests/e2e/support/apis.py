"""One question through any of the three APIs. Streams are checked for form as they are read."""

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from support.server import Server

APIS = ["chat", "messages", "responses"]
ROUTES = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
TIDES = {
    "name": "tides",
    "description": "Tide times.",
    "parameters": {
        "type": "object",
        "properties": {"harbour": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["harbour"],
    },
}

Json = dict[str, Any]


@dataclass
class Turn:
    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)  # those that a client could run
    finish: str = ""  # "stop", "tool_calls" or "length"
    output_tokens: int = 0

    def add_call(self, name: str, arguments: str) -> None:
        with contextlib.suppress(json.JSONDecodeError):
            self.calls.append((name, json.loads(arguments or "{}")))


def request_body(api: str, prompt: str, tools: list[Json] | None = None, limit: int = 4000) -> Json:
    messages = [{"role": "user", "content": prompt}]
    if api == "chat":
        offered = [{"type": "function", "function": tool} for tool in tools or []]
        return {"messages": messages, "tools": offered, "max_tokens": limit}
    if api == "messages":
        offered = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools or []]
        return {"messages": messages, "tools": offered, "max_tokens": limit}
    offered = [{"type": "function", **tool} for tool in tools or []]
    return {"input": prompt, "tools": offered, "max_output_tokens": limit}


def events(text: str) -> list[Any]:
    """The data of each server-sent event, whose name must be its type."""
    assert text.endswith("\n\n"), text[-200:]
    found: list[Any] = []
    for frame in text[:-2].split("\n\n"):
        if frame.startswith(":"):
            continue
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        data = fields["data"] if fields["data"] == "[DONE]" else json.loads(fields["data"])
        assert fields.get("event") == (None if data == "[DONE]" else data.get("type"))
        found.append(data)
    return found


def stream(server: Server, route: str, **body: Any) -> list[Any]:
    reply = server.http.post(route, json={**body, "stream": True})
    assert reply.status_code == 200, reply.text
    assert reply.headers["content-type"].startswith("text/event-stream")
    return events(reply.content.decode())


def fold_chat(chunks: list[Any]) -> Json:
    *deltas, usage, done = chunks
    assert done == "[DONE]" and usage["choices"] == []
    choices = [chunk["choices"][0] for chunk in deltas]
    assert choices[0]["delta"]["role"] == "assistant"
    assert [choice["finish_reason"] is not None for choice in choices] == [False] * (len(choices) - 1) + [
        True
    ]
    message: Json = {"content": "", "reasoning": "", "tool_calls": []}
    for choice in choices:
        for key in ("content", "reasoning"):
            message[key] += choice["delta"].get(key, "")
        for call in choice["delta"].get("tool_calls", []):
            if call["index"] == len(message["tool_calls"]):
                assert call["id"] and call["function"]["name"]
                message["tool_calls"].append(call)
            else:
                assert call["index"] == len(message["tool_calls"]) - 1
                message["tool_calls"][-1]["function"]["arguments"] += call["function"]["arguments"]
    return {"choices": [{**choices[-1], "message": message}], "usage": usage["usage"]}


def fold_messages(found: list[Any]) -> Json:
    start, *middle, delta, stop = (event for event in found if event["type"] != "ping")
    assert (start["type"], delta["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    blocks: list[Json] = []
    is_open = False
    for event in middle:
        assert is_open != (event["type"] == "content_block_start")
        is_open = event["type"] != "content_block_stop"
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif is_open:
            (key,) = set(event["delta"]) - {"type"}
            blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
        assert event["index"] == len(blocks) - 1
    assert not is_open
    return {**delta["delta"], "usage": delta["usage"], "content": blocks}


def fold_responses(found: list[Any]) -> Json:
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    assert found[0]["type"] == "response.created"
    response: Json = found[-1]["response"]
    assert found[-1]["type"] == "response." + response["status"]
    done: list[Json] = []
    item, text = None, ""
    for event in found:
        assert event.get("output_index", len(done)) == len(done)
        if event["type"] == "response.output_item.added":
            assert item is None
            item, text = event["item"], ""
        elif event["type"].endswith(".delta"):
            assert item is not None and event["item_id"] == item["id"]
            text += event["delta"]
        elif event["type"] == "response.output_item.done":
            item, whole = None, event["item"]
            if whole["type"] != "tool_search_call":
                assert text == (
                    whole["content"][0]["text"]
                    if "content" in whole
                    else whole.get("input", whole.get("arguments"))
                )
            done.append(whole)
    assert item is None and done == response["output"]
    return response


def chat_turn(reply: Json) -> Turn:
    message = reply["choices"][0]["message"]
    turn = Turn(message["reasoning"] or "", message["content"] or "")
    turn.finish, turn.output_tokens = (
        reply["choices"][0]["finish_reason"],
        reply["usage"]["completion_tokens"],
    )
    for call in message.get("tool_calls", []):
        turn.add_call(call["function"]["name"], call["function"]["arguments"])
    return turn


def messages_turn(reply: Json) -> Turn:
    finish = {"tool_use": "tool_calls", "max_tokens": "length"}.get(reply["stop_reason"], "stop")
    turn = Turn(finish=finish, output_tokens=reply["usage"]["output_tokens"])
    for block in reply["content"]:
        turn.reasoning += block.get("thinking", "")
        turn.text += block.get("text", "")
        if block["type"] == "tool_use":
            turn.add_call(block["name"], block.get("partial_json", json.dumps(block["input"])))
    return turn


def responses_turn(reply: Json) -> Turn:
    turn = Turn(output_tokens=reply["usage"]["output_tokens"])
    for item in reply["output"]:
        if item["type"] == "function_call":
            before = len(turn.calls)
            turn.add_call(item["name"], item["arguments"])
            assert (len(turn.calls) > before) == (item["status"] == "completed")
        elif item["type"] == "reasoning":
            assert item["summary"] == []
            turn.reasoning += item["content"][0]["text"]
        else:
            turn.text += item["content"][0]["text"]
    turn.finish = {"incomplete": "length", "completed": "tool_calls" if turn.calls else "stop"}[
        reply["status"]
    ]
    return turn


FOLDS = {"chat": fold_chat, "messages": fold_messages, "responses": fold_responses}
TURNS = {"chat": chat_turn, "messages": messages_turn, "responses": responses_turn}


def ask(server: Server, api: str, body: Json, streamed: bool) -> Turn:
    if not streamed:
        return TURNS[api](server.post(ROUTES[api], **body))
    usage = {"stream_options": {"include_usage": True}} if api == "chat" else {}
    return TURNS[api](FOLDS[api](stream(server, ROUTES[api], **body, **usage)))


def prompt_text(server: Server, route: str, **body: Any) -> str:
    tokens = server.post(route + "/render", **body)["token_ids"]
    return str(server.post("/detokenize", tokens=tokens)["prompt"])
