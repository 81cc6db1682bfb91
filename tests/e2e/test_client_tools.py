"""Every item, part and tool that holds text reaches the model, and calls come back in the client's type."""

import base64
import json

import pydantic
import pytest
from anthropic.types.beta import BetaMessage
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseInputItemParam, ResponseOutputItem
from support.apis import TIDES, prompt_text, stream
from support.replay import call_text, replay, replay_arguments, thought_text
from support.server import run

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
USER = {"role": "user", "content": "cwd is /srv/app"}
WORD = "marigold"
FILE = base64.b64encode(f"The code is {WORD}.".encode()).decode()
PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}
CLICK = {"type": "click", "x": 3, "y": 4, "button": "left"}
SCRIPT = {
    "[shell]": call_text("hermes", "shell", {"commands": ["ls"]}),
    "[local_shell]": call_text("hermes", "local_shell", {"command": ["ls"]}),
    "[apply_patch]": call_text("hermes", "apply_patch", PATCH),
    "[computer": call_text("hermes", "computer", CLICK),
    "[tool_search]": call_text("hermes", "tool_search", {"query": "tides"}),
    "[custom]": call_text("hermes", "note", {"input": 'a "b"\n'}),
    "[bash]": call_text("hermes", "bash", {"command": "ls"}),
    "[toolset]": call_text("hermes", "browser__navigate", {"url": "a.example"}),
    "[mixed]": thought_text("hermes", "Hm.") + "Né." + call_text("hermes", "tides", {"harbour": "N"}),
    "cwd is": "Done.",
}


@pytest.fixture(scope="module")
def server():
    with replay(SCRIPT, "--max-model-len", "64k") as running:
        yield running


@pytest.mark.parametrize(
    ("tool", "offered", "expected"),
    [
        ({"type": "shell", "environment": {"type": "local"}}, "commands", {"action": {"commands": ["ls"]}}),
        ({"type": "local_shell"}, "command", {"action": {"type": "exec", "command": ["ls"], "env": {}}}),
        ({"type": "apply_patch"}, "diff", {"operation": PATCH}),
        ({"type": "computer"}, "keypress", {"actions": [CLICK]}),
        (
            {"type": "computer_use_preview", "display_width": 800, "display_height": 600},
            "800 by 600",
            {"action": CLICK},
        ),
        ({"type": "tool_search", "execution": "client"}, "query", {"arguments": {"query": "tides"}}),
    ],
    ids=lambda value: value.get("type", "") if isinstance(value, dict) else "",
)
def test_a_built_in_tool_of_responses_is_offered_called_and_read_back(server, tool, offered, expected):
    name = tool["type"].removesuffix("_use_preview")
    body = {"input": f"[{tool['type']}]", "tools": [tool]}
    prompt = prompt_text(server, RESPONSES, **body)
    assert f'"name": "{name}"' in prompt and offered in prompt

    (item,) = server.post(RESPONSES, **body)["output"]
    typed = pydantic.TypeAdapter(ResponseOutputItem).validate_python(item, strict=True)
    assert typed.type == name + "_call" and expected.items() <= typed.model_dump(exclude_none=True).items()
    done = [
        event["item"] for event in stream(server, RESPONSES, **body) if event["type"].endswith("item.done")
    ]
    assert [each | {"id": 0, "call_id": 0} for each in done] == [item | {"id": 0, "call_id": 0}]

    history = prompt_text(server, RESPONSES, input=[USER, item])
    assert f'{{"name": "{name}", "arguments": {{"' in history and "null" not in history


def text_part(kind="input_text"):
    return [{"type": kind, "text": WORD}]


