"""--record and --replay."""

import json

import pytest
from support.apis import ask, request_body
from support.replay import replay, replay_arguments
from support.server import run, serve

CHAT = "/v1/chat/completions"
HELLO = request_body("chat", "Hi")


def test_a_recording_replays_as_it_was(tmp_path):
    record = tmp_path / "record.jsonl"
    bodies = [request_body("chat", "One\n"), request_body("chat", "Two", limit=4)]
    with replay(["<think>Hm.</think>First 🌊", "Second"], "--record", record) as server:
        turns = [ask(server, "chat", body, streamed=False) for body in bodies]
        lines = [json.loads(line) for line in record.read_text().splitlines()]
    assert [(line["version"], line["path"], line["finish"]) for line in lines] == [
        (1, CHAT, "stop"),
        (1, CHAT, "length"),
    ]
    assert lines[0]["body"]["messages"] == bodies[0]["messages"]
    with serve(*replay_arguments(tmp_path, ["unused"]), "--replay", record) as server:
        assert [ask(server, "chat", HELLO, streamed=True) for _ in range(4)] == turns * 2


def test_a_line_with_match_answers_only_prompts_that_hold_it():
    with replay([{"match": "pear", "raw": "P"}, "any"]) as server:
        texts = [
            server.post("/v1/completions", prompt=prompt)["choices"][0]["text"]
            for prompt in ["fig", "fig", "a pear"]
        ]
    assert texts == ["any", "any", "P"]


def test_a_script_may_have_a_bom_and_crlf(tmp_path):
    arguments = replay_arguments(tmp_path, [])
    (tmp_path / "script.jsonl").write_bytes(b'\xef\xbb\xbf{"raw": "A"}\r\n\r\n{"raw": "B"}')
    with serve(*arguments) as server:
        assert [choice["text"] for choice in server.post("/v1/completions", prompt="x", n=2)["choices"]] == [
            "A",
            "B",
        ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ('{"raw": "A"}\n{"raw"', "line 2"),
        ('{"text": "A"}', 'no "raw"'),
        ('{"version": 2, "raw": ""}', "version 2"),
    ],
)
def test_a_broken_script_is_refused_by_line(tmp_path, text, words):
    arguments = replay_arguments(tmp_path, [])
    (tmp_path / "script.jsonl").write_text(text)
    result = run("serve", *arguments, "--port", 0)
    assert result.returncode == 1 and words in result.stderr.splitlines()[-1]


VERSION_1 = r"""{"version":1,"raw":"<think>Hm.</think>Old<|im_end|>","finish":"stop","body":{}}
{"version":1,"raw":"Cut","finish":"length","path":"/v1/messages","body":null}
"""


def test_a_recording_of_version_1_replays(tmp_path):
    (tmp_path / "old.jsonl").write_text(VERSION_1)
    with serve(*replay_arguments(tmp_path, ["unused"]), "--replay", tmp_path / "old.jsonl") as server:
        first, second = (server.post(CHAT, **HELLO)["choices"][0] for _ in range(2))
    assert (first["message"]["reasoning"], first["message"]["content"]) == ("Hm.", "Old")
    assert (second["message"]["content"], second["finish_reason"]) == ("Cut", "length")
