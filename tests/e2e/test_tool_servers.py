"""Hosted tools: a scripted model, and servers made with the official MCP SDK."""

import contextlib
import json
import threading
from types import SimpleNamespace
from unittest import mock

import anyio
import pytest
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from openai.types.responses import Response
from starlette.responses import Response as Reply
from support.replay import MODEL, answer_text, call_text, replay, replay_arguments, thought_text
from support.server import free_port, run, wait_for
from support.vocabularies import o200k_file

CODE = ' x = "ä"\nprint(x)\n'
PYTHON, BROWSER = {"type": "code_interpreter", "container": {"type": "auto"}}, {"type": "web_search"}
TIDES = {"type": "mcp", "server_label": "tides"}
CALLS = []
RELEASE = threading.Event()

python = MCPServer("python", instructions="Runs code.\nIt keeps its state.")
browser = MCPServer("browser", instructions="Tool for browsing.")
tides = MCPServer("tides")


@python.tool(name="python", meta={"include_in_prompt": False})
def run_code(code: str) -> str:
    CALLS.append(code)
    return "printed <|end|>"


@browser.tool(description="Searches the web.")
def search(query: str, context: Context, topn: int = 10, source: str | None = None) -> str:
    CALLS.append(context.request_context.request.headers["mcp-session-id"])
    return f"found {query}"


@tides.tool()
async def height(port: str) -> str:
    CALLS.append(port)
    if port == "Atlantis":
        raise ToolError("no such port")
    while port == "Slow" and not RELEASE.is_set():
        await anyio.sleep(0.05)
    return "m" * 100_000 if port == "Deep" else "four metres"


@tides.tool()
def drain() -> str:
    return "drained"


@contextlib.contextmanager
def hosting(app):
    options = {"log_level": "critical", "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(app, port=free_port(), **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    wait_for(lambda: server.started)
    try:
        yield f"127.0.0.1:{server.config.port}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def addresses():
    with (
        hosting(python.sse_app()) as old,
        hosting(browser.streamable_http_app()) as streaming,
        hosting(tides.streamable_http_app(json_response=True, stateless_http=True)) as plain,
    ):
        yield f"{old},http://{streaming}/mcp,http://{plain}/mcp"


@pytest.fixture
def scripted(addresses):
    CALLS.clear()
    RELEASE.clear()

    def start(script, *flags, dialect="harmony"):
        # A template with these markers stands for gpt-oss's, whose prompts sluice writes itself.
        template = ["--chat-template", "{{ '<|channel|><|message|>' }}"] if dialect == "harmony" else []
        return replay(script, "--tool-server", addresses, *template, *flags, dialect=dialect)

    yield start
    RELEASE.set()


def call(name, **arguments):
    return f"<|channel|>analysis to={name} <|constrain|>json<|message|>{json.dumps(arguments)}<|call|>"


ANSWER = answer_text("harmony", "Done.")
TURNS = [
    thought_text("harmony", "Look it up.") + call("browser.search", query="tide"),
    f" to=python<|channel|>analysis code<|message|>{CODE}<|call|>",
    call("tides.height", port="Brest"),
    call("browser.search", query="moon"),
    ANSWER,
]


def test_a_loop_over_three_servers_whole_and_streamed(scripted):
    with scripted(TURNS) as server:
        request = {"model": MODEL, "input": "Hi", "tools": [PYTHON, BROWSER, TIDES]}
        whole = server.openai.responses.create(**request)
        prompt_tokens = server.metric("vllm:prompt_tokens_total")
        assert whole.usage.input_tokens == prompt_tokens
        assert whole.usage.output_tokens == server.metric("vllm:generation_tokens_total")
        with server.openai.responses.stream(**request) as stream:
            events = [event.type for event in stream]
            streamed = stream.get_final_response()

    for response in (whole, streamed):
        thought, searched, ran, asked, _, _ = response.output
        assert (response.status, response.output_text) == ("completed", "Done.")
        assert {item.status for item in response.output} == {"completed"}
        assert thought.content[0].text == "Look it up."
        assert (searched.type, searched.action.query) == ("web_search_call", "tide")
        assert (ran.type, ran.code, ran.outputs[0].logs) == ("code_interpreter_call", CODE, "printed <|end|>")
        assert (asked.type, asked.server_label, asked.name) == ("mcp_call", "tides", "height")
        assert asked.output == "four metres"
    first, second = CALLS[0], CALLS[4]
    assert first != second
    assert [first, CODE, "Brest", first, second, CODE, "Brest", second] == CALLS
    for kind in ("web_search_call", "code_interpreter_call", "mcp_call"):
        assert events.index(f"response.{kind}.in_progress") < events.index(f"response.{kind}.completed")


def test_the_prompts_are_those_of_openai_harmony(scripted):
    o200k_file()
    import openai_harmony as harmony

    with scripted([*TURNS[:2], call_text("harmony", "ask", {})]) as server:
        tools = [PYTHON, BROWSER, {"type": "function", "name": "ask", "description": "Asks."}]
        first = server.post("/v1/responses", input="Hi", tools=tools)
        assert first["output"][-1]["type"] == "function_call"
        request = {"input": [{"role": "user", "content": "Hi"}, *first["output"][:-1]], "tools": tools}
        tokens = server.post("/v1/responses/render", **request)["token_ids"]
        text = server.post("/detokenize", tokens=tokens)["prompt"]
        # That is the prompt that the loop's last turn had.
        earlier = [
            server.post("/v1/responses/input_tokens", **request | {"input": request["input"][:n]})
            for n in (1, 3)
        ]
        assert first["usage"]["input_tokens"] == len(tokens) + sum(count["input_tokens"] for count in earlier)

    def said(role, text, name=None):
        author = harmony.Author.new(role, name) if name else harmony.Author(role=role)
        return harmony.Message.from_author_and_content(author, text).with_channel("analysis")

    properties = {
        "query": {"type": "string"},
        "topn": {"type": "integer", "default": 10},
        "source": {"type": "string"},
    }
    schema = {"type": "object", "properties": properties, "required": ["query"]}
    function = harmony.ToolDescription.new("search", "Searches the web.", schema)
    system = harmony.SystemContent.new().with_conversation_start_date(text.split("Current date: ")[1][:10])
    for name, server, functions in [("python", python, []), ("browser", browser, [function])]:
        system = system.with_tools(
            harmony.ToolNamespaceConfig(name=name, description=server.instructions, tools=functions)
        )
    role = harmony.Role
    developer = harmony.DeveloperContent.new().with_function_tools(
        [harmony.ToolDescription.new("ask", "Asks.")]
    )
    messages = [
        harmony.Message.from_role_and_content(role.SYSTEM, system),
        harmony.Message.from_role_and_content(role.DEVELOPER, developer),
        harmony.Message.from_role_and_content(role.USER, "Hi"),
        said(role.ASSISTANT, "Look it up."),
        said(role.ASSISTANT, first["output"][1]["arguments"])
        .with_recipient("browser.search")
        .with_content_type("<|constrain|>json"),
        said(role.TOOL, "found tide", "browser.search").with_recipient("assistant"),
        said(role.ASSISTANT, CODE).with_recipient("python"),
        said(role.TOOL, "printed <|end|>", "python").with_recipient("assistant"),
    ]
    conversation = harmony.Conversation.from_messages(messages)
    encoding = harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)
    assert text == encoding.decode(encoding.render_conversation_for_completion(conversation, role.ASSISTANT))
    end = 258  # in the scripted model's vocabulary; the tool's own <|end|> stays text
    assert tokens.count(end) == text.count("<|end|>") - 1


