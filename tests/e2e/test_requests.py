"""What requests may ask, and how bad ones are refused."""

import json

import anthropic
import openai
import pytest
from support.apis import APIS, ROUTES, ask, events, prompt_text, request_body, stream
from support.replay import MODEL, replay

CHAT = "/v1/chat/completions"
PLAIN = "/v1/completions"
RESPONSES = "/v1/responses"
USER = [{"role": "user", "content": "Hi"}]
TEXT = "Añejo 🌊 and STOP more"
CONTEXT = 2000


@pytest.fixture(scope="module")
def server():
    with replay([TEXT], "--max-model-len", CONTEXT, "--served-model-name", MODEL, "a/b:c d") as running:
        yield running


def streamed_text(server, **body):
    return [
        chunk["choices"][0]["text"]
        for chunk in stream(server, PLAIN, prompt="Hi", max_tokens=99, **body)[:-1]
    ]


def test_a_stream_splits_no_character_and_shows_no_part_of_a_stop_string(server):
    assert "".join(streamed_text(server)) == TEXT
    assert "".join(streamed_text(server, stop="STOP")) == "Añejo 🌊 and "
    assert (
        "".join(streamed_text(server, stop=["STOP"], include_stop_str_in_output=True)) == "Añejo 🌊 and STOP"
    )


def test_each_api_names_the_stop_string(server):
    assert server.post(CHAT, messages=USER, stop="STOP")["choices"][0]["stop_reason"] == "STOP"
    reply = server.post("/v1/messages", messages=USER, max_tokens=99, stop_sequences=["STOP"])
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "STOP")


def test_a_batch_with_n_indexes_its_choices_and_counts_each_prompt_once(server):
    reply = server.post(PLAIN, prompt=["ab", [99, 100, 101]], n=2, echo=True, max_tokens=1)
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == list(
        enumerate(["abA"] * 2 + ["cdeA"] * 2)
    )
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (5, 4)


def test_echo_with_logprobs_is_alike_streamed_and_whole(server):
    body = {"prompt": "é!", "echo": True, "logprobs": 1, "max_tokens": 3}
    whole = server.post(PLAIN, **body)["choices"][0]["logprobs"]
    assert whole["token_logprobs"] == [None, 0, 0, 0, 0, 0] and whole["text_offset"] == [0, 1, 1, 2, 3, 4]
    chunks = [chunk["choices"][0]["logprobs"] for chunk in stream(server, PLAIN, **body)[:-1]]
    assert {key: [item for chunk in chunks if chunk for item in chunk[key]] for key in whole} == whole


