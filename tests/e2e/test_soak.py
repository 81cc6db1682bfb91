"""Mixed requests against a small cache, some dropped and some malformed. `make soak` runs it at full size."""

import collections
import json
import os
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import tiny
from support.apis import APIS, ROUTES, TIDES, ask, request_body
from support.server import serve, wait_for

FAMILIES = ["qwen3", "qwen3.5", "gemma4", "gpt-oss"]
# KV blocks, and what must then happen. The smallest cache has no room for a recurrent state's snapshot.
CACHES = {21: "vllm:num_preemptions_total", 100: "vllm:prefix_cache_hits_total"}
REQUESTS = int(os.environ.get("SLUICE_SOAK_REQUESTS", 2400)) // (len(FAMILIES) * len(CACHES))
CLIENTS = 16
# Sliding-window layers give their old blocks back, so the other requests seldom fill the smallest cache.
OUTGROWS_THE_CACHE = {"prompt": "The", "n": 6, "max_tokens": 200, "ignore_eos": True, "seed": 0}
WORDS = tiny.PASSAGE.split()
JUNK = [None, True, -1, 2**63, 1e300, "", "\u0000\ud83d", [], [[]], {}, {"type": 7}, [{"role": 1}]]
# The allocator still finds new peaks now and then. A leak of 3 kB a request exceeds this in `make soak`.
GROWTH_BYTES = 5 << 20


def question(seed):
    draw = random.Random(seed)
    # The tools' definitions are a long shared prefix too, and the context has room for only one.
    tools = [TIDES] if draw.random() < 0.3 else None
    shared = random.Random(draw.randrange(4)).choices(WORDS, k=0 if tools else draw.choice([0, 30, 90]))
    prompt = " ".join(shared + draw.choices(WORDS, k=draw.randint(1, 40)))
    api = draw.choice(APIS)
    body = request_body(api, prompt, tools, draw.randint(4, 160))
    body |= {"seed": seed, "temperature": draw.choice([0, 1]), "top_k": draw.choice([5, 200])}
    if draw.random() < 0.2:
        body["structured_outputs"] = {"json": TIDES["parameters"]}
    return api, body


def corrupt(value, draw):
    """Replaces one part, at any depth."""
    if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
        return draw.choice(JUNK)
    copy = value.copy()
    key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    copy[key] = corrupt(copy[key], draw)
    return copy


def send(server, seed, solo_turns):
    draw = random.Random(f"fate {seed}")
    number = draw.randrange(len(solo_turns))
    api, body = question(number)
    fate = draw.random()
    if fate < 0.1:
        with server.http.stream("POST", ROUTES[api], json=body | {"stream": True}) as reply:
            assert reply.status_code == 200
            for _ in zip(range(draw.randrange(6)), reply.iter_lines(), strict=False):
                pass
        return "dropped"
    if fate < 0.2:
        text = json.dumps(corrupt(body, draw))
        reply = server.http.post(ROUTES[api], content=text[: draw.randrange(3 * len(text))])
        assert reply.status_code in (200, 400), (text, reply.text)
        return "refused" if reply.status_code == 400 else "tolerated"
    assert ask(server, api, body, streamed=draw.random() < 0.5) == solo_turns[number], body
    return "finished"


def resident_bytes(server):
    return int(Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def soak(folder, family, blocks, requests, rounds, repeats=False):
    """Returns the server's size after each round."""
    tiny.write_checkpoint(folder, family)
    flags = ["--max-model-len", 512, "--tool-call-parser", "hermes"]
    # The earlier replies that drafts come from must reach their bound in the first round.
    flags += ["--speculative-config.suffix_decoding_corpus_tokens", 4096]
    with serve(folder, *flags, "--no-enable-prefix-caching", "--no-speculation") as server:
        solo_turns = [ask(server, *question(number), streamed=False) for number in range(REQUESTS // 10)]
    assert len({turn.text for turn in solo_turns}) > len(solo_turns) / 2

    fates = collections.Counter()
    with (
        serve(folder, *flags, "--num-gpu-blocks-override", blocks) as server,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        sizes = []
        for number in range(rounds):
            seeds = range(requests // rounds) if repeats else range(number, requests, rounds)
            crowding = clients.submit(server.post, "/v1/completions", **OUTGROWS_THE_CACHE)
            fates.update(clients.map(lambda seed: send(server, seed, solo_turns), seeds))
            assert crowding.result()["usage"]["completion_tokens"] == 6 * 200
            wait_for(lambda: server.http.get("/load").json()["server_load"] == 0)
            wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0)
            sizes.append(resident_bytes(server))
        provoked = server.metric(CACHES[blocks])
    print(family, dict(fates), CACHES[blocks], provoked, "KiB:", *(size >> 10 for size in sizes))
    assert provoked > 0 and fates["dropped"] > 0 and fates["refused"] > 0
    return sizes


@pytest.mark.parametrize("blocks", CACHES)
@pytest.mark.parametrize("family", FAMILIES)
def test_replies_equal_their_solo_runs_and_nothing_leaks(tmp_path, family, blocks):
    sizes = soak(tmp_path, family, blocks, REQUESTS, rounds=4)
    assert sizes[-1] - sizes[0] < GROWTH_BYTES


@pytest.mark.slow
def test_memory_is_flat_over_a_long_run(tmp_path):
    """The rounds are alike, since new prompts and schemas rightly fill caches of tens of megabytes."""
    sizes = soak(tmp_path, "qwen3.5", 100, 20_000, rounds=10, repeats=True)
    assert statistics.median(sizes[-3:]) - statistics.median(sizes[1:4]) < 1 << 20