SHELL_OUTPUT = {"stdout": "", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}
AGENT = {"type": "agent_message", "author": "/main", "recipient": "/main/helper"}
FUNCTION = {"type": "function", "name": "f", "parameters": {}, "strict": False}
ITEMS = [
    ("user", AGENT | {"content": text_part()}),
    ("user", AGENT | {"content": [{"type": "encrypted_content", "encrypted_content": WORD}]}),
    (
        "user",
        {"role": "user", "content": [{"type": "input_file", "file_data": "data:text/plain;base64," + FILE}]},
    ),
    ("user", {"type": "current_time_reminder", "id": "t", "current_time": WORD}),
    ("user", {"type": "mcp_approval_response", "approval_request_id": "r", "approve": False, "reason": WORD}),
    (
        "user",
        {
            "type": "mcp_list_tools",
            "id": "l",
            "server_label": "s",
            "tools": [{"name": WORD, "input_schema": {}}],
        },
    ),
    ("tool", {"type": "shell_call_output", "call_id": "c", "output": [SHELL_OUTPUT | {"stdout": WORD}]}),
    ("tool", {"type": "shell_call_output", "call_id": "c", "output": [SHELL_OUTPUT | {"stderr": WORD}]}),
    ("tool", {"type": "local_shell_call_output", "id": "c", "output": WORD}),
    ("tool", {"type": "apply_patch_call_output", "call_id": "c", "status": "failed", "output": WORD}),
    ("tool", {"type": "custom_tool_call_output", "call_id": "c", "output": text_part()}),
    ("tool", {"type": "program_output", "id": "p", "call_id": "c", "result": WORD, "status": "completed"}),
    (
        "tool",
        {
            "type": "file_search_call",
            "id": "f",
            "queries": [],
            "status": "completed",
            "results": [{"text": WORD}],
        },
    ),
    (
        "tool",
        {"type": "code_interpreter_call", "id": "i", "code": "1", "container_id": "k", "status": "completed"}
        | {"outputs": [{"type": "logs", "logs": WORD}]},
    ),
    (
        "assistant",
        {
            "type": "web_search_call",
            "id": "w",
            "status": "completed",
            "action": {"type": "search", "query": WORD},
        },
    ),
    ("assistant", {"type": "program", "id": "p", "call_id": "c", "code": WORD, "fingerprint": "f"}),
    (
        "assistant",
        {
            "type": "multi_agent_call",
            "call_id": "c",
            "action": "spawn_agent",
            "arguments": f'{{"a":"{WORD}"}}',
        },
    ),
    (
        "system",
        {"type": "configuration_update", "tools": {"add": [{"definition": FUNCTION | {"name": WORD}}]}},
    ),
]


def role_of_word(prompt):
    assert "omitted" not in prompt and WORD in prompt, prompt
    return prompt[: prompt.index(WORD)].split("<|im_start|>")[-1].split("\n")[0]


@pytest.mark.parametrize(("role", "item"), ITEMS, ids=[item.get("type", "file") for _, item in ITEMS])
def test_the_text_of_each_item_reaches_the_model(server, role, item):
    if "agent" not in item.get("type", ""):  # those are in the SDK's beta types
        pydantic.TypeAdapter(ResponseInputItemParam).validate_python(item)
    assert role_of_word(prompt_text(server, RESPONSES, input=[USER, item])) == role


def test_a_shell_result_has_its_exit_code_and_a_namespace_its_description(server):
    outputs = [SHELL_OUTPUT | {"stdout": "a.py b.py"}, SHELL_OUTPUT | {"outcome": {"type": "timeout"}}]
    tools = [{"type": "namespace", "name": "sea", "description": WORD, "tools": [FUNCTION]}]
    item = {"type": "shell_call_output", "call_id": "c", "output": outputs}
    prompt = prompt_text(server, RESPONSES, input=[USER, item], tools=tools)
    assert "a.py b.py\n[exit code 0]\n[timed out]" in prompt and WORD in prompt


def test_a_configuration_update_removes_a_tool_and_sets_the_format(server):
    update = {"type": "configuration_update", "tools": {"remove": [{"type": "function", "name": "f"}]}}
    update["text"] = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "null"}}}
    body = {"input": [USER, update], "tools": [FUNCTION, FUNCTION | {"name": "g"}]}
    prompt = prompt_text(server, RESPONSES, **body)
    assert '"name": "g"' in prompt and '"name": "f"' not in prompt
    sampling = server.post(RESPONSES + "/render", **body)["sampling_params"]
    assert sampling["structured_outputs"] == {"json": '{"type":"null"}'}


