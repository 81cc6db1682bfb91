"""SmolLM2 and GPT-2 against transformers in f32."""

import functools

import pytest
import torch
import transformers
from support.parity import assert_close, perplexity, reference_logprobs, served_logprobs
from support.server import GPT2, SMOLLM2
from support.tiny import PASSAGE


@functools.cache
def passage_under(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(PASSAGE)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return tokens, reference_logprobs(model, tokens)


@pytest.mark.parametrize("name", [SMOLLM2, GPT2])
@pytest.mark.parametrize(("dtype", "worst", "mean"), [("float32", 0.05, 0.005), ("auto", 0.25, 0.015)])
def test_prompt_logprobs(name, dtype, worst, mean):
    tokens, expected = passage_under(name)
    assert_close(served_logprobs(name, tokens, "--dtype", dtype), expected, worst, mean)


@pytest.mark.parametrize(
    ("flag", "value", "most"),
    [("--quantization", "int8", 1.02), ("--quantization", "int4", 1.25), ("--kv-cache-dtype", "fp8", 1.05)],
)
def test_rounding_keeps_the_perplexity(flag, value, most):
    tokens, expected = passage_under(SMOLLM2)
    found = served_logprobs(SMOLLM2, tokens, flag, value)
    print(f"perplexity {perplexity(found):.3f}, unrounded {perplexity(expected):.3f}")
    assert perplexity(found) <= most * perplexity(expected)
    assert (found - expected).abs().mean() > 0.015, "the flag changed nothing"
