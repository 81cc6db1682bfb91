"""Regression tests for bugs that users of other servers have reported."""

import pytest
from support.apis import APIS, TIDES, ask, prompt_text, request_body, stream
from support.replay import answer_text, call_text, replay, thought_text

AGENT = {"name": "Agent", "parameters": {"type": "object", "properties": {"prompt": {"type": "string"}}}}


@pytest.mark.parametrize("streamed", [False, True])
def test_gemma_shows_claude_code_no_empty_thought_and_no_call_as_text(streamed):
    script = {
        "[empty]": "Done.<|channel>thought\n<channel|>",
        "[near miss]": '<tool_call:Agent {"prompt": "Walk the pier"}>',
    }
    off = {"thinking": {"type": "disabled"}}
    with replay(script, dialect="gemma4") as server:
        empty = ask(server, "messages", request_body("messages", "[empty]", [AGENT]) | off, streamed)
        assert (empty.reasoning, empty.text) == ("", "Done.")
        call = ask(server, "messages", request_body("messages", "[near miss]", [AGENT]) | off, streamed)
        assert (call.text, call.calls, call.finish) == (
            "",
            [("Agent", {"prompt": "Walk the pier"})],
            "tool_calls",
        )
        assert server.metric("sluice:tool_calls_recovered_total") == 1


@pytest.mark.parametrize(
    ("dialect", "raw"),
    [
        ("gemma4", 'Agent{prompt:<|"|>make lint<|"|>}'),
        ("qwen3_coder", '<think>Check.\n</think>\n\n<function=Agent>\n{"prompt": "make lint"}\n</function>'),
    ],
)
def test_a_call_that_the_model_never_opened_is_still_a_call(dialect, raw):
    with replay([raw], dialect=dialect) as server:
        for streamed in (False, True):
            turn = ask(server, "chat", request_body("chat", "Lint it", [AGENT]), streamed)
            assert (turn.text, turn.calls) == ("", [("Agent", {"prompt": "make lint"})])


def test_gpt_oss_streams_a_call_at_a_stream_interval_of_20():
    raw = thought_text("harmony", "Need tides.") + call_text("harmony", "tides", {"harbour": "Marram"})
    with replay([raw], "--stream-interval", 20, dialect="harmony") as server:
        body = request_body("chat", "When is high water?", [TIDES])
        turn = ask(server, "chat", body, streamed=True)
        assert (turn.reasoning, turn.calls) == ("Need tides.", [("tides", {"harbour": "Marram"})])
        assert len(stream(server, "/v1/chat/completions", **body)) < 12


@pytest.mark.parametrize("api", APIS)
def test_qwen_answers_although_its_thinking_loops(api):
    raw = thought_text("qwen3_coder", "Wait, let me check that again. " * 200) + "It is 42."
    body = request_body(api, "What is six times seven?", limit=1024)
    with replay([raw], dialect="qwen3_coder") as server:
        for streamed in (False, True):
            turn = ask(server, api, body, streamed)
            assert (turn.text, turn.finish) == ("It is 42.", "stop")
        assert server.metric("sluice:reasoning_closed_total") == 2


def test_the_reply_says_that_reasoning_was_closed_and_a_flag_turns_that_off():
    raw = thought_text("qwen3_coder", "Wait, let me check that again. " * 200) + "It is 42."
    body = request_body("chat", "What is six times seven?", limit=1024)
    with replay([raw], dialect="qwen3_coder") as server:
        assert server.post("/v1/chat/completions", **body)["choices"][0]["reasoning_cut"] in ("loop", "room")
        reply = server.post("/v1/messages", **body, thinking={"type": "enabled", "budget_tokens": 10})
        assert (reply["reasoning_cut"], reply["content"][-1]["text"]) == ("budget", "It is 42.")
    with replay([raw], "--no-close-runaway-reasoning", dialect="qwen3_coder") as server:
        turn = ask(server, "chat", body, streamed=False)
        assert (turn.text, turn.finish) == ("", "length")


def test_gpt_oss_returns_full_response_messages():
    raw = thought_text("harmony", "Easy.") + answer_text("harmony", "Noon.")
    with replay([raw], dialect="harmony") as server:
        reply = server.post(
            "/v1/responses", instructions="Be brief.", input="When?", enable_response_messages=True
        )
    system, developer, user = reply["input_messages"]
    assert (system["role"], developer["role"], user["role"]) == ("system", "developer", "user")
    assert all(part for message in reply["input_messages"] for part in message["content"])
    assert "Be brief." in str(developer["content"]) and user["content"][0]["text"] == "When?"
    assert [(m["channel"], m["content"][0]["text"]) for m in reply["output_messages"]] == [
        ("analysis", "Easy."),
        ("final", "Noon."),
    ]


@pytest.mark.parametrize("recipient", ["python", "browser.search"])
def test_gpt_oss_calling_a_built_in_tool_that_was_not_offered_leaks_nothing(recipient):
    raw = (
        thought_text("harmony", "Look it up.")
        + f"<|channel|>analysis to={recipient} code<|message|>pears<|call|>"
    )
    with replay([raw], "--stream-interval", 20, dialect="harmony") as server:
        turns = [
            ask(server, api, request_body(api, "Pears?"), streamed)
            for api in APIS
            for streamed in (False, True)
        ]
    assert turns == [turns[0]] * len(turns)
    assert turns[0].reasoning.startswith("Look it up.")
    assert "<|" not in turns[0].reasoning + turns[0].text and recipient not in turns[0].text


def test_a_note_after_a_tool_result_opens_no_user_turn():
    messages = [
        {"role": "user", "content": "Tides?"},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tides", "input": {}}]},
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "noon"},
                {"type": "text", "text": "A note."},
            ],
        },
    ]
    with replay(["Noon."], dialect="gemma4") as server:
        prompt = prompt_text(server, "/v1/messages", messages=messages)
    assert prompt.count("<|turn>user") == 1 and "noon\nA note." in prompt
