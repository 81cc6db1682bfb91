"""Families with experts."""

from support.families.dense import FOUR_LAYERS, MROPE, SHORT, YARN, older_rope_keys, without
from support.tiny import (
    DECODER,
    EXPERTS,
    FULL,
    PLAIN,
    QWEN,
    QWEN3,
    QWEN3_5,
    QWEN_TOWER,
    SLIDING,
    TOWER,
    WINDOW,
    Variant,
    scale_weights,
)

ROUTED = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
GROUPED = ROUTED | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
LLAMA3 = {"rope_type": "llama3", "factor": 2.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 5e3}
WINDOWED = FOUR_LAYERS | {"head_dim": 32, "sliding_window": WINDOW}
WINDOWED |= {"layer_types": [FULL, SLIDING, SLIDING, SLIDING]}
LOCAL_ROPE = {"rope_type": "default", "rope_theta": 300.0}


def published_llama4(config):
    older_rope_keys(config)
    without("layer_types", "moe_layers")(config)
    config |= {"no_rope_layers": [], "attn_temperature_tuning": 4}


def transposed_experts(tensors):
    return {name: t.mT.contiguous() if ".experts." in name else t for name, t in tensors.items()}


def published_minimax(config):
    older_rope_keys(config)
    config["rotary_dim"] = int(config.pop("partial_rotary_factor") * config["head_dim"])


def published_laguna(config):
    parameters = config.pop("rope_parameters")
    config |= {"rope_parameters": parameters[FULL], "swa_rope_parameters": parameters[SLIDING]}


def published_mimo(config):
    parameters = config.pop("rope_parameters")
    config |= {
        "rope_theta": parameters[FULL]["rope_theta"],
        "swa_rope_theta": parameters[SLIDING]["rope_theta"],
        "partial_rotary_factor": parameters[FULL]["partial_rotary_factor"],
        "hybrid_layer_pattern": [int(kind == SLIDING) for kind in config.pop("layer_types")],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.pop("mlp_layer_types")],
        "layernorm_epsilon": config.pop("rms_norm_eps"),
        "sliding_window_size": config["sliding_window"] - 1,
        "sliding_window": config["sliding_window"] - 1,
        "swa_num_key_value_heads": 2 * config["num_key_value_heads"],
        "topk_method": "noaux_tc",
    }
    config |= {f"swa_{key}": config[key] for key in ("num_attention_heads", "head_dim", "v_head_dim")}


def published_step(config):
    parameters = config.pop("rope_parameters")
    layers = [parameters[kind] for kind in config["layer_types"]]
    sparse = [str(i) for i, kind in enumerate(config.pop("mlp_layer_types")) if kind == "sparse"]
    config |= {
        "rope_theta": [layer["rope_theta"] for layer in layers],
        "partial_rotary_factors": [layer["partial_rotary_factor"] for layer in layers],
        "rope_scaling": {key: value for key, value in LLAMA3.items() if key != "rope_theta"},
        "yarn_only_types": [FULL],
        "moe_layers_enum": ",".join(sparse),
        "attention_other_setting": {"num_attention_heads": config.pop("num_sliding_attention_heads")},
        "num_attention_groups": config.pop("num_key_value_heads"),
        "moe_num_experts": config.pop("n_routed_experts"),
        "moe_top_k": config.pop("num_experts_per_tok"),
    }
    del config["per_layer_config"]


