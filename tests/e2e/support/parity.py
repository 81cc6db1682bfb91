"""Compares a served model's prompt logprobs with transformers'."""

import copy
import json
import math
import random
import sys
from unittest import mock

import torch

from support.server import run, serve
from support.tiny import VOCABULARY_SIZE

# A sliding window that is one token too long gives an error of 0.2 or more.
TINY_BOUNDS = {"worst": 0.003, "mean": 0.0003}


def random_tokens():
    generator = random.Random(0)
    return [generator.randrange(16, VOCABULARY_SIZE) for _ in range(150)]


def reference_logprobs(model, tokens):
    """Of every token but the first."""
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1].float()
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def text_model(model):
    """A multimodal model's may be of another family."""
    base = getattr(model, "model", model)
    return getattr(base, "language_model", model)


def logprobs_with_f16_cache(model, tokens):
    """Rounds keys and values as the server does. Without that, near ties between experts flip."""
    config = model.config.get_text_config()
    if any(hasattr(config, key) for key in ("kv_lora_rank", "compress_rates", "indexer_budget")):
        return reference_logprobs(model, tokens)  # under --dtype float32 a latent or sparse cache holds f32
    family = sys.modules[type(text_model(model)).__module__]
    attend = family.eager_attention_forward

    def rounded(module, query, key, value, *arguments, **options):
        return attend(module, query, key.half().float(), value.half().float(), *arguments, **options)

    model.set_attn_implementation("eager")
    with mock.patch.object(family, "eager_attention_forward", rounded):
        return reference_logprobs(model, tokens)


def near_ties_turned(gap=3e-5):
    """While it is entered, a top-k takes the first score left out, if that is within `gap` of the last."""
    topk = torch.topk

    def turned(scores, k, dim=-1, **options):
        if dim != -1 or k == scores.shape[-1]:
            return topk(scores, k, dim, **options)
        values, indices = topk(scores, k + 1)
        is_tie = values[..., k - 1] - values[..., k] < gap
        indices[..., k - 1] = indices[..., k].where(is_tie, indices[..., k - 1])
        return torch.return_types.topk((scores.gather(-1, indices[..., :k]), indices[..., :k]))

    return mock.patch.object(torch, "topk", turned)


def prompt_logprobs(server, tokens):
    reply = server.post("/v1/completions", prompt=tokens, max_tokens=1, prompt_logprobs=0)
    entries = reply["choices"][0]["prompt_logprobs"][1:]
    return torch.tensor(
        [entry[str(token)]["logprob"] for entry, token in zip(entries, tokens[1:], strict=True)]
    )


def served_logprobs(model, tokens, *flags):
    with serve(model, "--max-model-len", len(tokens) + 1, *flags) as server:
        assert "does not use" not in server.log()
        return prompt_logprobs(server, tokens)


def perplexity(logprobs):
    return math.exp(-logprobs.mean())


def assert_close(found, expected, worst, mean):
    distances = (found - expected).abs()
    summary = f"worst {distances.max():.5f} at token {distances.argmax() + 1}, mean {distances.mean():.6f}"
    print(summary)
    assert distances.max() <= worst and distances.mean() <= mean, summary


def assert_matches(model, reference, *flags):
    """The prompt spans several sliding windows, KV blocks and prefill chunks, whose ends never line up."""
    tokens = random_tokens()
    expected = logprobs_with_f16_cache(reference, tokens)
    del reference  # a large one need not share memory with the server
    found = served_logprobs(model, tokens, "--dtype", "float32", "--max-num-batched-tokens", 44, *flags)
    assert_close(found, expected, **TINY_BOUNDS)


def assert_as_close_as_bf16(folder, model):
    """The default arithmetic is bounded by how far transformers is from f32 in bf16, as models are trained.

    Quantiles are compared, since rounding flips near ties between experts, and then one token is far off.
    """
    tokens = random_tokens()
    exact = reference_logprobs(model, tokens)
    rounded = copy.deepcopy(model)
    for parameter in rounded.parameters():  # not the buffers, which hold RoPE's frequencies
        parameter.data = parameter.data.bfloat16()
    levels = torch.tensor([0.5, 0.9])
    allowed = (reference_logprobs(rounded, tokens) - exact).abs().quantile(levels)
    # Without bf16 instructions, only the KV cache is rounded.
    factor = 2 if "avx512_bf16" in run("devices").stdout else 1 / 8
    found = (served_logprobs(folder, tokens, "--max-num-batched-tokens", 44) - exact).abs().quantile(levels)
    summary = f"median and 90th percentile: {found.numpy()}, and {allowed.numpy()} in transformers' bf16"
    print(summary)
    assert (found <= factor * allowed).all(), summary


def edit_config(folder, edit):
    """Calls `edit` with the text model's settings, and saves them."""
    file = folder / "config.json"
    config = json.loads(file.read_text())
    edit(config.get("text_config", config))
    file.write_text(json.dumps(config))
