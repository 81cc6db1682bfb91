// DeepSeek-V3.2 and GLM-5: MLA over the positions that a lightning indexer chooses.
#include <algorithm>

#include "models/families/family.h"
#include "models/heads/mtp.h"
#include "models/layer_settings.h"
#include "models/mla.h"

namespace sluice::models {
namespace {

// A layer of GLM-5.2 may instead reuse the choice of the last layer that has an indexer.
bool has_own_indexer(const Config& config, int layer) {
  for (const char* key : {"indexer_types", "index_topk_pattern"}) {
    if (!config.has(key)) continue;
    std::vector<std::string> types;
    if (config.has_text(key)) {
      for (const char letter : config.text(key))
        types.emplace_back(letter == 'F' ? "full" : letter == 'S' ? "shared" : "");
    } else {
      types = config.words(key);
    }
    if (layer >= std::ssize(types) || (types[layer] != "full" && (layer == 0 || types[layer] != "shared")))
      config.refuse(key, "full or shared for each layer, and full for the first");
    return types[layer] == "full";
  }
  const int offset = config.has("index_skip_topk_offset") ? config.count("index_skip_topk_offset") : 2;
  const bool is_own = std::max(layer - offset + 1, 0) % std::max(config.count("index_topk_freq"), 1) == 0;
  if (layer == 0 && !is_own) config.refuse("index_skip_topk_offset", "at least 1");
  return is_own;
}

void build(Builder& b) {
  const Mla mla = read_mla(b);
  const bool is_glm = b.config.word("model_type") == "glm_moe_dsa";
  Value positions;
  build_mla_decoder(b, [&](Value x, const std::string& layer, int i) {
    const std::string indexer = layer + "self_attn.indexer.";
    return mla_attention(b, x, layer + "self_attn.", mla, [&](Value input, Value query_latent) {
      if (has_own_indexer(b.config, i)) {
        positions = lightning_indexer(b, input, query_latent, indexer, mla, is_glm);
      } else {
        b.weights.skip(indexer + "*");
      }
      return positions;
    });
  });
}

// A head without an indexer of its own attends to every position.
void build_mtp(HeadBuilder& b, const MtpModules& modules) {
  const Mla mla = read_mla(b);
  const std::string indexer = modules.layer + "self_attn.indexer.";
  const ChoosePositions choose = [&](Value input, Value query_latent) {
    return lightning_indexer(b, input, query_latent, indexer, mla,
                             b.config.word("model_type") == "glm_moe_dsa");
  };
  build_deepseek_mtp_head(b, modules, [&](Value x, const std::string& layer, int) {
    return mla_attention(b, x, layer + "self_attn.", mla, b.weights.has(indexer + "wk") ? choose : nullptr);
  });
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_mla_config(config, weights);
  const std::vector<double> listed = config.numbers("attention.indexer.types");
  std::vector<std::string> types;
  for (int i = 0; i < config.size("num_hidden_layers"); ++i) {
    const bool is_own =
        i < std::ssize(listed) ? listed[i] != 0 : weights.has(layer_prefix(i) + "self_attn.indexer.wk");
    types.emplace_back(is_own ? "full" : "shared");
  }
  config.set_words("indexer_types", types);
}

void standardize_config(Config& config) {
  accept_aliases(config, "n_routed_experts", {"num_local_experts", "num_experts"});
}

}  // namespace

Family deepseek_v32_family() {
  return {.types = {"deepseek_v32"},
          .gguf_architectures = {"deepseek32"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
                          "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3,
                          "index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048,
                          "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
                          "moe_intermediate_size": 2048, "n_group": 8, "topk_group": 4,
                          "routed_scaling_factor": 2.5, "max_position_embeddings": 163840,
                          "vocab_size": 129280})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config,
          .build_mtp = build_mtp};
}

Family glm_moe_dsa_family() {
  return {.types = {"glm_moe_dsa"},
          .gguf_architectures = {"glm-dsa"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000,
                          "q_lora_rank": 2048, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
                          "qk_rope_head_dim": 64, "v_head_dim": 256, "first_k_dense_replace": 3,
                          "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
                          "n_routed_experts": 256, "num_experts_per_tok": 8, "n_shared_experts": 1,
                          "moe_intermediate_size": 2048, "routed_scaling_factor": 2.5,
                          "max_position_embeddings": 202752, "vocab_size": 154880})",
          .stop_tokens = {"<|user|>", "<|observation|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config,
          .build_mtp = build_mtp};
}

}  // namespace sluice::models
