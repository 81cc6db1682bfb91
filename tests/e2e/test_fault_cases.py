"""Each line of cases/faults.jsonl, exactly as it stands. They are inputs that an earlier release got wrong.

A line has `argv`, or `serve` with `path` and `body`. `expect` says what is right, and `check` what shows it.
"""

import json
import shutil

import pytest
from support import fault_models
from support.replay import write_script
from support.server import ROOT, run, serve
from support.templates import TEMPLATES

CASES = [json.loads(line) for line in (ROOT / "tests/e2e/cases/faults.jsonl").read_text().splitlines()]


def parameters(kind):
    """Those that load weights are slow."""
    return [
        pytest.param(case, id=case["id"], marks=[] if {"argv", "replay"} & set(case) else pytest.mark.slow)
        for case in CASES
        if kind in case
    ]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def workplace(case, tmp_path, monkeypatch):
    for name, text in case.get("files", {}).items():
        (tmp_path / name).write_text(text)
    shutil.copy(TEMPLATES / "qwen3.8.jinja", tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("case", parameters("argv"))
def test_a_command_line(case, workplace):
    result = run(*case["argv"])
    assert result.returncode == 0, result.stderr
    settings, wanted = json.loads(result.stdout), case["check"].get("settings", {})
    assert {key: settings[key] for key in wanted} == wanted
    assert "note" not in case["expect"] or "stores" in result.stderr


def observe(key, reply):
    choice = reply["choices"][0]
    if key == "text":
        return choice["text"] if "text" in choice else choice["message"]["content"] or ""
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [function | {"arguments": json.loads(function["arguments"])} for function in functions]


def counts_of_alternatives(logprobs):
    if "content" in logprobs:
        return [len(position["top_logprobs"]) for position in logprobs["content"]]
    return [len(position) for position in logprobs["top_logprobs"][1:]]


@pytest.mark.parametrize("case", parameters("serve"))
def test_a_request(case, workplace, smollm2, models):
    name, *flags = case["serve"]
    if "replay" in case:
        write_script(workplace / "script.jsonl", case["replay"])
        flags += ["--replay", "script.jsonl"]
    with serve(fault_models.make(name, smollm2, models), *flags) as server:
        reply = server.post(case["path"], **case["body"])
        text = json.dumps(reply, ensure_ascii=False)
        if case["path"].endswith("/render"):
            text = server.post("/detokenize", tokens=reply["token_ids"])["prompt"]
    check = dict(case["check"])
    assert [part for part in check.pop("has", []) if part not in text] == []
    assert [part for part in check.pop("lacks", []) if part in text] == []
    if "alternatives" in check:
        assert min(counts_of_alternatives(reply["choices"][0]["logprobs"])) >= check.pop("alternatives")
    if "only_tokens" in check:
        assert set() < set(reply["choices"][0]["token_ids"]) <= set(check.pop("only_tokens"))
    if case["id"] == "rerank-instruction":
        assert reply["results"][0]["index"] == 1
    assert {key: observe(key, reply) for key in check} == check
