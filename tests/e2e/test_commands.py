"""The subcommands other than `serve`, where they need no weights."""

import http.server
import json
import os
import threading

import pytest
from support.apis import TIDES, request_body
from support.replay import MODEL, call_text, replay, replay_arguments
from support.server import GPT2_CHAT, ROOT, run

GGML = ROOT / "build" / "ggml"


def test_help_version_and_a_mistyped_command():
    overview = run("--help").stdout
    for command in (
        "serve",
        "check",
        "download",
        "chat",
        "complete",
        "launch",
        "run-batch",
        "bench serve",
        "parse",
        "collect-env",
    ):
        assert command in overview
        assert run(*command.split(), "--help").stdout.startswith(f"Usage: sluice {command}")
    assert run("--version").stdout.startswith("sluice 0.")
    assert "Did you mean `sluice serve`?" in run("sevre").stderr


@pytest.mark.parametrize("chunk", [0, 1])
def test_parse(tmp_path, chunk):
    (tmp_path / "tools.json").write_text(json.dumps([{"type": "function", "function": TIDES}]))
    raw = "Hm.</think>Looking." + call_text("qwen3_coder", "tides", {"harbour": "007", "days": 2})
    flags = [
        "--dialect",
        "qwen3_coder",
        "--tools",
        tmp_path / "tools.json",
        "--starts-in",
        "reasoning",
        "--chunk",
        chunk,
    ]
    calls = [{"name": "tides", "arguments": {"harbour": "007", "days": 2}}]
    assert json.loads(run("parse", *flags, input=raw).stdout) == {
        "reasoning": "Hm.",
        "content": "Looking.",
        "tool_calls": calls,
    }
    assert json.loads(run("parse", *flags, "--finish", "length", input=raw[:-40]).stdout)["tool_calls"] == []
    assert "gemma4" in run("parse", "--dialect", "klingon", input="").stderr


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers["authorization"]))
        self.send_error(403)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.mark.parametrize(
    "command",
    [
        "download some/model --revision v7",
        "serve some/model --revision v7 --port 0 --log-level error",
        "serve . --tokenizer some/model --tokenizer-revision v7 --port 0 --log-level error",
    ],
)
def test_a_model_that_the_hub_refuses_is_exit_status_3(tmp_path, command):
    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        hub.asked = []
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "no_proxy": "127.0.0.1",
            "HF_HOME": str(tmp_path),
        }
        result = run(*command.split(), "--hf-token", "made-up", env=variables, cwd=tmp_path)
        hub.shutdown()
    assert (result.returncode, result.stderr.count("\n")) == (3, 1) and "some/model" in result.stderr
    assert hub.asked and all("v7" in path and key == "Bearer made-up" for path, key in hub.asked)


