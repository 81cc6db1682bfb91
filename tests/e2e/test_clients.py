"""`sluice chat` and `sluice bench serve` against a real model."""

import json

import pytest
from support.server import SMOLLM2, run, serve


@pytest.fixture(scope="module")
def server():
    with serve(SMOLLM2, "--override-generation-config", '{"temperature": 0}') as running:
        yield running


def test_chat_prints_the_reply(server):
    question = "What is the capital of France? Answer in one sentence."
    result = run("chat", "--url", server.url, input=question + "\n")
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout


def test_bench_counts_every_token(server):
    sizes = ["--random-input-len", 20, "--random-prefix-len", 64, "--random-output-len", 5]
    result = run("bench", "serve", "--base-url", server.url, "--num-prompts", 4, *sizes, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["total_input_tokens"], report["total_output_tokens"]) == (4 * 84, 4 * 5)
    assert report["total_cached_tokens"] >= 3 * 64
    assert 0 < report["median_ttft_ms"] < report["median_e2el_ms"]
