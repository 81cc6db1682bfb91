"""Families with no experts."""

from support.tiny import (
    DECODER,
    FULL,
    GEMMA,
    GEMMA3,
    GEMMA4,
    GEMMA4_DENSE,
    PLAIN,
    QWEN,
    QWEN3,
    QWEN_TOWER,
    SLIDING,
    TOWER,
    WINDOW,
    Variant,
    scale_weights,
)

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SHORT = {"max_position_embeddings": 256}
FOUR_LAYERS = DECODER | {"num_hidden_layers": 4}
MROPE = {"rope_type": "default", "rope_theta": 5e3, "mrope_section": [12, 10, 10], "mrope_interleaved": True}


def older_rope_keys(config):
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    if "partial_rotary_factor" in scaling:
        config["partial_rotary_factor"] = scaling.pop("partial_rotary_factor")
    config["rope_scaling"] = {"type": scaling.pop("rope_type"), **scaling}


def published_phi3(config):
    older_rope_keys(config)
    config["rope_scaling"]["type"] = "su"
    config["rope_scaling"].pop("original_max_position_embeddings", None)


def published_olmo3(config):
    config["rope_parameters"] = config["rope_parameters"][FULL]
    older_rope_keys(config)


def without(*keys):
    def edit(config):
        for key in keys:
            del config[key]

    return edit


def published_gemma4(config):
    (full,) = config.pop("per_layer_config").values()
    config |= {"global_head_dim": full["head_dim"], "num_global_key_value_heads": full["num_key_value_heads"]}


VARIANTS = {
    "ministral3": Variant(
        "mistral3",
        PLAIN,
        QWEN3
        | SHORT
        | {
            "model_type": "ministral3",
            "rope_parameters": YARN
            | {"rope_theta": 1e3, "llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.5},
        },
        {"vision_config": TOWER | {"model_type": "pixtral", "head_dim": 16}},
        gguf={},
    ),
    "phi3": Variant(
        "phi3",
        PLAIN,
        DECODER
        | SHORT
        | {
            "sliding_window": WINDOW,
            "original_max_position_embeddings": 64,
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 1e3,
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0] * 12,
                "long_factor": [1 + i / 4 for i in range(12)],
            },
        },
        publish=published_phi3,
        gguf={},
    ),
    "granite": Variant(
        "granite",
        PLAIN,
        DECODER
        | {"attention_multiplier": 0.11, "embedding_multiplier": 12, "residual_multiplier": 0.4}
        | {"logits_scaling": 1.5, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        publish=older_rope_keys,
        gguf={},
    ),
    "smollm3": Variant(
        "smollm3",
        PLAIN,
        FOUR_LAYERS | {"no_rope_layer_interval": 3, "use_sliding_window": True, "sliding_window": WINDOW},
        publish=without("no_rope_layers", "layer_types"),
        gguf={"use_sliding_window": False},
    ),
    "olmo2": Variant("olmo2", PLAIN, DECODER, publish=older_rope_keys, gguf={}),
    "olmo3": Variant(
        "olmo3",
        PLAIN,
        FOUR_LAYERS
        | SHORT
        | {
            "sliding_window": WINDOW,
            "rope_parameters": {
                FULL: YARN | {"rope_theta": 2e3, "attention_factor": 1.25},
                SLIDING: {"rope_type": "default", "rope_theta": 2e3},
            },
        },
        publish=published_olmo3,
        gguf={},
    ),
    "seed-oss": Variant(
        "seed_oss", PLAIN, QWEN3 | {"attention_out_bias": True}, publish=older_rope_keys, gguf={}
    ),
    "gemma2": Variant(
        "gemma2",
        GEMMA3,
        GEMMA | {"query_pre_attn_scalar": 20, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
        publish=without("layer_types", "rope_parameters"),
        gguf={"query_pre_attn_scalar": 32},
    ),
    "gemma4-unified": Variant(
        "gemma4_unified",
        GEMMA4,
        {key: value for key, value in GEMMA4_DENSE.items() if key != "hidden_size_per_layer_input"},
        {
            "vision_config": {
                "mm_embed_dim": 16,
                "output_proj_dims": 16,
                "patch_size": 4,
                "mm_posemb_size": 80,
            }
        },
        publish=published_gemma4,
        gguf={},
    ),
    "muse-glimmer": Variant(
        "muse_glimmer",
        PLAIN,
        GEMMA
        | {"num_hidden_layers": 5, "qk_scale_factor": 1.5, "output_multiplier": 0.75}
        | {"final_logit_softcapping": 4.0, "post_norm_eps": 0.01},
        {"vision_config": TOWER},
        adjust=scale_weights({"self_attn.gate_proj.weight": 2}),
        publish=without("layer_types", "layer_rope_theta"),
        gguf={"post_norm_eps": 1e-8},
    ),
    "qwen3-vl": Variant(
        "qwen3_vl", QWEN, QWEN3 | {"rope_parameters": MROPE}, QWEN_TOWER, publish=older_rope_keys, gguf={}
    ),
}
