// DeepSeek-V3 and R1, Kimi K2, the text model of Kimi K2.5, and GLM-4.7-Flash: MLA, and DeepSeek's MoE block.
#include "models/families/family.h"
#include "models/heads/mtp.h"
#include "models/layer_settings.h"
#include "models/mla.h"

namespace sluice::models {
namespace {

Sublayer self_attention(Builder& b) {
  return [&b, mla = read_mla(b)](Value x, const std::string& layer, int) {
    return mla_attention(b, x, layer + "self_attn.", mla);
  };
}

void build(Builder& b) { build_mla_decoder(b, self_attention(b)); }

void build_mtp(HeadBuilder& b, const MtpModules& modules) {
  build_deepseek_mtp_head(b, modules, self_attention(b));
}

void standardize_config(Config& config) { accept_aliases(config, "n_routed_experts", {"num_local_experts"}); }

}  // namespace

Family deepseek_v3_family() {
  return {.types = {"deepseek_v3", "kimi_k2", "kimi_k25_text"},
          .gguf_architectures = {"deepseek2"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                          "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
                          "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
                          "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
                          "routed_scaling_factor": 2.5, "max_position_embeddings": 4096,
                          "vocab_size": 129280})",
          // Kimi's and GLM's, since a GGUF file does not say which of these models it holds.
          .stop_tokens = {"<|im_end|>", "<|user|>", "<|observation|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_mla_config,
          .renames = {{"^language_model.model.blocks.",
                       "language_model.model.layers."}},  // as transformers saves K2.5
          .standardize_config = standardize_config,
          .build_mtp = build_mtp};
}

Family glm4_moe_lite_family() {
  return {.types = {"glm4_moe_lite"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000,
                          "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
                          "qk_rope_head_dim": 64, "v_head_dim": 256, "first_k_dense_replace": 1,
                          "n_routed_experts": 64, "num_experts_per_tok": 4, "n_shared_experts": 1,
                          "moe_intermediate_size": 1536, "routed_scaling_factor": 1.8,
                          "max_position_embeddings": 202752, "vocab_size": 154880})",
          .stop_tokens = {"<|user|>", "<|observation|>"},
          .build = build,
          .standardize_config = standardize_config,
          .build_mtp = build_mtp};
}

}  // namespace sluice::models