def test_another_dialect_gets_them_as_functions(scripted):
    with scripted([call_text("hermes", "python", {"code": CODE}), "Done."], dialect="hermes") as server:
        response = server.openai.responses.create(model=MODEL, input="Hi", tools=[PYTHON])
    assert (response.output[0].code, response.output_text, CALLS) == (CODE, "Done.", [CODE])


def test_the_loop_is_bounded(scripted):
    again = call("tides.height", port="Brest")
    with scripted([again, again, ANSWER, again, ANSWER, again], "--max-tool-calls", 2) as server:
        for limit, calls in [(9, 2), (1, 1)]:
            response = server.post("/v1/responses", input="Hi", tools=[TIDES], max_tool_calls=limit)
            assert [item["type"] for item in response["output"]] == ["mcp_call"] * calls + ["message"]
    with scripted([again], "--max-tool-calls", 3, "--no-constrain-tool-calls") as server:
        CALLS.clear()
        server.post("/v1/responses", input="Hi", tools=[TIDES])
        assert len(CALLS) == 3
        response = server.post("/v1/responses", input="Hi", tools=[TIDES], max_output_tokens=100)
        assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", 100)


def test_failures_are_results_that_the_model_reads(scripted):
    script = [call("tides.height", port=port) for port in ("Atlantis", "Slow", "Deep")]
    script = [script[0], {"match": "no such port", "raw": script[1]}, {"match": "in time", "raw": script[2]}]
    with scripted(script, "--tool-timeout", 2, "--max-model-len", 9000) as server:
        response = server.post("/v1/responses", input="Hi", tools=[TIDES])
    Response.model_validate(response, strict=True)
    refused, late, long = response["output"]
    assert refused["status"] == late["status"] == "failed" and "127.0.0.1" not in late["error"]["content"]
    assert long["output"] == "m" * 65536 + "\n[cut off]" and response["status"] == "incomplete"