def test_chat_logprobs_carry_every_byte(server):
    chunks = stream(server, CHAT, messages=USER, logprobs=True, top_logprobs=1, return_token_ids=True)[:-1]
    choices = [chunk["choices"][0] for chunk in chunks]
    entries = [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == TEXT + "<|im_end|>"
    assert [token for choice in choices for token in choice["token_ids"]] == [*TEXT.encode(), 256]
    assert (
        entries
        == server.post(CHAT, messages=USER, logprobs=True, top_logprobs=1)["choices"][0]["logprobs"][
            "content"
        ]
    )


def test_usage_comes_last_and_on_request_with_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, usage, _ = stream(server, PLAIN, prompt="Hi", max_tokens=3, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]
    assert (usage["choices"], usage["usage"]["total_tokens"]) == ([], 5)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_context_overflow_errors_have_the_wording_that_triggers_compaction(server, api, streamed):
    body = request_body(api, "x" * CONTEXT)
    length = server.post("/tokenize", messages=[{"role": "user", "content": "x" * CONTEXT}])["count"]
    reply = server.http.post(ROUTES[api], json={**body, "stream": streamed})
    error = reply.json()["error"]
    assert (reply.status_code, error["message"]) == (
        400,
        f"prompt is too long: {length} tokens > {CONTEXT} maximum",
    )
    assert (
        error["type"] == "invalid_request_error"
        if api == "messages"
        else error["code"] == "context_length_exceeded"
    )


def test_max_tokens_is_lowered_to_the_room_left(server):
    reply = server.post(PLAIN, prompt="x" * (CONTEXT - 4), max_tokens=128000)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (4, "length")


def test_a_prompt_is_truncated_on_request(server):
    body = {"prompt": "abcdef", "truncate_prompt_tokens": 2, "echo": True, "max_tokens": 0}
    assert server.post(PLAIN, **body)["choices"][0]["text"] == "ef"
    assert server.post(PLAIN, **body, truncation_side="right")["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("route", "body", "field", "words"),
    [
        (CHAT, {}, "messages", "is required"),
        (CHAT, {"messages": []}, "messages", "at least one"),
        (CHAT, {"messages": [{"role": ""}]}, "messages[0].role", "a role"),
        (CHAT, {"messages": [{"role": "user", "content": 7}]}, "messages[0].content", "is 7"),
        (CHAT, {"messages": USER, "temperature": -1}, "temperature", "is -1"),
        (CHAT, {"messages": USER, "top_p": 0}, "top_p", "above 0"),
        (CHAT, {"messages": USER, "max_tokens": 1.5}, "max_tokens", "an integer"),
        (CHAT, {"messages": USER, "max_tokens": 3, "min_tokens": 4}, "min_tokens", "is 4"),
        (CHAT, {"messages": USER, "n": 10**6}, "n", "at most 1024"),
        (CHAT, {"messages": USER, "stop": ["a"] * 257}, "stop", "limit of 256"),
        (CHAT, {"messages": USER, "stop": ""}, "stop", "1 to 1024 bytes"),
        (CHAT, {"messages": USER, "logit_bias": {"x": 1}}, "logit_bias", '"x"'),
        (CHAT, {"messages": USER, "logit_bias": {"9999": 1}}, "logit_bias", "9999"),
        (CHAT, {"messages": USER, "logprobs": True, "top_logprobs": 21}, "logprobs", "--max-logprobs"),
        (CHAT, {"messages": USER, "tools": [{"function": {"name": "a"}}] * 2049}, "tools", "limit of 2048"),
        (CHAT, {"messages": USER * 20001}, "messages", "limit of 20000"),
        (
            CHAT,
            {"messages": USER, "guided_regex": "a", "guided_choice": ["a"]},
            "guided_choice",
            "guided_regex",
        ),
        (CHAT, {"messages": USER, "guided_regex": "("}, "guided_regex", "guided_regex"),
        (CHAT, {"messages": USER, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        ("/tokenize", {"messages": USER, "chat_template": "{{ 1 }}"}, "chat_template", "not supported"),
        (PLAIN, {"prompt": ""}, "prompt", "empty"),
        (PLAIN, {"prompt": [1, -2]}, "prompt[1]", "is -2"),
        (PLAIN, {"prompt": [10**6]}, "prompt", "1000000"),
        (PLAIN, {"prompt": ["a"] * 100, "n": 100}, "n", "limit of 1024"),
        ("/detokenize", {"tokens": [10**6]}, "tokens", "1000000"),
        (RESPONSES, {"input": "a", "background": True, "store": False}, "store", "background"),
        (CHAT, {"messages": USER, "functions": [{"name": "a"}]}, "functions", "not supported"),
        (CHAT, {"messages": USER, "modalities": ["text", "audio"]}, "modalities[1]", '"audio"'),
        (CHAT, {"messages": USER, "audio": {"voice": "ash"}}, "audio", "not supported"),
        (CHAT, {"messages": USER, "moderation": {"model": "a"}}, "moderation", "not supported"),
        (CHAT, {"messages": USER, "cache_salt": "a" * 1025}, "cache_salt", "limit of 1024"),
        (PLAIN, {"prompt": "a", "best_of": 2}, "best_of", "at most n"),
        (RESPONSES, {}, "input", "at least one item"),
        (RESPONSES, {"input": "a", "prompt": {"id": "p"}}, "prompt", "not supported"),
        (RESPONSES, {"input": "a", "top_logprobs": 21}, "logprobs", "--max-logprobs"),
        (CHAT, {"messages": USER, "logprobs": True, "top_logprobs": -1}, "logprobs", "--max-logprobs"),
        (CHAT, {"messages": USER, "allowed_token_ids": [9999]}, "allowed_token_ids", "9999"),
        (CHAT, {"messages": USER, "bad_words": [""]}, "bad_words[0]", "1 to 1024 bytes"),
        (PLAIN, {"prompt": "a", "logprob_token_ids": [9999]}, "logprob_token_ids", "9999"),
        (RESPONSES, {"input": "a", "metadata": 5}, "metadata", "an object"),
        (RESPONSES, {"input": "a", "tools": [{"name": "a"}]}, "tools[0].type", "required"),
        (
            RESPONSES,
            {"input": "a", "tools": [{"type": "namespace", "name": "a" * 257}]},
            "tools[0].name",
            "256",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_field_and_value(server, route, body, field, words):
    reply = server.http.post(route, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, field) and words in error["message"], error
    openai.types.ErrorObject.model_validate(error, strict=True)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b"[]", "a JSON object"),
        (b"[" * 9999, "limit of 128"),
    ],
    ids=["empty", "not UTF-8", "an array", "deep"],
)
def test_a_body_that_is_no_request_is_refused_in_each_apis_shape(server, content, words):
    assert words in server.http.post(CHAT, content=content).json()["error"]["message"]
    reply = server.http.post("/v1/messages", content=content).json()
    assert reply["type"] == "error" and words in reply["error"]["message"]


def test_half_a_surrogate_pair_does_not_end_a_conversation(server):
    body = json.dumps({"prompt": "\\ud83d \ud83d 🌊 \udf0a", "echo": True, "max_tokens": 0})
    assert server.http.post(PLAIN, content=body).json()["choices"][0]["text"] == "\\ud83d \ufffd 🌊 \ufffd"


def test_what_agents_really_send_is_within_the_limits():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * (32 << 20)}}
    messages = [{"role": ("user", "assistant")[index % 2], "content": "Hi"} for index in range(5000)]
    tools = [{"type": "function", "function": {"name": f"tool_{index}"}} for index in range(500)]
    with replay(["Fine."], "--max-model-len", "200k") as server:
        body = {"messages": [*messages, {"role": "user", "content": [image]}], "tools": tools}
        assert ask(server, "chat", body, streamed=False).text == "Fine."


def test_a_model_is_asked_for_by_any_of_its_names(server):
    assert [card["id"] for card in server.http.get("/v1/models?limit=1000").json()["data"]] == [
        MODEL,
        "a/b:c d",
    ]
    assert server.openai.models.retrieve("a/b:c d").max_model_len == CONTEXT
    assert server.post(CHAT, model="a/b:c d", messages=USER)["model"] == "a/b:c d"
    reply = server.http.post(CHAT, json={"model": "other", "messages": USER})
    assert reply.status_code == 404 and MODEL in reply.json()["error"]["message"]


def test_both_sdks_read_the_list_of_models(server):
    listed = server.http.get("/v1/models").json()
    for card in listed["data"]:
        openai.types.Model.model_validate(card, strict=True)
        info = anthropic.types.ModelInfo.model_validate_json(json.dumps(card), strict=True)
        assert (info.max_input_tokens, info.created_at.timestamp()) == (CONTEXT, card["created"])
    assert (listed["first_id"], listed["last_id"]) == (MODEL, "a/b:c d")
    assert '"100%zz"' in server.http.get("/v1/models/100%zz").json()["error"]["message"]


def test_a_request_for_no_tokens_only_prefills(server):
    reply = server.post("/v1/messages", messages=USER, max_tokens=0)
    assert (reply["content"], reply["stop_reason"], reply["usage"]["output_tokens"]) == ([], "max_tokens", 0)
    reply = server.post(RESPONSES, input="Hi", prompt_cache_options={"prewarm": True})
    assert (reply["output"], reply["usage"]["output_tokens"]) == ([], 0)


def test_a_named_format_with_no_schema_asks_for_any_object(server):
    named = {"type": "json_schema", "json_schema": {"name": "answer"}}
    request = server.post(CHAT + "/render", messages=USER, response_format=named)
    assert request["sampling_params"]["structured_outputs"] == {"json_object": True}


def test_documents_search_results_and_failures_reach_the_prompt(server):
    passages = [{"type": "text", "text": "High at six."}]
    found = {"type": "search_result", "title": "Tides", "source": "almanac", "content": passages}
    document = {"type": "document", "context": "Old.", "source": {"type": "content", "content": passages}}
    result = {"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": [found, document]}
    prompt = prompt_text(server, "/v1/messages", messages=[*USER, {"role": "user", "content": [result]}])
    assert "Error: Tides\nalmanac\nHigh at six.\nOld.\nHigh at six." in prompt


def test_tokenize_and_detokenize(server):
    reply = server.post("/tokenize", prompt="a b", return_token_strs=True)
    assert reply == {
        "count": 3,
        "max_model_len": CONTEXT,
        "tokens": [97, 32, 98],
        "token_strs": ["a", "Ġ", "b"],
    }
    tokens = server.post("/tokenize", messages=USER)["tokens"]
    assert server.post("/detokenize", tokens=tokens)["prompt"] == prompt_text(server, CHAT, messages=USER)


def test_a_rendered_request_generates_what_the_original_would(server):
    request = server.post(CHAT + "/render", messages=USER, stop="STOP", temperature=0.7, logprobs=True)
    assert request["sampling_params"]["temperature"] == 0.7
    whole = server.post("/inference/v1/generate", **request, output_mode="text")
    choice = whole["choices"][0]
    assert (choice["text"], choice["stop_reason"]) == ("Añejo 🌊 and ", "STOP")
    reply = server.http.post("/inference/v1/generate", json={**request, "stream": True})
    choices = [chunk["choices"][0] for chunk in events(reply.text)[:-1]]
    assert (whole["output_mode"], events(reply.text)[0]["output_mode"]) == ("text", "tokens")
    assert [token for chunk in choices for token in chunk["token_ids"]] == choice["token_ids"]
    assert choices[0]["logprobs"]["content"][0]["token_id"] == ord("A")
    assert [request["token_ids"] for request in server.post(PLAIN + "/render", prompt=["a", "b"])] == [
        [97],
        [98],
    ]


def test_a_rendered_request_keeps_its_repetition_detection(server):
    detection = {"max_pattern_size": 8192, "min_pattern_size": 2, "min_count": 3}
    request = server.post(CHAT + "/render", messages=USER, repetition_detection=detection)
    assert request["sampling_params"]["repetition_detection"] == detection


def test_invocations_takes_either_kind_of_completion(server):
    assert server.post("/invocations", messages=USER)["choices"][0]["message"]["content"] == TEXT
    assert server.post("/invocations", prompt="Hi", max_tokens=1)["choices"][0]["text"] == "A"


def test_a_final_assistant_message_is_continued(server):
    messages = [*USER, {"role": "assistant", "content": "Well,"}]
    assert prompt_text(server, "/v1/messages", messages=messages).endswith("assistant\nWell,")
    reply = server.post(CHAT, messages=messages, continue_final_message=True, echo=True)
    assert reply["choices"][0]["message"]["content"] == "Well," + TEXT


def test_a_header_overrides_the_priority(server):
    def render(priority):
        body = {"messages": USER, "priority": 5}
        return server.http.post(CHAT + "/render", json=body, headers={"X-Vllm-Priority": priority}).json()

    assert render("-3")["priority"] == -3
    assert render("first")["error"]["param"] == "priority"
