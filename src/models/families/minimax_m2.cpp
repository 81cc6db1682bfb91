// MiniMax-M2: experts with a sigmoid router in every layer, and a QK-norm that spans all heads.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

void check_fixed_settings(const Config& config) {
  constexpr std::string_view kRemedy = "use another model";
  if (!config.flag("use_qk_norm", true)) config.refuse("use_qk_norm", "true", kRemedy);
  if (config.word("qk_norm_type", "per_layer") != "per_layer")
    config.refuse("qk_norm_type", "per_layer", kRemedy);
  if (config.word("scoring_func", "sigmoid") != "sigmoid") config.refuse("scoring_func", "sigmoid", kRemedy);
  if (config.count("shared_intermediate_size") > 0) config.refuse("shared_intermediate_size", "0", kRemedy);
}

void build(Builder& b) {
  check_fixed_settings(b.config);
  SelfAttention attention{.heads = b.heads()};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const auto attend = [&](Value x, const std::string& layer, int) {
    Qkv qkv = b.project_qkv(x, layer + "self_attn.", attention);
    qkv.queries = b.rms_norm(qkv.queries, layer + "self_attn.q_norm");
    qkv.keys = b.rms_norm(qkv.keys, layer + "self_attn.k_norm");
    return b.linear(b.attend(qkv, attention), layer + "self_attn.o_proj", x.width);
  };
  Moe moe = sigmoid_moe(b, "num_local_experts", "intermediate_size");
  moe.has_correction_bias = b.config.flag("use_routing_bias", true);
  build_decoder(b, attend,
                [&](Value x, const std::string& layer, int) { return moe_block(b, x, layer + "mlp.", moe); });
}

void standardize_config(Config& config) {
  accept_aliases(config, "num_local_experts", {"num_experts"});
  accept_aliases(config, "rotary_dim", {"rope.dimension_count"});
  if (config.has("rotary_dim") && !config.has("partial_rotary_factor"))
    config.set_number("partial_rotary_factor", config.positive("rotary_dim") / config.size("head_dim", 128));
}

}  // namespace

Family minimax_m2_family() {
  return {.types = {"minimax_m2"},
          .gguf_architectures = {"minimax-m2"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 5000000,
                          "num_key_value_heads": 8, "head_dim": 128, "num_local_experts": 256,
                          "num_experts_per_tok": 8, "max_position_embeddings": 196608,
                          "vocab_size": 200064})",
          .build = build,
          .renames = {{"block_sparse_moe.", "mlp."},
                      {".w1.", ".gate_proj."},
                      {".w3.", ".up_proj."},
                      {".w2.", ".down_proj."},
                      {"mlp.e_score_", "mlp.gate.e_score_"}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
