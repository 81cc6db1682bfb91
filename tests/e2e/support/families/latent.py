"""The families with MLA, an indexer or compressed attention."""

import torch

from support.families.dense import older_rope_keys
from support.tiny import COMMON, PLAIN, QWEN, QWEN3_5, QWEN_TOWER, WINDOW, Variant

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
MLA = COMMON | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "rms_norm_eps": 0.01,
}
DEEPSEEK = MLA | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "scoring_func": "sigmoid",
    "max_position_embeddings": 256,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
# With few heads, many scores are exactly 0, and torch.topk breaks ties in no fixed way.
INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 40}
KIMI_TOWER = {
    "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    | {"num_attention_heads": 1, "pos_emb_height": 4, "pos_emb_width": 4},
    "projection_hidden_size": 16,
}
CSA, HCA = "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK_V4 = COMMON | {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "head_dim": 32,
    "partial_rotary_factor": 0.25,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 24,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", CSA, HCA],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "hc_mult": 3,
    "hc_sinkhorn_iters": 5,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 256,
    "rope_parameters": YARN,
    **INDEXER | {"index_topk": 12},
}
QWEN4 = QWEN3_5 | {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "indexed_attention", "linear_attention"],
    "linear_num_value_heads": 4,
    "hc_count": 3,
    "hc_lowrank": 24,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 48,
    "indexer_compress_ratio": 3,
}
QWEN4_MOE = QWEN4 | {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 48,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
    "eos_token_id": 448,  # it is in the test's prompt, where it cuts the n-grams
}


def published_layers(config):
    config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config.pop("layer_types", None)
    older_rope_keys(config)


def published_kimi(config):
    older_rope_keys(config)
    config["model_type"] = "kimi_k2"


def published_glm5(config):
    published_layers(config)
    del config["indexer_types"]
    config |= {"index_topk_freq": 2, "index_skip_topk_offset": 1, "head_dim": 24}


def published_deepseek_v4(config):
    scaling = config.pop("rope_parameters")["compress"]
    config["rope_scaling"] = {key: scaling[key] for key in ("factor", "original_max_position_embeddings")}
    config["rope_scaling"]["type"] = "yarn"
    ratios = config.pop("compress_rates")
    config["compress_ratios"] = [ratios.get(kind, 0) for kind in config.pop("layer_types")] + [0]
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
    config["qk_rope_head_dim"] = int(config.pop("partial_rotary_factor") * config["head_dim"])


def published_qwen4(config):
    config["layer_types"] = [kind.replace("indexed", "full") for kind in config["layer_types"]]


def random_hash_routes(model):
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), model.config.n_routed_experts).argsort()[:, : table.shape[1]])
        elif name.endswith(("hc.scale", "hc_scale")):
            table.uniform_(0.5, 1.5)
        elif name.endswith("position_bias"):
            table.normal_()


def published_multipliers(model):
    """They shrink as the vocabulary grows. These are no longer the ones that follow from the seed."""
    for name, multipliers in model.state_dict().items():
        if name.endswith("layer_multipliers"):
            multipliers.floor_divide_(512)


VARIANTS = {
    "deepseek-v3": Variant("deepseek_v3", PLAIN, DEEPSEEK, publish=older_rope_keys, gguf={}),
    "kimi-k2.5": Variant(
        "kimi_k25",
        PLAIN,
        DEEPSEEK
        | {"model_type": "deepseek_v3", "attention_bias": True, "rope_interleave": False}
        | {"norm_topk_prob": False, "rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}},
        KIMI_TOWER,
        publish=published_kimi,
    ),
    "glm4-moe-lite": Variant(
        "glm4_moe_lite",
        PLAIN,
        MLA | {"q_lora_rank": None, "n_routed_experts": 8, "first_k_dense_replace": 1},
        publish=published_layers,
    ),
    "deepseek-v3.2": Variant("deepseek_v32", PLAIN, DEEPSEEK | INDEXER, publish=published_layers, gguf={}),
    "glm-5": Variant(
        "glm_moe_dsa",
        PLAIN,
        MLA
        | INDEXER
        | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}
        | {"n_routed_experts": 8, "first_k_dense_replace": 1, "scoring_func": "sigmoid"},
        publish=published_glm5,
        gguf={},
    ),
    "deepseek-v4": Variant(
        "deepseek_v4", PLAIN, DEEPSEEK_V4, adjust=random_hash_routes, publish=published_deepseek_v4
    ),
    "qwen4": Variant("qwen4", QWEN, QWEN4, QWEN_TOWER, publish=published_qwen4),
    "qwen4-moe": Variant("qwen4_moe", QWEN, QWEN4_MOE | {"norm_topk_prob": False}, QWEN_TOWER),
    "qwen4-exp": Variant(
        "qwen4_exp",
        QWEN,
        QWEN4_MOE | {"output_gate_type": "sigmoid", "ple_layer_ids": [3]},
        QWEN_TOWER,
        adjust=published_multipliers,
        publish=published_qwen4,
        gguf={},
        gguf_arguments=("--no-mtp",),
    ),
}
