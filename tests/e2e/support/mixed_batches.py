"""Compares what a server generates in mixed batches, with cache hits, against another server's scores.

It needs only the standard library, since the folder that `make gpu-kit` writes takes it along.
"""

import json
import random
import statistics
import urllib.request
from concurrent.futures import ThreadPoolExecutor

CONTEXT = 256
# Prefill chunks, KV blocks and windows never line up, and the cache is small enough to clear quickly.
FLAGS = ["--max-model-len", str(CONTEXT), "--max-num-batched-tokens", "44", "--kv-cache-memory-bytes", "32M"]
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(url, **body):
    request = urllib.request.Request(
        url + "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with DIRECT.open(request, timeout=900) as reply:
        return json.load(reply)


def generate(url, prompts, count):
    """One call carries all the prompts, so that they share batches."""
    options = {"max_tokens": count, "ignore_eos": True, "seed": 1, "logprobs": 0, "return_token_ids": True}
    reply = complete(url, prompt=prompts, **options)
    turns = [
        (prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"])
        for prompt, choice in zip(prompts, reply["choices"], strict=True)
    ]
    return turns, reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def score(url, tokens, count):
    entries = complete(url, prompt=tokens, max_tokens=1, prompt_logprobs=0)["choices"][0]["prompt_logprobs"]
    return [entries[at][str(tokens[at])]["logprob"] for at in range(len(tokens) - count, len(tokens))]


def distances(url, reference_url, count=12):
    """Between the two servers' logprobs, for each token of two turns of five conversations. Ascending."""
    generator = random.Random(2)
    tokens = [generator.randrange(20, 500) for _ in range(300)]
    prompts = [tokens[: 9 * index + 3] + tokens[100 + 40 * index :][:37] for index in range(5)]
    first, _ = generate(url, prompts, count)
    second, cached = generate(url, [history + tokens[:5] for history, _ in first], count)
    assert cached >= sum(map(len, prompts)), f"only {cached} tokens came from the cache"
    with ThreadPoolExecutor(2) as clients:
        expected = clients.map(lambda turn: score(reference_url, turn[0], count), first + second)
    return sorted(
        abs(found - wanted)
        for (_, logprobs), scores in zip(first + second, expected, strict=True)
        for found, wanted in zip(logprobs, scores, strict=True)
    )


def summary(found):
    return f"worst {found[-1]:.5f}, median {statistics.median(found):.6f}"


def within_f32_rounding(found):
    return found[-1] <= 0.003 and statistics.mean(found) <= 0.0003


def within_f16_rounding(found):
    """Rounding can change the MoE router's choice, which moves a few tokens far."""
    return found[len(found) * 9 // 10] <= 0.04 and statistics.median(found) <= 0.01
