"""What an agent keeps, and who runs, when the cache is small. tests/engine has the same cases in tokens."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
from support import templates, tiny
from support.disk_cache import wait_until_quiet
from support.server import ROOT, SLUICE, serve

# States and windows that take as much as some hundreds of tokens, so that a fixed division would starve.
SHAPES = {
    "qwen3": {},
    "qwen3.5": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "gemma4": {"sliding_window": 128},
    "gpt-oss": {"sliding_window": 128},
}
TEMPLATES = {
    "qwen3": "qwen3.jinja",
    "qwen3.5": "qwen3.5-2b.jinja",
    "gemma4": "gemma-4-31b-it.jinja",
    "gpt-oss": "gpt-oss.jinja",
}
SMALL = ["--kv-cache-memory-bytes", "4M", "--threads", 1]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, settings in SHAPES.items():
        tiny.write_checkpoint(folder / name, name, **settings)
    return folder


def prose(seed, words):
    return " ".join(random.Random(seed).choices(tiny.PASSAGE.split(), k=words))


def usage(server, messages):
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=4, temperature=0)["usage"]
    return reply["prompt_tokens"], reply["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss"])
def test_a_shortened_context_keeps_a_conversation_and_runs_eight_at_once(models, name):
    with serve(models / name, *SMALL) as server:
        assert "which would not fit in the cache" in server.log()
        messages = [{"role": "system", "content": prose(0, 100)}, {"role": "user", "content": prose(1, 300)}]
        before, _ = usage(server, messages)
        for turn in range(2, 5):
            usage(server, [{"role": "user", "content": "A title for: " + prose(turn, 30)}])
            messages += [{"role": "assistant", "content": "ok"}, {"role": "user", "content": prose(turn, 20)}]
            total, cached = usage(server, messages)
            assert cached > before - 64
            before = total

        body = {"prompt": [[seed] * 10 for seed in range(20, 28)], "max_tokens": 200, "ignore_eos": True}
        with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
            events = [json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {")]
        choices = [event["choices"][0] for event in events]
        until_first_end = itertools.takewhile(lambda choice: not choice["finish_reason"], choices)
        assert {choice["index"] for choice in until_first_end} == set(range(8))


def test_memory_that_changes_hands_changes_no_reply(models):
    prompts = [random.Random(seed).choices(range(20, 500), k=40 if seed % 6 else 2500) for seed in range(19)]

    def replies(name, *flags):
        with serve(models / name, "--max-model-len", 3000, "--threads", 1, *flags) as server:
            return [
                server.post("/v1/completions", prompt=prompt, max_tokens=3, temperature=0, logprobs=0)[
                    "choices"
                ]
                for prompt in prompts
            ]

    for flags in [[], ["--dtype", "float32"]]:
        assert replies("qwen3.5", *flags, "--kv-cache-memory-bytes", "2200K") == replies("qwen3.5", *flags)


def test_the_disk_cache_is_keyed_on_content(models, tmp_path):
    model, cache = tmp_path / "model", tmp_path / "kv"
    shutil.copytree(models / "qwen3.5", model)

    def cached(folder, *flags):
        with serve(folder, "--kv-cache-dir", cache, "--threads", 1, *flags) as server:
            reply = server.post("/v1/completions", prompt=list(range(20, 500)) * 3, max_tokens=1)
            wait_until_quiet(cache)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached(model) == 0
    assert cached(models / "qwen3.5", "--max-model-len", 2000) == 1439

    weights = model / "model.safetensors"
    stamp = weights.stat()
    changed = bytearray(weights.read_bytes())
    changed[len(changed) // 4 * 2] ^= 1
    weights.write_bytes(changed)
    os.utime(weights, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert cached(model) == 0


@pytest.mark.slow
def test_hybrids_recompute_about_as_much_as_full_attention(models):
    chosen = [f"{models / name}={templates.TEMPLATES / file}" for name, file in TEMPLATES.items()]
    subprocess.run([sys.executable, ROOT / "bench" / "agents.py", "--program", SLUICE, *chosen], check=True)
