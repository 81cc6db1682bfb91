"""`sluice chat` and `sluice bench serve` against a real model."""

import json

import pytest
from support.server import GPT2_CHAT, run, serve


@pytest.fixture(scope="module")
def server():
    with serve(
        *GPT2_CHAT, "--override-generation-config", '{"temperature": 0, "max_new_tokens": 12}'
    ) as running:
        yield running


def test_chat_prints_the_reply(server):
    question = "What is the capital of France?"
    reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": question}])
    result = run("chat", "--url", server.url, input=question + "\n")
    assert result.returncode == 0, result.stderr
    assert reply["usage"]["completion_tokens"] == 12
    assert reply["choices"][0]["message"]["content"].strip() in result.stdout


def test_bench_counts_every_token(server):
    sizes = ["--random-input-len", 20, "--random-prefix-len", 64, "--random-output-len", 5]
    result = run("bench", "serve", "--base-url", server.url, "--num-prompts", 4, *sizes, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (4 * 84, 4 * 5)
    assert report["total_cached_tokens"] >= 3 * 64
    assert 0 < report["median_ttft_ms"] < report["median_e2el_ms"]
