"""Drafts are on by default, change no bit of a reply, and never come from another client's replies."""

import json
import subprocess
import sys

import pytest
from support.families import ALL_VARIANTS
from support.server import ROOT, SLUICE, run, serve
from support.speculation import assert_same_as_plain, counts, plain_replies
from support.tiny import write_checkpoint

SLOW = ("qwen3", "gemma4-e2b", "nemotron-3", "kimi-linear", "deepseek-v4", "qwen4-moe")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(folder, "qwen3.5")
    return folder


@pytest.fixture(scope="module")
def expected(model):
    return plain_replies(model)


@pytest.mark.parametrize(
    "method", [None, "ngram", "draft_model", pytest.param("suffix", marks=pytest.mark.slow)]
)
def test_every_method_gives_the_bits_of_plain_decoding(model, expected, method):
    config = {"method": method} | ({"model": str(model)} if method == "draft_model" else {})
    flags = ["--speculative-config", json.dumps(config)] if method else []
    drafted, accepted = assert_same_as_plain(model, *flags, expected=expected)
    assert 0 < accepted < drafted


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_every_kind_of_layer_rolls_back(tmp_path, name):
    write_checkpoint(tmp_path, ALL_VARIANTS[name])
    # Its states are large beside its blocks.
    flags = ["--num-gpu-blocks-override", 32] if name == "kimi-linear" else []
    drafted, accepted = assert_same_as_plain(tmp_path, *flags)
    assert 0 < accepted < drafted


def accepted_of_100(server, key="a", **fields):
    """The reply is random but for its seed, so only an earlier copy of it can predict it."""
    before = counts(server)[1]
    body = {"prompt": "Hello", "max_tokens": 100, "temperature": 2, "seed": 1, "ignore_eos": True}
    reply = server.http.post(
        "/v1/completions", json=body | fields, headers={"Authorization": f"Bearer {key}"}
    )
    assert reply.status_code == 200, reply.text
    return counts(server)[1] - before


def test_earlier_replies_are_looked_up_only_within_a_salt_and_a_key(model):
    flags = ["--api-key", "a", "b", "--prefix-cache-per-api-key", "--enable-control-routes"]
    with serve(model, *flags, client={"headers": {"Authorization": "Bearer a"}}) as server:
        assert accepted_of_100(server) < 10
        assert accepted_of_100(server) > 40
        assert accepted_of_100(server, cache_salt="mine") < 10
        assert accepted_of_100(server, key="b") < 10
        assert server.http.post("/reset_prefix_cache").status_code == 200
        assert accepted_of_100(server) < 10


def test_a_bound_of_0_keeps_no_reply(model):
    config = {
        "method": "suffix",
        "suffix_decoding_max_cached_requests": 0,
        "suffix_decoding_min_token_prob": 0.2,
    }
    with serve(model, "--speculative-config", json.dumps(config)) as server:
        assert accepted_of_100(server) < 10 and accepted_of_100(server) < 10
        assert "suffix_decoding_min_token_prob: no effect" in server.log()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"method": "eagle3"}, "model"),
        ({"method": "suffix", "suffix_decoding_corpus_tokens": -1}, "suffix_decoding_corpus_tokens must be"),
        ({"method": "ngram", "prompt_lookup_max": 0}, "prompt_lookup_max must be"),
    ],
)
def test_a_bad_key_is_named(model, config, words):
    result = run("serve", model, "--port", 0, "--speculative-config", json.dumps(config))
    assert result.returncode == 2 and words in result.stderr, result.stderr


@pytest.mark.slow
def test_the_agents_conversation_is_timed(smollm2):
    command = [sys.executable, ROOT / "bench" / "conversation.py", smollm2, "--program", SLUICE]
    (row,) = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()[2:]
    assert row.startswith("| sluice |") and row.endswith("| 534 |")
