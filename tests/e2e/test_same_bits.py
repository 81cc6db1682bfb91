"""A request's log-probabilities do not depend on how the engine came to compute them."""

import importlib
import json
import random
from dataclasses import dataclass

import pytest
from support import tiny
from support.disk_cache import wait_until_quiet
from support.server import ROOT, SLUICE, serve

CONTEXT = ["--max-model-len", 256, "--enable-control-routes"]


def make_requests(count):
    """Prompts that diverge at different places, and end in a repeat so that n-gram lookup finds drafts."""
    generator = random.Random(1)
    tokens = [generator.randrange(20, 500) for _ in range(400)]
    return [
        {
            "prompt": tokens[: 5 * index + 33] + tokens[200 + 9 * index :][:7] * 3,
            "max_tokens": 40,
            "temperature": index % 2,
            "seed": index,
            "logprobs": 3,
            "ignore_eos": True,
        }
        for index in range(count)
    ]


def complete(server, request):
    return server.post("/v1/completions", **request)["choices"][0]["logprobs"]


def complete_together(server, requests):
    return [reply["choices"][0]["logprobs"] for reply in server.complete_together(requests)]


@dataclass
class Reference:
    model: str
    requests: list
    replies: list


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("smollm2", "gpt2")]


@pytest.fixture(
    scope="module",
    params=["qwen3", "qwen3.5", "gemma4-e2b", "gpt-oss", *SLOW],
)
def reference(request, tmp_path_factory):
    """Each reply computed alone and cold, on one thread and with no drafts. The tests leave lookup on."""
    if request.param in ("smollm2", "gpt2"):
        model = request.getfixturevalue(request.param)
    else:
        model = tmp_path_factory.mktemp("model")
        tiny.write_checkpoint(model, request.param)
    requests = make_requests(16)
    with serve(model, *CONTEXT, "--no-enable-prefix-caching", "--no-speculation", "--threads", 1) as server:
        replies = [complete(server, one) for one in requests]
    assert all(len(reply["token_logprobs"]) == 40 for reply in replies)
    return Reference(model, requests, replies)


def test_in_a_batch_and_from_the_cache(reference):
    with serve(reference.model, *CONTEXT) as server:
        assert complete_together(server, reference.requests) == reference.replies
        cold_hits = server.metric("vllm:prefix_cache_hits_total")
        assert complete_together(server, reference.requests) == reference.replies
        warm_hits = server.metric("vllm:prefix_cache_hits_total") - cold_hits
    assert warm_hits >= sum(len(request["prompt"]) - 16 for request in reference.requests)


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (7, 3), (45, 2)])
def test_at_any_chunk_size_and_thread_count(reference, chunk, threads):
    with serve(reference.model, *CONTEXT, "--max-num-batched-tokens", chunk, "--threads", threads) as server:
        assert complete_together(server, reference.requests[-4:]) == reference.replies[-4:]


@pytest.mark.parametrize("caching", ["--enable-prefix-caching", "--no-enable-prefix-caching"])
def test_after_preemption(reference, caching):
    """Drafts would let some end before the others need room; test_speculation.py preempts with drafts."""
    greedy = reference.requests[::2]
    together = greedy[0] | {"prompt": [request["prompt"] for request in greedy], "max_tokens": 128}
    # Sliding-window layers give their old blocks back, so it takes a smaller cache to preempt them.
    blocks = 12 if "sliding_attention" in (reference.model / "config.json").read_text() else 24
    with serve(
        reference.model, *CONTEXT, caching, "--num-gpu-blocks-override", blocks, "--no-speculation"
    ) as server:
        choices = server.complete_together([together])[0]["choices"]
        assert server.metric("vllm:num_preemptions_total") > 0
        alone = [complete(server, request | {"max_tokens": 128, "cache_salt": "cold"}) for request in greedy]
    assert [choice["logprobs"]["top_logprobs"] for choice in choices] == [
        one["top_logprobs"] for one in alone
    ]
    assert [one["top_logprobs"][:40] for one in alone] == [
        one["top_logprobs"] for one in reference.replies[::2]
    ]


def test_after_a_crash_and_a_restart(reference, tmp_path):
    request = reference.requests[-1]
    with serve(reference.model, *CONTEXT, "--kv-cache-dir", tmp_path) as server:
        complete(server, request)
        wait_until_quiet(tmp_path)
    with serve(reference.model, *CONTEXT, "--kv-cache-dir", tmp_path) as server:
        assert complete(server, request) == reference.replies[-1]
        assert server.metric("vllm:prefix_cache_hits_total") >= len(request["prompt"]) - 32


def test_the_disk_cache_keeps_its_size_limit_when_a_prefix_exceeds_it(reference, tmp_path):
    sizes = []
    for cap in ("1G", None):
        folder = tmp_path / str(cap)
        flags = ["--kv-cache-dir", folder, "--kv-cache-dir-max-bytes", cap or sizes[0] // 2]
        with serve(reference.model, *CONTEXT, *flags) as server:
            assert complete(server, reference.requests[-1]) == reference.replies[-1]
            wait_until_quiet(folder)
        sizes.append(sum(file.stat().st_size for file in folder.iterdir()))
    assert sizes[1] <= sizes[0] // 2 and sizes[0] > 0


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_with_speculation(reference, method):
    config = {"method": method, "num_speculative_tokens": 4}
    config |= (
        {"model": str(reference.model), "prompt_lookup_max": 0}
        if method == "draft_model"
        else {"prompt_lookup_min": 1}
    )
    with serve(reference.model, *CONTEXT, "--speculative-config", json.dumps(config)) as server:
        # Alone first, since drafts may not pay in a batch.
        assert [complete(server, one) for one in reference.requests[:6]] == reference.replies[:6]
        assert complete_together(server, reference.requests) == reference.replies
        drafted = server.metric("vllm:spec_decode_num_draft_tokens_total")
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
    assert drafted > 0
    assert accepted == drafted if method == "draft_model" else accepted < drafted


def test_prompt_logprobs_ignore_the_cache_and_the_chunk_size(reference):
    request = reference.requests[-1] | {"echo": True, "max_tokens": 1}
    with serve(reference.model, *CONTEXT) as server:
        cold = complete(server, request)
        assert complete(server, request) == cold
    with serve(reference.model, *CONTEXT, "--max-num-batched-tokens", 13) as server:
        assert complete(server, request) == cold
    assert len(cold["token_logprobs"]) == len(request["prompt"]) + 1


@pytest.mark.parametrize(
    ("flags", "status", "verdict"),
    [("", 0, "identical"), ("-q int8", 1, "DIFFERENT"), ("--bad", 1, "FAILED")],
)
def test_the_comparison_of_two_builds(monkeypatch, capsys, flags, status, verdict):
    monkeypatch.syspath_prepend(ROOT / "bench")
    arguments = [str(SLUICE), str(SLUICE), "--only", "llama", f"--candidate-flags={flags}"]
    monkeypatch.setattr("sys.argv", ["same_bits.py", *arguments])
    assert importlib.import_module("same_bits").main() == status
    assert capsys.readouterr().out.split()[:2] == ["llama", verdict]
