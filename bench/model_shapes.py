"""The configs and tensors of the models that make_checkpoint.py writes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHUNK_ELEMENTS = 1 << 20

Config = dict[str, Any]


@dataclass
class Normal:
    """A BF16 tensor."""

    shape: tuple[int, ...]
    deviation: float
    mean: float = 0
    dtype = "BF16"
    element_bytes = 2

    def chunks(self, random: np.random.Generator) -> Iterator[NDArray[Any]]:
        # Picking from a table is several times faster than drawing each value.
        values = (random.standard_normal(1 << 16) * self.deviation + self.mean).astype(np.float32)
        table = (values.view(np.uint32) >> 16).astype(np.uint16)
        for count in chunk_lengths(self.shape):
            yield table.take(random.integers(0, 1 << 16, count, np.uint16))


@dataclass
class Bytes:
    """A U8 tensor of values from `low` to `high`."""

    shape: tuple[int, ...]
    low: int = 0
    high: int = 255
    dtype = "U8"
    element_bytes = 1

    def chunks(self, random: np.random.Generator) -> Iterator[NDArray[Any]]:
        for count in chunk_lengths(self.shape):
            values = random.bit_generator.random_raw((count + 7) // 8).view(np.uint8)[:count]
            yield values if self.high - self.low == 255 else values % (self.high - self.low + 1) + self.low


class Int8(Normal):
    """An I8 tensor."""

    dtype = "I8"
    element_bytes = 1

    def chunks(self, random: np.random.Generator) -> Iterator[NDArray[Any]]:
        table = (random.standard_normal(1 << 16) * self.deviation).round().clip(-127, 127).astype(np.int8)
        for count in chunk_lengths(self.shape):
            yield table.take(random.integers(0, 1 << 16, count, np.uint16))


Tensors = dict[str, Normal | Bytes]


def chunk_lengths(shape: tuple[int, ...]) -> list[int]:
    total = math.prod(shape)
    return [min(CHUNK_ELEMENTS, total - start) for start in range(0, total, CHUNK_ELEMENTS)]


def projection(outputs: int, inputs: int) -> Normal:
    return Normal((outputs, inputs), inputs**-0.5)


def norm(width: int, mean: float = 1) -> Normal:
    return Normal((width,), 0.05, mean)


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def attention(config: Config, query_copies: int = 1) -> Tensors:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    return {
        "self_attn.q_proj.weight": projection(queries * query_copies, hidden),
        "self_attn.k_proj.weight": projection(keys, hidden),
        "self_attn.v_proj.weight": projection(keys, hidden),
        "self_attn.o_proj.weight": projection(hidden, queries),
    }


def mlp(config: Config, size: str = "intermediate_size", name: str = "mlp") -> Tensors:
    hidden, inner = config["hidden_size"], config[size]
    return {
        f"{name}.gate_proj.weight": projection(inner, hidden),
        f"{name}.up_proj.weight": projection(inner, hidden),
        f"{name}.down_proj.weight": projection(hidden, inner),
    }


def decoder(config: Config, layers: list[Tensors], norm_mean: float = 1) -> Tensors:
    hidden = config["hidden_size"]
    tensors: Tensors = {"embed_tokens.weight": Normal((config["vocab_size"], hidden), 0.05)}
    for index, layer in enumerate(layers):
        norms: Tensors = {
            f"{name}_layernorm.weight": norm(hidden, norm_mean) for name in ("input", "post_attention")
        }
        tensors |= prefixed(f"layers.{index}.", layer | norms)
    return tensors | {"norm.weight": norm(hidden, norm_mean)}


def qwen3() -> tuple[Config, Tensors]:
    config: Config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "silu",
        "rope_theta": 1000000,
        "max_position_embeddings": 40960,
        "vocab_size": 151936,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
    }
    layer = attention(config) | mlp(config) | {f"self_attn.{x}_norm.weight": norm(128) for x in "qk"}
    return config, prefixed("model.", decoder(config, [layer] * 28))


def qwen3_5() -> tuple[Config, Tensors]:
    text: Config = {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "full_attention_interval": 4,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "hidden_act": "silu",
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "max_position_embeddings": 262144,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
        "rms_norm_eps": 1e-6,
    }
    full = attention(text, 2) | {f"self_attn.{x}_norm.weight": norm(256, 0) for x in "qk"}
    recurrent: Tensors = {
        "in_proj_qkv.weight": projection(6144, 2048),
        "in_proj_z.weight": projection(2048, 2048),
        "in_proj_b.weight": projection(16, 2048),
        "in_proj_a.weight": projection(16, 2048),
        "conv1d.weight": Normal((6144, 1, 4), 0.5),
        "A_log": Normal((16,), 1),
        "dt_bias": Normal((16,), 1, -3),
        "norm.weight": norm(128),
        "out_proj.weight": projection(2048, 2048),
    }
    layers = [mixer | mlp(text) for mixer in [prefixed("linear_attn.", recurrent)] * 3 + [full]] * 6
    config = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "tie_word_embeddings": True,
    }
    return config, prefixed("model.language_model.", decoder(text, layers, norm_mean=0))


def gpt_oss(layers: int) -> tuple[Config, Tensors]:
    width, experts = 2880, 32
    config: Config = {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "sliding_window": 128,
        "hidden_size": width,
        "intermediate_size": width,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "max_position_embeddings": 131072,
        "vocab_size": 201088,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    }
    layer = attention(config) | {"mlp.router.weight": projection(experts, width)}
    layer |= {name.replace("weight", "bias"): Normal(value.shape[:1], 0.02) for name, value in layer.items()}
    layer["self_attn.sinks"] = Normal((64,), 1)
    for name, rows in (("gate_up_proj", 2 * width), ("down_proj", width)):
        layer[f"mlp.experts.{name}_blocks"] = Bytes((experts, rows, width // 32, 16))
        # Random E2M1 codes are about 3 in size, so 2^-8 and 2^-7 give weights near 1 / sqrt(width).
        layer[f"mlp.experts.{name}_scales"] = Bytes((experts, rows, width // 32), 119, 120)
        layer[f"mlp.experts.{name}_bias"] = Normal((experts, rows), 0.02)
    tensors = prefixed("model.", decoder(config, [layer] * layers))
    return config, tensors | {"lm_head.weight": projection(config["vocab_size"], width)}


def mla() -> tuple[Config, Tensors]:
    """GLM-4.7-Flash's first layers. They are DeepSeek-V3's in kind, whose converter takes any vocabulary."""
    width, heads, experts = 2048, 20, 64
    config: Config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_nextn_predict_layers": 0,
        "hidden_size": width,
        "intermediate_size": 10240,
        "moe_intermediate_size": 1536,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "n_routed_experts": experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
        "scoring_func": "sigmoid",
        "hidden_act": "silu",
        "rope_theta": 1000000,
        "max_position_embeddings": 202752,
        "vocab_size": 154880,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
    }
    mixer: Tensors = {
        "self_attn.q_a_proj.weight": projection(768, width),
        "self_attn.q_a_layernorm.weight": norm(768),
        "self_attn.q_b_proj.weight": projection(heads * (192 + 64), 768),
        "self_attn.kv_a_proj_with_mqa.weight": projection(512 + 64, width),
        "self_attn.kv_a_layernorm.weight": norm(512),
        "self_attn.kv_b_proj.weight": projection(heads * (192 + 256), 512),
        "self_attn.o_proj.weight": projection(width, heads * 256),
    }
    moe: Tensors = {
        "mlp.gate.weight": projection(experts, width),
        "mlp.gate.e_score_correction_bias": Normal((experts,), 0.01),
    }
    for name in ["shared_experts", *(f"experts.{index}" for index in range(experts))]:
        moe |= mlp(config, "moe_intermediate_size", f"mlp.{name}")
    tensors = prefixed("model.", decoder(config, [mixer | mlp(config), mixer | moe, mixer | moe]))
    return config, tensors | {"lm_head.weight": projection(config["vocab_size"], width)}


def mamba2() -> tuple[Config, Tensors]:
    """Nemotron 3 Nano's first seven layers, with 16 of its 128 experts."""
    width, heads, experts, pattern = 2688, 64, 16, "MEMEM*E"
    config: Config = {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "num_hidden_layers": len(pattern),
        "hybrid_override_pattern": pattern,
        "hidden_size": width,
        "intermediate_size": 1856,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "n_routed_experts": experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "mamba_num_heads": heads,
        "mamba_head_dim": 64,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "mamba_hidden_act": "silu",
        "mlp_hidden_act": "relu2",
        "max_position_embeddings": 262144,
        "vocab_size": 151936,
        "tie_word_embeddings": False,
        "layer_norm_epsilon": 1e-5,
        "norm_eps": 1e-5,
    }
    channels = heads * 64 + 2 * 8 * 128
    mixers: dict[str, Tensors] = {
        "M": {
            "in_proj.weight": projection(heads * 64 + channels + heads, width),
            "conv1d.weight": Normal((channels, 1, 4), 0.5),
            "conv1d.bias": Normal((channels,), 0.02),
            "A_log": Normal((heads,), 1),
            "dt_bias": Normal((heads,), 1, -3),
            "D": norm(heads),
            "norm.weight": norm(heads * 64),
            "out_proj.weight": projection(width, heads * 64),
        },
        "E": {
            "gate.weight": projection(experts, width),
            "gate.e_score_correction_bias": Normal((experts,), 0.01),
        },
        "*": {name.removeprefix("self_attn."): tensor for name, tensor in attention(config).items()},
    }
    for name, inner in [("shared_experts", 3712), *((f"experts.{index}", 1856) for index in range(experts))]:
        mixers["E"][f"{name}.up_proj.weight"] = projection(inner, width)
        mixers["E"][f"{name}.down_proj.weight"] = projection(width, inner)
    tensors: Tensors = {
        "backbone.embeddings.weight": Normal((config["vocab_size"], width), 0.05),
        "backbone.norm_f.weight": norm(width),
        "lm_head.weight": projection(config["vocab_size"], width),
    }
    for index, kind in enumerate(pattern):
        layer = prefixed("mixer.", mixers[kind]) | {"norm.weight": norm(width)}
        tensors |= prefixed(f"backbone.layers.{index}.", layer)
    return config, tensors


def as_w8a8(config: Config, tensors: Tensors) -> tuple[Config, Tensors]:
    """Int8 weights with a scale for each channel, which ask for int8 inputs with a scale for each token."""
    deviation = 36  # a row's largest weight is about 3.5 deviations, and becomes 127
    quantized = dict(tensors)
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight") and isinstance(tensor, Normal):
            quantized[name] = Int8(tensor.shape, deviation)
            scale = tensor.deviation / deviation
            quantized[f"{name}_scale"] = Normal((tensor.shape[0], 1), scale / 20, scale)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    group = {
        "targets": ["re:.*_proj$"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    settings = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }
    return config | {"quantization_config": settings}, quantized


SHAPES: dict[str, Callable[[], tuple[Config, Tensors]]] = {
    "qwen3-0.6b": qwen3,
    "qwen3.5-2b": qwen3_5,
    "gpt-oss-20b": lambda: gpt_oss(24),
    "gpt-oss-4-layers": lambda: gpt_oss(4),
    "mla-3-layers": mla,
    "mamba2-7-layers": mamba2,
}