def test_slow_tools_hold_up_no_other_request_and_can_be_cancelled(scripted):
    with scripted({"Wait": call("tides.height", port="Slow"), "Quick": ANSWER}) as server:
        waiting = [
            server.post("/v1/responses", input="Wait", tools=[TIDES], background=True) for _ in range(6)
        ]
        wait_for(lambda: len(CALLS) == 6)
        assert server.post("/v1/responses", input="Quick")["status"] == "completed"
        for response in waiting:
            assert server.post(f"/v1/responses/{response['id']}/cancel")["status"] == "cancelled"
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_response_that_waits_for_a_tool_keeps_its_place_in_the_queue(scripted):
    script = {"four metres": ANSWER, "Wait": call("tides.height", port="Slow")}
    body = {"input": "Wait", "tools": [TIDES], "background": True}
    with scripted(script, "--max-num-queued-reqs", 1) as server:
        url = "/v1/responses/" + server.post("/v1/responses", **body)["id"]
        wait_for(lambda: CALLS)
        assert server.http.get("/load").json()["server_load"] == 1
        assert server.http.post("/v1/responses", json=body).status_code == 429
        RELEASE.set()
        wait_for(lambda: server.http.get(url).json()["status"] == "completed")
        assert server.http.get("/load").json()["server_load"] == 0


def test_only_the_tools_that_a_request_asks_for_are_run(scripted):
    with scripted(
        [call("tides.drain") + "<|start|>assistant" + ANSWER], "--no-constrain-tool-calls"
    ) as server:
        response = server.post("/v1/responses", input="Hi", tools=[TIDES | {"allowed_tools": ["height"]}])
        assert "mcp_call" not in [item["type"] for item in response["output"]]
        assert server.post("/v1/responses", input="Hi", tools=[TIDES])["output"][0]["output"] == "drained"
        for fields, words in [
            ({"server_label": "other"}, '(python, browser, tides), but is "other"'),
            ({"require_approval": "always"}, "require_approval must be one of never"),
        ]:
            reply = server.http.post("/v1/responses", json={"input": "Hi", "tools": [TIDES | fields]})
            assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_long_session_id_is_sent_back_whole():
    session = SimpleNamespace(hex="s" * 900)
    with (
        mock.patch("mcp.server.streamable_http_manager.uuid4", return_value=session),
        hosting(MCPServer("signed").streamable_http_app()) as address,
        replay(["Hello."], "--tool-server", f"http://{address}/mcp") as server,
    ):
        assert "the tool server signed has" in server.log()


def test_a_server_that_cannot_be_used_stops_the_start(tmp_path, addresses):
    old = addresses.split(",")[0]
    for given, words in [
        (f"http://{old}/wrong", "status 404"),
        (f"{old},{old}", '"python", is empty or taken'),
    ]:
        result = run("serve", *replay_arguments(tmp_path, ["a"]), "--port", 0, "--tool-server", given)
        assert result.returncode != 0 and words in result.stderr, result.stderr


def test_a_server_that_redirects_and_wants_headers():
    guarded = MCPServer("tides")

    @guarded.tool()
    def caller(context: Context) -> str:
        return context.request_context.request.headers["x-user"]

    inner = guarded.streamable_http_app()

    async def app(scope, receive, send):
        if scope["type"] == "http" and dict(scope["headers"]).get(b"authorization") != b"Bearer operator":
            await Reply(status_code=401)(scope, receive, send)
        elif scope.get("path") in ("/old", "/away"):
            target = "/mcp" if scope["path"] == "/old" else f"http://localhost:{scope['server'][1]}/mcp"
            await Reply(status_code=307, headers={"location": target})(scope, receive, send)
        else:
            await inner(scope, receive, send)

    with hosting(app) as address:

        def flags(path):
            url = f"http://{address}{path}"
            return [
                "--tool-server",
                url,
                "--tool-server-headers",
                json.dumps({url: {"Authorization": "Bearer operator"}}),
            ]

        with replay([call_text("hermes", "tides.caller", {}), "Done."], *flags("/old")) as server:
            tool = TIDES | {"headers": {"X-User": "client-secret"}, "authorization": "other"}
            reply = server.post("/v1/responses", input="Who?", tools=[tool])
            assert reply["output"][0]["output"] == "client-secret" and reply["tools"] == [TIDES]
            broken = TIDES | {"headers": {"X-User": "a\r\nHost: b"}}
            assert (
                server.http.post("/v1/responses", json={"input": "Who?", "tools": [broken]}).status_code
                == 400
            )
            assert "operator" not in server.log()
        with (
            pytest.raises(AssertionError, match="redirects to another origin"),
            replay(["Done."], *flags("/away")),
        ):
            pass