def test_previous_input_messages_carry_a_harmony_conversation_on():
    script = [thought_text("harmony", "Hm.") + call_text("harmony", "tides", {"harbour": "Marram"})]
    with replay(script, "--chat-template", "{{ '<|channel|><|message|>' }}", dialect="harmony") as server:
        tools = [{"type": "function", **TIDES}]
        first = server.post(RESPONSES, input=WORD, tools=tools, enable_response_messages=True)
        result = {"role": "tool", "name": "functions.tides", "content": "At six."}
        earlier = [*first["input_messages"], *first["output_messages"], result]
        output = {
            "type": "function_call_output",
            "call_id": first["output"][-1]["call_id"],
            "output": "At six.",
        }
        expected = prompt_text(
            server, RESPONSES, input=[output], tools=tools, previous_response_id=first["id"]
        )
        assert (
            prompt_text(server, RESPONSES, input=[], tools=tools, previous_input_messages=earlier) == expected
        )
        assert all(text in expected for text in (WORD, "Hm.", "Marram", "At six."))
        earlier = [{"author": {"role": "user"}, "content": text_part("text")}]
        assert WORD in prompt_text(server, RESPONSES, input="Go on.", previous_input_messages=earlier)


def test_logprobs_of_a_response_cover_its_text_and_nothing_else(server):
    body = {"input": "[mixed]", "tools": [{"type": "function", **TIDES}], "top_logprobs": 1}
    body["include"] = ["message.output_text.logprobs"]
    whole = Response.model_validate(server.post(RESPONSES, **body))
    entries = whole.output[1].content[0].logprobs
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == whole.output_text == "Né."
    deltas = [
        event for event in stream(server, RESPONSES, **body) if event["type"].endswith("output_text.delta")
    ]
    assert [entry for event in deltas for entry in event["logprobs"]] == [
        each.model_dump() for each in entries
    ]


def test_a_cut_off_call_still_ends_its_arguments(server):
    events = stream(
        server, RESPONSES, input="[bash]", tools=[FUNCTION | {"name": "bash"}], max_output_tokens=45
    )
    (done,) = (event for event in events if event["type"] == "response.function_call_arguments.done")
    (item,) = events[-1]["response"]["output"]
    assert (item["status"], item["arguments"]) == ("incomplete", done["arguments"])


def test_a_custom_tool_in_a_chat(server):
    body = {
        "messages": [{"role": "user", "content": "[custom]"}],
        "tools": [{"type": "custom", "custom": {"name": "note"}}],
    }
    reply = server.post(CHAT, **body)
    (call,) = ChatCompletion.model_validate(reply).choices[0].message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "note", 'a "b"\n')
    deltas = [chunk["choices"][0]["delta"] for chunk in stream(server, CHAT, **body)[:-1]]
    assert [each["custom"] for delta in deltas for each in delta.get("tool_calls", [])] == [
        call.custom.model_dump()
    ]
    history = prompt_text(server, CHAT, messages=[USER, reply["choices"][0]["message"]])
    assert r'"arguments": {"input": "a \"b\"\n"}' in history


