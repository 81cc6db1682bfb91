"""Each family at its published widths, with one cycle of its layers, against transformers.

The vocabulary is small and there are fewer experts than published, so that transformers fits in memory.
"""

import shutil

import pytest
import torch
from support.parity import assert_matches
from support.tiny import FULL, SLIDING, write_checkpoint

pytestmark = pytest.mark.slow


def sizes(hidden, inner, heads, kv_heads, head_dim, **more):
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    } | more


def cycle(sliding, repeats=1):
    types = ([SLIDING] * sliding + [FULL]) * repeats
    return {"layer_types": types, "num_hidden_layers": len(types)}


QWEN3_5 = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}
GEMMA4 = {"global_head_dim": 512, "final_logit_softcapping": 30.0, "sliding_window": 1024}
EDGE = GEMMA4 | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
QWEN_EXPERTS = {"num_experts": 32, "num_experts_per_tok": 8}
WIDTHS = {
    "llama": sizes(2048, 8192, 32, 8, 64),  # 3.2 1B
    "mistral": sizes(4096, 14336, 32, 8, 128, num_hidden_layers=1, sliding_window=4096),  # 7B
    "qwen2": sizes(896, 4864, 14, 2, 64),  # 0.5B
    "qwen3": sizes(1024, 3072, 16, 8, 128),  # 0.6B
    "qwen3-moe": sizes(2048, 6144, 32, 4, 128, moe_intermediate_size=768) | QWEN_EXPERTS,  # 30B-A3B
    "qwen3.5": sizes(2048, 6144, 8, 2, 256) | QWEN3_5,  # 2B
    "qwen3.5-moe": sizes(
        2048, 512, 16, 2, 256, moe_intermediate_size=512, shared_expert_intermediate_size=512
    )
    | QWEN3_5
    | QWEN_EXPERTS
    | {"linear_num_value_heads": 32},  # 35B-A3B
    "gemma3": sizes(1152, 6912, 4, 1, 256, sliding_window=512, query_pre_attn_scalar=256),  # 1B
    "gemma4": sizes(5376, 21504, 32, 16, 256, num_global_key_value_heads=4) | GEMMA4 | cycle(5),  # 31B
    "gemma4-moe": sizes(2816, 2112, 16, 8, 256, num_global_key_value_heads=2, moe_intermediate_size=704)
    | GEMMA4
    | cycle(5)
    | {"num_experts": 16, "top_k_experts": 8},  # 26B-A4B
    "gemma4-e4b": sizes(2560, 10240, 8, 2, 256, num_kv_shared_layers=6) | EDGE | cycle(5, 2),
    "gemma4-e2b": sizes(1536, 6144, 8, 1, 256, num_kv_shared_layers=5) | EDGE | cycle(4, 2),
    "gpt-oss": sizes(2880, 2880, 64, 8, 64, sliding_window=128, num_local_experts=16, num_experts_per_tok=4),
}


@pytest.fixture(autouse=True)
def quick_random_numbers(monkeypatch):
    """Drawing billions of random numbers is slow, so each tensor repeats a block of prime length."""

    def repeating(draw):
        def fill(tensor, *arguments, **options):
            first, *others = tensor.detach().view(-1).split(1000003)
            draw(first, *arguments, **options)
            for part in others:
                part.copy_(first[: len(part)])
            return tensor

        return fill

    for name in ("normal_", "uniform_"):
        monkeypatch.setattr(torch.Tensor, name, repeating(getattr(torch.Tensor, name)))


@pytest.mark.parametrize("variant", WIDTHS)
def test_one_layer_cycle_matches_transformers(tmp_path, variant):
    try:
        assert_matches(tmp_path, write_checkpoint(tmp_path, variant, **WIDTHS[variant]))
    finally:
        shutil.rmtree(tmp_path)
