"""Every quantized format against transformers on its dequantized weights."""

import shutil

import pytest
import transformers
from support.parity import assert_matches, perplexity, reference_logprobs, served_logprobs
from support.quantized import EIGHT_BIT_FORMATS, FOUR_BIT_FORMATS, dequantized_model, load_reference, quantize
from support.tiny import PASSAGE, write_checkpoint

FORMATS = FOUR_BIT_FORMATS + EIGHT_BIT_FORMATS
CASES = [("qwen2", name) for name in FORMATS] + [
    ("gpt-oss", "mxfp4"),
    ("gemma4", "modelopt-nvfp4-mlp"),
    ("gemma4-moe", "modelopt-nvfp4"),
    ("gemma4-e2b", "NVFP4A16"),
    ("qwen3.5", "awq"),
    ("qwen3.5", "gptq-int4-act-order"),
    ("qwen3.5-moe", "fp8-block"),
    ("qwen3.5-moe", "gptq-int4"),
    ("qwen3-moe", "awq"),
    ("qwen3-moe", "W4A16"),
]
# Several groups and blocks in each direction, with FP8_BLOCK's last rows cut short.
QWEN2_SIZES = {
    "hidden_size": 384,
    "intermediate_size": 256,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for variant in {variant for variant, _ in CASES}:
        write_checkpoint(root / variant, variant, **(QWEN2_SIZES if variant == "qwen2" else {}))
    quantize([(name, root / variant, root / f"{variant}-{name}") for variant, name in CASES])
    return root


@pytest.mark.parametrize(("variant", "name"), CASES)
def test_format(checkpoints, tmp_path, variant, name):
    target = checkpoints / f"{variant}-{name}"
    assert_matches(target, dequantized_model(checkpoints / variant, target, tmp_path))


@pytest.fixture(scope="module")
def quantized_smollm2(smollm2, tmp_path_factory):
    source = smollm2
    root = tmp_path_factory.mktemp("smollm2")
    quantize([(name, source, root / name) for name in FORMATS])
    tokens = transformers.AutoTokenizer.from_pretrained(source).encode(PASSAGE)
    yield source, root, tokens, perplexity(reference_logprobs(load_reference(source), tokens))
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_smollm2_keeps_its_perplexity(quantized_smollm2, tmp_path, name):
    source, root, tokens, original = quantized_smollm2
    expected = perplexity(reference_logprobs(dequantized_model(source, root / name, tmp_path), tokens))
    shutil.rmtree(tmp_path)
    found = perplexity(served_logprobs(root / name, tokens))
    print(f"perplexity {found:.3f}, dequantized {expected:.3f}, original {original:.3f}")
    assert found == pytest.approx(expected, rel=0.02)
    # Plain rounding to four bits costs so small a model much; a misread format costs it a thousandfold.
    assert found <= original * (1.5 if name in FOUR_BIT_FORMATS else 1.05)
