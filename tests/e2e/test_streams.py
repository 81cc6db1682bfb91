"""The three APIs give the same result, streamed or not, in each core dialect."""

import json
import random

import anthropic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from support.apis import APIS, ROUTES, TIDES, Turn, ask, request_body, stream
from support.replay import DIALECTS, MODEL, answer_text, call_text, replay, thought_text

ARGUMENTS = {"harbour": 'Søndre "Kai" 港', "days": 2}
JUNK_CASES = 40


def junk(dialect, generator):
    pieces = DIALECTS[dialect].special[1:] + DIALECTS[dialect].plain
    pieces += [
        "thought\n",
        "call:",
        "tides",
        "{",
        "}",
        '"',
        "\\",
        "\n",
        " ",
        "<",
        "é",
        "🌊",
        "\x00",
        "```",
        ":",
        ",",
    ]
    pieces += [
        "<function=tides>",
        "<parameter=days>",
        "</parameter>",
        "</function>",
        "final",
        "analysis",
        "assistant",
    ]
    pieces += [" to=functions.tides", '{"name": "tides", "arguments": ', "data: [DONE]\n\n"]
    call = call_text(dialect, "tides", ARGUMENTS)
    pieces += [call, thought_text(dialect, "Hm."), answer_text(dialect, "Well.")] * 3
    pieces += [call[: generator.randrange(len(call))] for _ in range(6)]
    return "".join(generator.choices(pieces, k=generator.randint(1, 12)))


@pytest.fixture(scope="module", params=DIALECTS)
def server(request):
    dialect = request.param
    generator = random.Random(dialect)
    script = {f"[junk {index}]": junk(dialect, generator) for index in range(JUNK_CASES)}
    script["[call]"] = thought_text(dialect, "Need tides.") + call_text(dialect, "tides", ARGUMENTS)
    script["[answer]"] = thought_text(dialect, "Easy.") + answer_text(dialect, "High water at noon 🌊")
    with replay(script, "--no-close-runaway-reasoning", dialect=dialect) as running:
        yield running


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_reasoning_text_and_calls_arrive_apart(server, api, streamed):
    call = ask(server, api, request_body(api, "[call]", [TIDES]), streamed)
    assert (call.reasoning.strip(), call.text) == ("Need tides.", "")
    assert (call.calls, call.finish) == ([("tides", ARGUMENTS)], "tool_calls")
    answer = ask(server, api, request_body(api, "[answer]", [TIDES]), streamed)
    assert (answer.reasoning.strip(), answer.text, answer.finish) == (
        "Easy.",
        "High water at noon 🌊",
        "stop",
    )


def same_turn_everywhere(server, prompt, limit, **extra) -> Turn:
    first, *others = (
        ask(server, api, {**request_body(api, prompt, [TIDES], limit), **extra}, streamed)
        for api in APIS
        for streamed in (False, True)
    )
    assert others == [first] * len(others), (prompt, limit)
    assert first.finish == "length" or bool(first.calls) == (first.finish == "tool_calls")
    return first


def test_streams_of_junk_are_well_formed_and_equal_whole_replies(server):
    generator = random.Random(0)
    for index in range(JUNK_CASES):
        limit = generator.choice([4000, generator.randint(1, 120)])
        same_turn_everywhere(server, f"[junk {index}]", limit, stream_interval=generator.choice([1, 3, 20]))


def test_a_call_cut_by_the_limit_is_neither_text_nor_runnable(server):
    length = same_turn_everywhere(server, "[call]", 4000).output_tokens
    for limit in [*range(1, length - 12, 7), *range(length - 12, length)]:
        turn = same_turn_everywhere(server, "[call]", limit)
        assert turn.text == ""
        assert turn.calls in ([], [("tides", ARGUMENTS)])
        assert turn.calls or turn.finish == "length"


def test_the_openai_sdk_accepts_chat_streams(server):
    tool = {"type": "function", "function": {**TIDES, "strict": True}}
    body = {**request_body("chat", "[call]"), "tools": [tool], "model": MODEL}
    with server.openai.chat.completions.stream(**body) as events:
        (call,) = events.get_final_completion().choices[0].message.tool_calls
    assert call.function.parsed_arguments == ARGUMENTS
    with server.openai.chat.completions.stream(**{**body, **request_body("chat", "[answer]")}) as events:
        assert events.get_final_completion().choices[0].message.content == "High water at noon 🌊"


def test_the_openai_sdk_accepts_response_streams(server):
    with server.openai.responses.stream(
        model=MODEL, **request_body("responses", "[call]", [TIDES])
    ) as events:
        response = events.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "function_call"]
    assert json.loads(response.output[1].arguments) == ARGUMENTS
    with server.openai.responses.stream(model=MODEL, input="[answer]") as events:
        assert events.get_final_response().output_text == "High water at noon 🌊"


def test_the_anthropic_sdk_accepts_message_streams(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        with client.messages.stream(model=MODEL, **request_body("messages", "[call]", [TIDES])) as events:
            message = events.get_final_message()
        assert [block.type for block in message.content] == ["thinking", "tool_use"]
        assert message.content[1].input == ARGUMENTS and message.content[0].signature
        question = request_body("messages", "[call]", [TIDES])
        counted = client.messages.count_tokens(
            model=MODEL, messages=question["messages"], tools=question["tools"]
        )
        assert counted.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens


SDK_TYPES = {
    "chat": (ChatCompletion, TypeAdapter(ChatCompletionChunk)),
    "messages": (anthropic.types.Message, TypeAdapter(anthropic.types.RawMessageStreamEvent)),
    "responses": (Response, TypeAdapter(ResponseStreamEvent)),
}


@pytest.mark.parametrize("prompt", ["[call]", "[answer]"])
def test_replies_are_valid_under_the_sdks_own_types(server, prompt):
    for api, (whole, event) in SDK_TYPES.items():
        for limit in (3, 70, 4000):
            body = request_body(api, prompt, [{**TIDES, "strict": False}], limit)
            body |= (
                {"logprobs": True, "top_logprobs": 1, "stream_options": {"include_usage": True}}
                if api == "chat"
                else {}
            )
            whole.model_validate(server.post(ROUTES[api], **body), strict=True)
            for data in stream(server, ROUTES[api], **body):
                assert data == "[DONE]" or event.validate_python(data, strict=True)


def test_each_api_counts_the_same_reasoning_tokens(server):
    chat, messages, responses = (
        server.post(ROUTES[api], **request_body(api, "[answer]"))["usage"] for api in APIS
    )
    counted = chat["completion_tokens_details"]["reasoning_tokens"]
    assert counted > 0 and messages["output_tokens_details"] == {"thinking_tokens": counted}
    assert responses["output_tokens_details"] == {"reasoning_tokens": counted}
