"""Checks that a server with drafts gives the bits of plain decoding."""

import random
from typing import Any

from support.server import Server, serve

FLAGS = ["--max-model-len", 256, "--enable-control-routes"]
# Too little for the requests of `replies` together.
SMALL_CACHE = [*FLAGS, "--num-gpu-blocks-override", 16]
SCHEMA = {
    "type": "array",
    "minItems": 9,
    "items": {"type": "object", "properties": {"tide": {"enum": ["high", "low"]}}, "required": ["tide"]},
}


def counts(server: Server) -> tuple[float, float]:
    """Draft tokens so far, and those accepted."""
    return (
        server.metric("vllm:spec_decode_num_draft_tokens_total"),
        server.metric("vllm:spec_decode_num_accepted_tokens_total"),
    )


def replies(server: Server) -> list[Any]:
    tokens = random.Random(1).choices(range(20, 500), k=100)
    prompts = [tokens[: 9 + index] + tokens[40 + 7 * index :][:5] * 2 for index in range(8)]
    common = {"prompt": prompts[0], "max_tokens": 48, "seed": 1, "logprobs": 2, "return_token_ids": True}
    grammar = {"structured_outputs": {"json": SCHEMA}}
    requests = [
        {"temperature": 0, "ignore_eos": True},
        {"temperature": 0.8, "top_p": 0.9, "n": 2, "repetition_penalty": 1.2, "frequency_penalty": 0.1},
        {"temperature": 1, "stop": ["e"], "min_tokens": 20},
        {"temperature": 1, **grammar},
        {"temperature": 0, "logprobs": None, **grammar},  # so that forced tokens are not sampled
        {"temperature": 1, "prompt": prompts, "max_tokens": 200, "ignore_eos": True},
    ]
    # Later drafts follow the measured cost of a row, and so the machine's load. A server's first does not:
    # here it is 7, 7, 8 and so on, where the reply has only 7s.
    repeated = [*tokens[60:80], 7, 7, 7, 8, 9, *tokens[60:80]]
    sevens = {"prompt": repeated, "logit_bias": {"7": 100}, "max_tokens": 8, "temperature": 0}
    first = server.post("/v1/completions", **common | sevens)
    # The batch evicts whatever the small cache holds, so only a repeat before it is sure of a hit.
    again = server.post("/v1/completions", **common | sevens)
    batch = server.complete_together([common | request for request in requests])
    return [reply["choices"] for reply in (first, again, *batch)]


def plain_replies(model: Any, *flags: Any) -> list[Any]:
    with serve(model, *FLAGS, "--no-speculation", "--no-enable-prefix-caching", *flags) as server:
        found = replies(server)
        assert counts(server) == (0, 0)
    return found


def assert_same_as_plain(model: Any, *flags: Any, expected: list[Any] | None = None) -> tuple[float, float]:
    """From the cache, in a batch, with grammars and after preemption. Returns `counts`."""
    expected = expected or plain_replies(model)
    with serve(model, *SMALL_CACHE, *flags) as server:
        for _ in range(2):
            assert replies(server) == expected
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:prefix_cache_hits_total") > 0
        return counts(server)
