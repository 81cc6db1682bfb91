"""The hybrids with Mamba-2, short convolutions or Kimi Delta Attention."""

from support.families.dense import older_rope_keys
from support.families.latent import MLA
from support.tiny import DECODER, FULL, LINEAR, PLAIN, Variant

SMALL = DECODER | {"hidden_size": 64, "intermediate_size": 96}
NEMOTRON = SMALL | {
    "layers_block_type": [LINEAR, "mlp", FULL, LINEAR],
    "num_hidden_layers": 4,
    "head_dim": 24,
    "mamba_num_heads": 6,
    "mamba_head_dim": 20,
    "ssm_state_size": 12,
    "n_groups": 2,
    "chunk_size": 16,
    "layer_norm_epsilon": 0.01,
}
NEMOTRON_MOE = NEMOTRON | {
    "layers_block_type": [LINEAR, "moe", FULL, "moe"],
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
    "moe_latent_size": 40,
    "routed_scaling_factor": 2.5,
}
GRANITE = SMALL | {
    "layer_types": [LINEAR, FULL],
    "mamba_n_heads": 2,
    "mamba_d_state": 12,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 48,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
LFM2 = SMALL | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "norm_eps": 0.01}
KIMI_LINEAR = MLA | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "q_lora_rank": None,
    "num_local_experts": 8,
    "linear_num_heads": 3,
    "linear_head_dim": 24,
}
OLDER_NAMES = {LINEAR: "mamba", FULL: "attention"}


def published_nemotron_h(config):
    letters = {LINEAR: "M", FULL: "*", "mlp": "-", "moe": "E"}
    config["hybrid_override_pattern"] = "".join(letters[kind] for kind in config.pop("layers_block_type"))
    config["num_hidden_layers"] = len(config["hybrid_override_pattern"])
    config["attention_head_dim"] = config.pop("head_dim")


def published_nemotron_3(config):
    config["layers_block_type"] = [OLDER_NAMES.get(kind, kind) for kind in config["layers_block_type"]]
    config["time_step_limit"] = [0.0, float("inf")]


def published_granite(config):
    config["layer_types"] = [OLDER_NAMES[kind] for kind in config["layer_types"]]
    config["position_embedding_type"] = config["position_embedding_type"] or "nope"


def published_lfm2(config):
    older_rope_keys(config)
    config["full_attn_idxs"] = [i for i, kind in enumerate(config.pop("layer_types")) if kind == FULL]
    config["block_ff_dim"] = config.pop("intermediate_size")
    config["tie_embedding"] = config.pop("tie_word_embeddings")


def published_kimi_linear(config):
    kinds = list(enumerate(config.pop("layer_types"), 1))
    config["linear_attn_config"] = {
        "full_attn_layers": [number for number, kind in kinds if kind == FULL],
        "kda_layers": [number for number, kind in kinds if kind == LINEAR],
        "num_heads": config.pop("linear_num_heads"),
        "head_dim": config.pop("linear_head_dim"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config["moe_router_activation_func"] = "sigmoid"
    config["num_shared_experts"] = config.pop("n_shared_experts", config.get("num_shared_experts"))


VARIANTS = {
    "nemotron-h": Variant(
        "nemotron_h",
        PLAIN,
        NEMOTRON | {"use_bias": True, "mlp_bias": True, "time_step_limit": [0.2, 1.0]},
        publish=published_nemotron_h,
        gguf={"time_step_limit": [0.0, 1e9], "mamba_head_dim": 32},
        converts_published_config=True,
    ),
    "nemotron-3": Variant(
        "nemotron_h", PLAIN, NEMOTRON_MOE, publish=published_nemotron_3, gguf={"mamba_head_dim": 32}
    ),
    "granite-hybrid": Variant(
        "granitemoehybrid", PLAIN, GRANITE, publish=published_granite, gguf={}, converts_published_config=True
    ),
    "granite-hybrid-dense": Variant(
        "granitemoehybrid",
        PLAIN,
        GRANITE
        | {"num_local_experts": 0, "position_embedding_type": "rope", "attention_bias": True}
        | {"mamba_n_groups": 2, "mamba_conv_bias": False},
        publish=published_granite,
    ),
    "lfm2": Variant(
        "lfm2",
        PLAIN,
        LFM2 | {"block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3, "conv_bias": True},
        publish=published_lfm2,
        gguf={"conv_bias": False},
    ),
    "lfm2-moe": Variant(
        "lfm2_moe",
        PLAIN,
        LFM2
        | {
            "num_dense_layers": 1,
            "num_experts": 8,
            "moe_intermediate_size": 32,
            "routed_scaling_factor": 1.5,
        },
        publish=older_rope_keys,
        gguf={"routed_scaling_factor": 1.0},
    ),
    "kimi-linear": Variant(
        "kimi_linear",
        PLAIN,
        KIMI_LINEAR,
        publish=published_kimi_linear,
        gguf={"first_k_dense_replace": 0, "linear_num_heads": 4},
        converts_published_config=True,
    ),
}
