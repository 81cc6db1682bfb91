"""Folders for `--load-format dummy` with the widths of published models, and what a decode step must read.

It needs only the standard library, since the folder of `make gpu-kit` takes it along.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Config = dict[str, Any]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
BF16, F32, MXFP4, NVFP4 = 2, 4, 4.25 / 8, 4.5 / 8  # bytes for each number


def widths(hidden: int, inner: int, heads: int, kv_heads: int, head_dim: int, vocabulary: int) -> Config:
    return {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "vocab_size": vocabulary,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
        "eos_token_id": 0,
    }


@dataclass(frozen=True)
class Model:
    config: Config
    # The bytes of weights, cache and state that a token reads in a layer of some type, at some position.
    layer_bytes: Callable[[str, int], float]
    fp8_cache: bool = False

    def shortened(self) -> "Model":
        """One layer of each type, a small vocabulary and at most 8 experts, which an emulator can run."""
        types = list(dict.fromkeys(self.config["layer_types"]))
        changes = {"layer_types": types, "vocab_size": 2048}
        if "num_local_experts" in self.config:
            changes["num_local_experts"] = 8
        return Model(self.config | changes, self.layer_bytes, self.fp8_cache)

    def step_bytes(self, position: int) -> float:
        head: int = self.config["vocab_size"] * self.config["hidden_size"] * BF16
        return head + sum(self.layer_bytes(kind, position) for kind in self.config["layer_types"])

    def write(self, folder: Path) -> Path:
        """The tokenizer has a word for each id, since a client times only the tokens that have text."""
        folder.mkdir(parents=True, exist_ok=True)
        config = self.config | {"num_hidden_layers": len(self.config["layer_types"])}
        words = {f"w{token}": token for token in range(config["vocab_size"])}
        tokenizer = {
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w1"},
        }
        (folder / "config.json").write_text(json.dumps(config, indent=2))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        return folder


def qwen3_layer(_: str, position: int) -> float:
    return BF16 * (4096 * (2 * 4096 + 2 * 1024 + 3 * 12288) + position * 2 * 1024)


def qwen3_5_layer(kind: str, position: int) -> float:
    if kind == FULL:
        return BF16 * (2048 * (3 * 2048 + 2 * 512 + 3 * 6144) + position * 2 * 512)
    return BF16 * 2048 * (6144 + 2 * 2048 + 32 + 3 * 6144) + F32 * (16 * 128 * 128 + 3 * 6144)


def gpt_oss_layer(kind: str, position: int) -> float:
    seen = position if kind == FULL else min(position, 128)
    return BF16 * (2880 * (2 * 4096 + 2 * 512) + seen * 2 * 512) + MXFP4 * 4 * 3 * 2880 * 2880


def gemma4_layer(kind: str, position: int) -> float:
    """Its cache is fp8. A full layer projects its keys and values with one matrix."""
    mlp = NVFP4 * 3 * 5376 * 21504
    if kind == FULL:
        return mlp + BF16 * 5376 * (2 * 16384 + 2048) + position * 2 * 2048
    return mlp + BF16 * 5376 * (2 * 8192 + 2 * 4096) + min(position, 1024) * 2 * 4096


MODELS = {
    "Qwen3-8B": Model(
        widths(4096, 12288, 32, 8, 128, 151936)
        | {
            "architectures": ["Qwen3ForCausalLM"],
            "model_type": "qwen3",
            "layer_types": [FULL] * 36,
            "hidden_act": "silu",
            "rope_theta": 1e6,
            "tie_word_embeddings": False,
        },
        qwen3_layer,
    ),
    "Qwen3.5-2B": Model(
        widths(2048, 6144, 8, 2, 256, 248320)
        | {
            "architectures": ["Qwen3_5ForCausalLM"],
            "model_type": "qwen3_5_text",
            "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 6,
            "hidden_act": "silu",
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 16,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
            "tie_word_embeddings": True,
        },
        qwen3_5_layer,
    ),
    "gpt-oss-20b": Model(
        widths(2880, 2880, 64, 8, 64, 201088)
        | {
            "architectures": ["GptOssForCausalLM"],
            "model_type": "gpt_oss",
            "layer_types": [SLIDING, FULL] * 12,
            "sliding_window": 128,
            "attention_bias": True,
            "num_local_experts": 32,
            "num_experts_per_tok": 4,
            "swiglu_limit": 7.0,
            "rope_theta": 150000,
            "tie_word_embeddings": False,
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [
                    "model.layers.*.self_attn",
                    "model.layers.*.mlp.router",
                    "lm_head",
                ],
            },
        },
        gpt_oss_layer,
    ),
    "Gemma-4-31B-NVFP4": Model(
        widths(5376, 21504, 32, 16, 256, 262144)
        | {
            "architectures": ["Gemma4ForCausalLM"],
            "model_type": "gemma4_text",
            "layer_types": ([SLIDING] * 5 + [FULL]) * 10,
            "sliding_window": 1024,
            "global_head_dim": 512,
            "num_global_key_value_heads": 4,
            "attention_k_eq_v": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "rope_parameters": {
                FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
                SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            },
            "tie_word_embeddings": True,
            "quantization_config": {
                "quant_method": "modelopt",
                "quant_algo": "NVFP4",
                "ignore": ["lm_head", "model.layers.*.self_attn*"],
            },
        },
        gemma4_layer,
        fp8_cache=True,
    ),
}