def test_download_prints_the_folder_in_the_cache_that_was_named(tmp_path):
    repository = tmp_path / "models--some--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (snapshot / name).write_text("{}")
    result = run("download", "some/model", "--download-dir", tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert result.stdout == f"{snapshot}\n", result.stderr


def test_complete_continues_each_line():
    with replay({"one": " two", "three": " four"}) as server:
        assert run("complete", "--url", server.url, input="one\r\n\nthree\n").stdout == " two\n four\n"
        assert run("complete", "--url", server.url, "-q", "three", "--max-tokens", 2).stdout == " f\n"


def test_complete_drops_control_characters():
    with replay(["a\x1b[2J\x07\tb"]) as server:
        assert run("complete", "--url", server.url, "-q", "one").stdout == "a[2J\tb\n"


def test_launch_hands_the_client_the_model_its_context_and_the_arguments(tmp_path):
    (tmp_path / "claude").write_text(
        '#!/bin/sh\necho "$ANTHROPIC_BASE_URL $ANTHROPIC_MODEL $CLAUDE_CODE_MAX_CONTEXT_TOKENS $*"\n'
    )
    (tmp_path / "claude").chmod(0o755)
    path = {"PATH": str(tmp_path)}
    with replay(["Hello."], "--max-model-len", 5000) as server:
        result = run("launch", "claude", "--url", server.url, "--", "-p", "--help", env=path)
        assert result.stdout == f"{server.url} {MODEL} 5000 -p --help\n"
        assert "cannot start codex" in run("launch", "codex", "--url", server.url, env=path).stderr
    assert "start `sluice serve` first" in run("launch", "claude", "--url", server.url, env=path).stderr


@pytest.mark.skipif(not GGML.exists(), reason="the build found no ggml")
@pytest.mark.parametrize(
    ("device", "advice"), [("tpu", "see docs/gpu.md"), ("cpu,ggml-cpu", "cpu cannot be one of several")]
)
def test_the_advice_on_a_device_fits_the_mistake(device, advice):
    result = run("serve", *GPT2_CHAT, "--port", 0, "--device", device, env={"SLUICE_GGML": str(GGML)})
    assert result.returncode == 2 and result.stderr.endswith(f"; {advice}\n"), result.stderr


def test_collect_env_hides_secrets():
    report = run("collect-env", env={"HF_TOKEN": "hf_secret", "VLLM_USE_V1": "1"}).stdout
    assert "instruction sets" in report and "VLLM_USE_V1=1" in report and "hf_secret" not in report


def batch_line(name, **changes):
    return json.dumps(
        {
            "custom_id": name,
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": request_body("chat", name),
            **changes,
        }
    )


def run_batch(folder, output):
    return run(
        "run-batch",
        *replay_arguments(folder, []),
        "--replay",
        folder / "own.jsonl",
        "-i",
        folder / "in.jsonl",
        "-o",
        output,
    )


def answers(output):
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    return [
        (
            line["custom_id"],
            line["error"]["message"]
            if line["error"]
            else line["response"]["body"]["choices"][0]["message"]["content"],
        )
        for line in lines
    ]


def test_a_bad_line_of_a_batch_fails_alone(tmp_path):
    lines = [
        batch_line("first"),
        "{oops",
        "",
        batch_line("url", url="/pause"),
        batch_line("body", body={}),
        batch_line("last"),
    ]
    (tmp_path / "in.jsonl").write_text("\ufeff" + "\r\n".join(lines))
    (tmp_path / "own.jsonl").write_text('{"raw": "Hello."}')
    assert run_batch(tmp_path, tmp_path / "out.jsonl").returncode == 0
    first, broken, url, body, last = answers(tmp_path / "out.jsonl")
    assert (first, body, last) == (("first", "Hello."), ("body", "messages is required"), ("last", "Hello."))
    assert broken[1].startswith("line 2: ") and url[1].startswith("line 4: url must be one of")


def test_an_empty_batch_is_refused(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n")
    assert "holds no requests" in run_batch(tmp_path, tmp_path / "out.jsonl").stderr


def test_a_stopped_batch_resumes_and_runs_changed_lines_again(tmp_path):
    output = tmp_path / "out.jsonl"
    (tmp_path / "in.jsonl").write_text("\n".join(map(batch_line, ["kept", "old"])))
    (tmp_path / "own.jsonl").write_text('{"raw": "Before."}')
    output.mkdir()  # the run stops where it would write its results
    assert run_batch(tmp_path, output).returncode == 1
    output.rmdir()
    with open(f"{output}.partial", "a") as journal:
        journal.write('{"id": "cut')
    (tmp_path / "in.jsonl").write_text("\n".join(map(batch_line, ["kept", "new"])))
    (tmp_path / "own.jsonl").write_text('{"raw": "After."}')
    assert "resuming: 1 of 2" in run_batch(tmp_path, output).stderr
    assert answers(output) == [("kept", "Before."), ("new", "After.")]
    assert not os.path.exists(f"{output}.partial")


def test_a_journal_of_version_1_resumes(tmp_path):
    replay_arguments(tmp_path, ["Run again."])
    (tmp_path / "in.jsonl").write_text(
        '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "a"}}'
    )
    result = (
        '{"id":"batch_req_223eef9ed9f45b84_1","custom_id":"a","response":{"status_code":200},"error":null}\n'
    )
    (tmp_path / "out.jsonl.partial").write_text("\n" + result)
    run("run-batch", ".", "--replay", "script.jsonl", "-i", "in.jsonl", "-o", "out.jsonl", cwd=tmp_path)
    assert (tmp_path / "out.jsonl").read_text() == result


@pytest.mark.parametrize(("answer", "verdict"), [("It is 17 degrees.", "ok"), ("No idea.", "FAILED")])
def test_check_judges_a_thinking_turn_and_a_tool_loop(tmp_path, answer, verdict):
    script = [
        {"match": "17 + 25", "raw": "<think>Add.</think>42"},
        {"match": "Oslo", "raw": call_text("hermes", "get_temperature", {"city": "Oslo"})},
        {"match": "Celsius", "raw": answer},
        *({"match": match, "raw": "Paris"} for match in ("France", "Bread")),
    ]
    table = run("check", *replay_arguments(tmp_path, script)).stdout
    assert "| thinking turn | ok |" in table and f"| tool loop | {verdict} |" in table
    assert "| cache hit | FAILED |" in table


@pytest.mark.parametrize(("answer", "verdict"), [("It is 17 degrees.", "ok"), ("No idea.", "skipped")])
def test_check_tries_a_tool_loop_where_the_template_has_no_tools(tmp_path, answer, verdict):
    script = {"Oslo": call_text("hermes", "get_temperature", {"city": "Oslo"}), "Celsius": answer}
    template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    table = run(
        "check", *replay_arguments(tmp_path, script, published=True), "--chat-template", template
    ).stdout
    assert "dialect none" in table and f"| tool loop | {verdict} |" in table and answer in table
