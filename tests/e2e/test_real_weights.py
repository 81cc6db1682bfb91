"""SmolLM2 and GPT-2 against transformers in f32."""

import functools

import pytest
import torch
import transformers
from support.parity import assert_close, perplexity, reference_logprobs, served_logprobs
from support.tiny import PASSAGE


@functools.cache
def passage_under(name):
    tokens = transformers.AutoTokenizer.from_pretrained(name).encode(PASSAGE)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return tokens, reference_logprobs(model, tokens)


@pytest.mark.parametrize(("dtype", "worst", "mean"), [("float32", 0.05, 0.005), ("auto", 0.25, 0.015)])
def test_prompt_logprobs(real_model, dtype, worst, mean):
    tokens, expected = passage_under(real_model)
    assert_close(served_logprobs(real_model, tokens, "--dtype", dtype), expected, worst, mean)


@pytest.mark.parametrize(
    ("flag", "value", "most"),
    [
        ("--quantization", "int8", 1.02),
        ("--quantization", "int4", 1.25),
        ("--kv-cache-dtype", "fp8", 1.05),
        ("--kv-cache-dtype", "int8_per_token_head", 1.01),
    ],
)
def test_quantization_keeps_the_perplexity(smollm2, flag, value, most):
    tokens, expected = passage_under(smollm2)
    found = served_logprobs(smollm2, tokens, flag, value)
    print(f"perplexity {perplexity(found):.3f}, unrounded {perplexity(expected):.3f}")
    assert perplexity(found) <= most * perplexity(expected)
    assert (found - expected).abs().mean() > 0.015, "the flag changed nothing"