VARIANTS = {
    "mixtral": Variant(
        "mixtral",
        PLAIN,
        DECODER | {"intermediate_size": 64, "sliding_window": WINDOW},
        publish=older_rope_keys,
        gguf={"sliding_window": None},
    ),
    "qwen3-next": Variant(
        "qwen3_next",
        QWEN,
        QWEN3_5
        | EXPERTS
        | {"linear_num_value_heads": 6, "linear_value_head_dim": 16, "shared_expert_intermediate_size": 64}
        | {"moe_intermediate_size": 32, "mlp_only_layers": [1], "norm_topk_prob": False}
        | {"rope_parameters": LOCAL_ROPE | {"partial_rotary_factor": 0.25}},
        publish=older_rope_keys,
        gguf={"mlp_only_layers": [], "norm_topk_prob": True},
        gguf_arguments=("--no-mtp",),
    ),
    "qwen3-vl-moe": Variant(
        "qwen3_vl_moe",
        QWEN,
        QWEN3 | EXPERTS | {"moe_intermediate_size": 32, "rope_parameters": MROPE},
        QWEN_TOWER,
        publish=older_rope_keys,
        publish_tensors=transposed_experts,
        gguf={},
    ),
    "llama4": Variant(
        "llama4",
        PLAIN,
        FOUR_LAYERS
        | {"head_dim": 32, "intermediate_size": 64, "intermediate_size_mlp": 96, "rope_parameters": LLAMA3}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "interleave_moe_layer_step": 2}
        | {"attention_chunk_size": 24, "floor_scale": 30, "attn_scale": 0.4},
        {
            "vision_config": TOWER
            | {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
        },
        publish=published_llama4,
        gguf={"attention_chunk_size": 8192, "floor_scale": 8192},
    ),
    "glm4-moe": Variant(
        "glm4_moe",
        PLAIN,
        QWEN3
        | GROUPED
        | {"num_hidden_layers": 3, "n_shared_experts": 2, "use_qk_norm": True, "attention_bias": True},
        publish=older_rope_keys,
        gguf={},
        gguf_arguments=("--no-mtp",),
    ),
    "minimax-m2": Variant(
        "minimax_m2",
        PLAIN,
        QWEN3 | {"intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 3, "rotary_dim": 32},
        publish=published_minimax,
        gguf={},
    ),
    "laguna": Variant(
        "laguna",
        PLAIN,
        WINDOWED
        | SHORT
        | EXPERTS
        | {
            "moe_intermediate_size": 32,
            "shared_expert_intermediate_size": 64,
            "moe_routed_scaling_factor": 2.5,
        }
        | {"num_attention_heads_per_layer": [4, 6, 6, 6], "moe_router_logit_softcapping": 2.0}
        | {
            "rope_parameters": {
                FULL: YARN | {"rope_theta": 5e3, "partial_rotary_factor": 0.5},
                SLIDING: LOCAL_ROPE,
            }
        },
        publish=published_laguna,
        gguf={"moe_router_logit_softcapping": 0.0, "gating": "per-element"},
    ),
    "mimo-v2-flash": Variant(
        "mimo_v2_flash",
        QWEN,
        WINDOWED
        | GROUPED
        | {"num_key_value_heads": 1, "head_dim": 48, "v_head_dim": 32, "rms_norm_eps": 1e-3}
        | {
            "rope_parameters": {
                FULL: {"rope_type": "default", "rope_theta": 5e3, "partial_rotary_factor": 0.334},
                SLIDING: LOCAL_ROPE | {"partial_rotary_factor": 0.334},
            }
        },
        publish=published_mimo,
        converts_published_config=True,
        gguf={"routed_scaling_factor": 1.0},
        gguf_arguments=("--no-mtp",),
    ),
    "step3p7": Variant(
        "step3p7",
        PLAIN,
        WINDOWED
        | ROUTED
        | {"num_sliding_attention_heads": 6, "share_expert_dim": 64, "moe_router_scaling_factor": 3.0}
        | {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"], "pad_token_id": 1}
        | {"swiglu_limits": [0, 0, 0.7, 1.0], "swiglu_limits_shared": [1.5, 0, 0, 0.8]}
        | {
            "rope_parameters": {
                FULL: LLAMA3 | {"partial_rotary_factor": 0.5},
                SLIDING: LOCAL_ROPE | {"partial_rotary_factor": 1.0},
            }
        },
        {"vision_config": TOWER | {"image_size": 56, "patch_size": 14}},
        adjust=scale_weights({"g_proj.weight": 2}),
        publish=published_step,
        converts_published_config=True,
        gguf={},
    ),
}
