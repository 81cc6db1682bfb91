"""A request split into /render, /inference/v1/generate and /derender gets the reply that it gets whole."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import vocabularies
from support.apis import APIS, ROUTES, TIDES, events, fold_chat, request_body, stream
from support.replay import call_text, replay, thought_text, write_script
from support.server import serve, wait_for
from tokenizers import Tokenizer, processors

CHAT = "/v1/chat/completions"
PLAIN = "/v1/completions"
GENERATE = "/inference/v1/generate"
ABORT = "/inference/v1/abort_requests"
THOUGHT = "Köln 🌊?"
CALL = call_text("qwen3_coder", "tides", {"harbour": "Marram"})
# The template opens the reasoning, so only the prompt says that a reply starts in it.
SCRIPT = {
    "[call]": f"{THOUGHT}\n</think>\n\nLooking.\n\n{CALL}",
    "[json]": f'{THOUGHT}\n</think>\n\n{{"high": 6}}',
    "[text]": "Añejo 🌊 and STOP more",
}
CALLING = request_body("chat", "[call]", [TIDES]) | {"logprobs": True, "top_logprobs": 0}
CHATS = {
    "call": CALLING,
    "cut": CALLING | {"max_tokens": 60},
    "hidden": CALLING | {"include_reasoning": False, "return_tokens_as_token_ids": True},
    "json": request_body("chat", "[json]") | {"response_format": {"type": "json_object"}},
    "stop": request_body("chat", "[text]")
    | {"stop": "STOP", "chat_template_kwargs": {"enable_thinking": False}},
}


@pytest.fixture(scope="module")
def server():
    flags = ["--enable-control-routes", "--enable-prompt-token-ids"]
    with replay(SCRIPT, *flags, dialect="qwen3_coder", published=True) as running:
        yield running


def gist(choice):
    message = choice["message"]
    calls = [call["function"] for call in message.get("tool_calls", [])]
    return message["content"] or "", message["reasoning"] or "", calls, choice["finish_reason"]


def derendered_stream(server, route, request, **fields):
    state, chunks = None, []
    for chunk in stream(server, GENERATE, **request, stream_options={"include_usage": True})[:-1]:
        reply = server.post(
            route + "/derender", stream=True, generate_chunk=chunk, stream_state=state, **fields
        )
        state = reply["stream_state"]
        chunks.append(reply["chunk"])
    return chunks


@pytest.mark.parametrize("name", CHATS)
def test_a_split_chat_is_the_whole_one(server, name):
    chat = CHATS[name]
    whole = server.post(CHAT, **chat, return_token_ids=True)
    expected = whole["choices"][0]
    request = server.post(CHAT + "/render", **chat)
    generated = server.post(GENERATE, **request)
    assert generated["choices"][0]["token_ids"] == expected["token_ids"]
    assert generated["choices"][0]["finish_reason"] == ("length" if name == "cut" else "stop")
    if name == "hidden":  # as in vLLM, these routes give no bytes beside an id
        for entry in expected["logprobs"]["content"]:
            entry["bytes"] = None

    for reply in (
        server.post(GENERATE, **request, output_mode="derender"),
        server.post(CHAT + "/derender", generate_response=generated, chat_request=chat),
    ):
        choice = reply["choices"][0]
        assert gist(choice) == gist(expected) and reply["usage"] == whole["usage"]
        assert (choice["logprobs"], choice["stop_reason"]) == (expected["logprobs"], expected["stop_reason"])

    usage = {"stream_options": {"include_usage": True}}
    for chunks in (
        stream(server, GENERATE, **request, **usage, output_mode="derender"),
        [*derendered_stream(server, CHAT, request, chat_request=chat), "[DONE]"],
    ):
        folded = fold_chat(chunks)
        assert gist(folded["choices"][0]) == gist(expected) and folded["usage"] == whole["usage"]


@pytest.mark.parametrize("api", APIS)
def test_each_api_renders_what_parsing_needs(server, api):
    request = server.post(ROUTES[api] + "/render", **request_body(api, "[call]", [TIDES]))
    assert request["reasoning_ended"] is False
    text, reasoning, calls, finish = gist(
        server.post(GENERATE, **request, output_mode="derender")["choices"][0]
    )
    assert (text.strip(), reasoning.strip(), finish) == ("Looking.", THOUGHT, "tool_calls")
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == [
        ("tides", {"harbour": "Marram"})
    ]
    assert server.post(GENERATE, **request, output_mode="text")["choices"][0]["text"] == SCRIPT["[call]"]


def test_a_split_completion_is_the_whole_one(server):
    body = {"prompt": ["[text]", "[text] again"], "n": 2, "stop": "STOP", "logprobs": 0, "max_tokens": 99}
    whole = server.post(PLAIN, **body)
    requests = server.post(PLAIN + "/render", **body)
    generated = [server.post(GENERATE, **request) for request in requests]
    reply = server.post(PLAIN + "/derender", generate_responses=generated, completion_request=body)
    assert (
        reply["choices"] == whole["choices"]
        and reply["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    )

    bare = server.post(PLAIN + "/derender", generate_responses=generated)
    assert [choice["text"] for choice in bare["choices"]] == ["Añejo 🌊 and "] * 4

    one = body | {"prompt": "[text]", "n": 1}
    request = server.post(PLAIN + "/render", **one)[0]
    *chunks, _ = derendered_stream(server, PLAIN, request, completion_request=one)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == "Añejo 🌊 and "
    offsets = [offset for choice in choices for offset in choice["logprobs"]["text_offset"]]
    assert offsets == whole["choices"][0]["logprobs"]["text_offset"]


def test_the_original_request_may_be_left_out_or_lack_its_messages(server):
    generated = {
        "choices": [{"token_ids": server.post("/tokenize", prompt="Hm</think>Hi<|im_end|>.")["tokens"]}]
    }
    reply = server.post(PLAIN + "/derender", generate_responses=[generated], prompt_tokens=[7])
    assert (reply["choices"][0]["text"], reply["usage"]["prompt_tokens"]) == ("Hm</think>Hi.", 7)
    reply = server.post(CHAT + "/derender", generate_response=generated, chat_request={"messages": []})
    assert gist(reply["choices"][0]) == ("Hi", "Hm", [], "stop")


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (GENERATE, {"token_ids": [1], "output_mode": "derender"}, "parse_context"),
        (GENERATE, {"token_ids": [10**6], "parse_context": {}}, "prompt"),
        (
            GENERATE,
            {"token_ids": [1], "sampling_params": {"prompt_logprob_token_ids": [[1]]}},
            "prompt_logprob_token_ids",
        ),
        (
            GENERATE,
            {"token_ids": [1], "sampling_params": {"prompt_logprob_start": 1}},
            "prompt_logprob_start",
        ),
        (
            GENERATE,
            {"token_ids": [1, 2], "sampling_params": {"prompt_logprob_token_ids": [[10**6]]}},
            "prompt_logprob_token_ids",
        ),
        (GENERATE, {"token_ids": [1], "features": {"mm_hashes": {"image": ["a"]}}}, "images"),
        (CHAT + "/derender", {"generate_response": {}}, "chat_request"),
        (PLAIN + "/derender", {"generate_responses": [{}]}, "generate_responses[0].choices"),
        (PLAIN + "/derender", {"generate_responses": [{"choices": [{"token_ids": [10**6]}]}]}, "token_ids"),
        (
            PLAIN + "/derender",
            {"generate_responses": [{"output_mode": "text"}]},
            "generate_responses[0].output_mode",
        ),
        (PLAIN + "/derender", {"generate_responses": [{}], "prompt_tokens": [1, 2]}, "prompt_tokens"),
        (
            PLAIN + "/derender",
            {
                "generate_responses": [{"choices": [{"token_ids": [1]}] * 1024, "prompt_token_ids": [1]}],
                "completion_request": {"prompt": "a" * 20000, "echo": True},
            },
            "generate_responses[0].choices",
        ),
        (ABORT, {}, "request_ids"),
    ],
)
def test_bad_requests_name_their_field(server, route, body, field):
    reply = server.http.post(route, json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)


@pytest.mark.parametrize("limit", [1, 5, 99])
def test_a_token_stream_ends_with_its_last_token(server, limit):
    request = server.post(PLAIN + "/render", prompt="[text]", max_tokens=limit)[0]
    choices = [chunk["choices"][0] for chunk in stream(server, GENERATE, **request)[:-1]]
    assert all(choice["token_ids"] for choice in choices)
    assert choices[-1]["finish_reason"] == ("stop" if limit == 99 else "length")


def test_render_gives_request_ids_and_offsets(server):
    requests = server.post(
        PLAIN + "/render", prompt=["aé", "b"], request_id="mine", return_token_offsets=True
    )
    assert [request["request_id"] for request in requests] == ["mine", "mine"]
    assert requests[0]["token_offsets"] == [[0, 1], [1, 2], [1, 2]]
    cut = server.post(PLAIN + "/render", prompt="abc", truncate_prompt_tokens=2, return_token_offsets=True)
    assert cut[0]["token_offsets"] == [[1, 2], [2, 3]]
    chat = server.post(CHAT + "/render", **CHATS["json"], request_id="mine", return_token_offsets=True)
    assert chat["request_id"] == "mine" and len(chat["token_offsets"]) == len(chat["token_ids"])


def test_truncation_keeps_the_bos_token_and_echo_leaves_it_out(tmp_path):
    folder = vocabularies.bytes_only(tmp_path, ["<s>"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.token_to_id("<s>")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_script(folder / "script", ["!"])
    with serve(folder, "--replay", folder / "script") as server:
        for side, text, offsets in [("left", "cd", [[2, 3], [3, 4]]), ("right", "ab", [[0, 1], [1, 2]])]:
            body = {"prompt": "abcd", "truncate_prompt_tokens": 3, "truncation_side": side, "max_tokens": 1}
            (request,) = server.post(PLAIN + "/render", **body, return_token_offsets=True)
            assert request["token_ids"] == tokenizer.encode(text).ids
            assert request["token_offsets"] == [[0, 0], *offsets]
            assert server.post(PLAIN, **body, echo=True)["choices"][0]["text"] == text + "!"


def test_a_chat_may_bring_its_prompt_as_tokens(server):
    tokens = server.post(CHAT + "/render", **CALLING)["token_ids"]
    body = request_body("chat", "[text]", [TIDES]) | {"return_token_ids": True}
    body["kv_transfer_params"] = {"prompt_token_ids": tokens}
    reply = server.post(CHAT, **body)
    assert reply["prompt_token_ids"] == tokens
    assert gist(reply["choices"][0]) == gist(server.post(CHAT, **CALLING)["choices"][0])
    with replay([thought_text("hermes", "Hm.") + "Hi."]) as other:
        assert other.post(CHAT, **body)["prompt_token_ids"] != tokens
        route = "/inference/v1/render_fingerprint"
        first, again, second = (
            each.http.get(route).json()["render_fingerprint"] for each in (server, server, other)
        )
        assert first == again != second and first.startswith("rf1:")
        assert other.http.post("/abort_requests", json={}).status_code == 404


def test_a_streamed_response_has_its_messages_from_the_start(server):
    found = stream(server, ROUTES["responses"], input="[json]", enable_response_messages=True)
    first, last = found[0]["response"], found[-1]["response"]
    assert first["input_messages"] is first["output_messages"] is None and last["output_messages"]


def test_requests_are_aborted_by_id_or_all_at_once(server):
    def load():
        return server.http.get("/load").json()["server_load"]

    def finish_reason(route, body):
        return events(server.http.post(route, json=body | {"stream": True}).text)[-2]["choices"][0][
            "finish_reason"
        ]

    tokens = server.post("/tokenize", prompt="[text]")["tokens"]
    requests = [(GENERATE, {"token_ids": tokens, "request_id": name}) for name in "abc"]
    requests.append((CHAT, CALLING | {"request_id": "d"}))
    with ThreadPoolExecutor(4) as pool:
        server.http.post("/pause?mode=keep")
        try:
            replies = [pool.submit(finish_reason, *request) for request in requests]
            wait_for(lambda: load() == 4)
            assert (
                server.post(ABORT, request_ids=["a", "generate-tokens-b", "chatcmpl-d", "e"])["aborted"] == 3
            )
            assert [replies[index].result(60) for index in (0, 1, 3)] == ["abort"] * 3
            assert server.post(ABORT, request_ids=[])["aborted"] == 0 and load() == 1
            assert server.post("/abort_requests")["aborted"] >= 1 and replies[2].result(60) == "abort"
        finally:
            server.http.post("/resume")


def test_derendered_usage_and_metrics_say_what_is_unknown(server):
    chat = CHATS["call"] | {"n": 2}
    usage_only = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 8}}
    last = server.post(CHAT + "/derender", stream=True, generate_chunk=usage_only, chat_request=chat)
    assert last["chunk"]["usage"]["completion_tokens_details"] is None
    generated = {"choices": [{"token_ids": [72]}], "metrics": {"queue_time_ms": 2}}
    metrics = server.post(PLAIN + "/derender", generate_responses=[generated])["metrics"]
    assert metrics["queue_time_ms"] == 2 and metrics["mean_itl_ms"] is None


def test_a_request_may_bring_its_template_where_that_is_trusted():
    template = "{% for d in documents %}{{ d.text }}|{% endfor %}{{ messages[0].content }}{{ eos_token }}"
    body = request_body("chat", "[text]<|im_end|>") | {
        "documents": [{"text": "tide"}],
        "chat_template": template,
    }
    with replay(SCRIPT, "--trust-request-chat-template", dialect="qwen3_coder", published=True) as server:
        reply = server.post(CHAT, **body, return_prompt_text=True, return_token_ids=True)
        assert reply["prompt_text"] == "tide|[text]<|im_end|><|im_end|>"
        tokens = reply["prompt_token_ids"]
        assert tokens.count(tokens[-1]) == 1  # what the user typed is still text
        assert server.post("/tokenize", **body)["tokens"] == tokens
        rendered = server.post(CHAT + "/render", **body)
        assert server.post(GENERATE, **rendered, output_mode="derender")["usage"] == reply["usage"]
        broken = server.http.post(CHAT, json=body | {"chat_template": "{% if"})
        assert (broken.status_code, broken.json()["error"]["param"]) == (400, "chat_template")
        assert "tide|" not in server.post(CHAT, **CHATS["stop"], return_prompt_text=True)["prompt_text"]