@pytest.mark.parametrize(
    ("tool", "words"),
    [
        ({"type": "bash_20250124", "name": "bash"}, ["command", "restart"]),
        ({"type": "text_editor_20250124", "name": "str_replace_editor"}, ["undo_edit", "old_str"]),
        (
            {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
            ["insert_text", "view_range"],
        ),
        ({"type": "memory_20250818", "name": "memory"}, ["/memories", "new_path"]),
        (
            {
                "type": "computer_20250124",
                "name": "computer",
                "display_width_px": 800,
                "display_height_px": 600,
            },
            ["800 by 600", "left_click"],
        ),
        ({"name": "f", "input_schema": {}, "input_examples": [{"a": WORD}]}, [WORD]),
    ],
    ids=["bash", "old editor", "editor", "memory", "computer", "examples"],
)
def test_anthropics_client_tools_are_offered(server, tool, words):
    prompt = prompt_text(server, MESSAGES, messages=[USER], tools=[tool])
    assert all(word in prompt for word in [f'"name": "{tool["name"]}"', *words]), prompt


def test_calls_to_anthropics_client_tools_come_back_in_their_form(server):
    toolset = {"type": "browser_toolset_20260801", "configs": {"find": {"enabled": False}}}
    tools = [{"type": "bash_20250124", "name": "bash"}, toolset]
    calls = []
    for marker in ("[bash]", "[toolset]"):
        reply = server.post(MESSAGES, messages=[{"role": "user", "content": marker}], tools=tools)
        calls += [
            (block.toolset_name, block.name, block.input)
            for block in BetaMessage.model_validate(reply).content
        ]
    assert calls == [(None, "bash", {"command": "ls"}), ("browser", "navigate", {"url": "a.example"})]
    prompt = prompt_text(
        server, MESSAGES, messages=[USER, {"role": "assistant", "content": reply["content"]}], tools=tools
    )
    assert (
        prompt.count('"browser__navigate"') == 2
        and "browser__find" not in prompt
        and "javascript" not in prompt
    )


def result(kind, content):
    return {"type": kind + "_tool_result", "tool_use_id": "s", "content": content}


DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": WORD}}
BLOCKS = [
    (
        "assistant",
        "assistant",
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": WORD}},
    ),
    (
        "assistant",
        "assistant",
        {"type": "mcp_tool_use", "id": "s", "name": "f", "server_name": WORD, "input": {}},
    ),
    ("assistant", "assistant", {"type": "compaction", "content": WORD}),
    (
        "assistant",
        "tool",
        result("web_search", [{"type": "web_search_result", "title": WORD, "encrypted_content": "omitted"}]),
    ),
    ("assistant", "tool", result("web_fetch", {"type": "web_fetch_result", "url": "u", "content": DOCUMENT})),
    (
        "assistant",
        "tool",
        result("bash_code_execution", {"type": "bash_code_execution_result", "stdout": WORD}),
    ),
    ("assistant", "tool", result("advisor", {"type": "advisor_result", "text": WORD})),
    ("assistant", "tool", result("mcp", text_part("text"))),
    (
        "user",
        "tool",
        result("", [{"type": "browser_state", "tabs": [{"title": WORD}]}]) | {"type": "tool_result"},
    ),
    (
        "user",
        "user",
        {"type": "document", "source": {"type": "base64", "media_type": "text/plain", "data": FILE}},
    ),
    (
        "system",
        "system",
        {
            "type": "tool_addition",
            "tool": {"type": "tool_definition", "definition": {"name": WORD, "input_schema": {}}},
        },
    ),
]


@pytest.mark.parametrize(("sender", "role", "block"), BLOCKS, ids=[block["type"] for *_, block in BLOCKS])
def test_the_text_of_each_anthropic_block_reaches_the_model(server, sender, role, block):
    messages = [USER, {"role": sender, "content": [block]}, USER]
    assert role_of_word(prompt_text(server, MESSAGES, messages=messages)) == role


@pytest.mark.parametrize(
    ("sent", "shown"),
    [("ipython", "tool"), ("model", "assistant"), ("System", "system"), ("narrator", "user")],
)
def test_other_families_roles_are_the_nearest_of_ours(server, sent, shown):
    assert role_of_word(prompt_text(server, CHAT, messages=[USER, {"role": sent, "content": WORD}])) == shown


def test_documents_reach_a_template_that_has_no_place_for_them(server):
    assert role_of_word(prompt_text(server, CHAT, messages=[USER], documents=[{"text": WORD}])) == "system"


def test_each_ignored_field_is_logged_once(server):
    body = {
        "input": [USER | {"mood": "calm"}],
        "reasoning": {"effort": "low", "summary": "auto"},
        "flavour": 1,
    }
    for _ in range(2):
        server.post(RESPONSES, **body, tools=[{"type": "file_search"}], temperature=1, input_=None)
    lines = [
        line.split("/v1/responses ignores ")[1]
        for line in server.log().splitlines()
        if "responses ignores" in line
    ]
    expected = ['the field "flavour"', 'the field "input[].mood"', 'the field "reasoning.summary"']
    expected += ['tools of the type "file_search"']
    assert [lines.count(line) for line in expected] == [1] * 4
    assert not any(word in line for line in lines for word in ("temperature", "effort", "input_", "content"))


def test_a_template_that_names_a_role_and_documents_gets_them_as_they_are():
    template = (
        "{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}{{ documents[0].text if documents }}"
    )
    with replay(["Done."], "--chat-template", template + "{{ 'control' if false }}") as server:
        messages = [{"role": "control", "content": "thinking"}, USER]
        prompt = prompt_text(server, CHAT, messages=messages, documents=[{"text": WORD}])
    assert prompt == f"control=thinking;user={USER['content']};{WORD}"


def test_a_batch_logs_an_ignored_field_once_too(tmp_path):
    line = {"url": CHAT, "body": {"messages": [USER], "flavour": 1}}
    requests = tmp_path / "requests.jsonl"
    requests.write_text("".join(json.dumps(line | {"custom_id": name}) + "\n" for name in "ab"))
    model = replay_arguments(tmp_path, ["Done."])
    result = run("run-batch", *model, "-i", requests, "-o", tmp_path / "results.jsonl")
    assert result.stderr.count('ignores the field "flavour"') == 1, result.stderr
