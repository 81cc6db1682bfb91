// LFM2, dense or MoE: gated short convolutions, with attention in some layers.
#include <algorithm>
#include <cmath>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/mamba2.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

Value short_conv(Builder& b, Value x, const std::string& prefix) {
  const LinearWeights in_proj = b.load_linear(prefix + "in_proj", 3 * x.width, x.width);
  const Value input_gate = b.apply(in_proj.select_outputs(0, x.width), x);
  const Value output_gate = b.apply(in_proj.select_outputs(x.width, x.width), x);
  Value y =
      b.glu(Activation::kIdentity, input_gate, b.apply(in_proj.select_outputs(2 * x.width, x.width), x));
  y = b.graph.add(load_causal_conv(b, prefix + "conv", x.width, "conv_L_cache", Activation::kIdentity,
                                   b.config.flag("conv_bias")),
                  {y});
  return b.linear(b.glu(Activation::kIdentity, output_gate, y), prefix + "out_proj", x.width);
}

// The dense model's config gives a size that is yet to be adjusted, as in the first Llama.
int mlp_size(const Config& config, bool is_moe) {
  if (is_moe) return config.size("intermediate_size");
  const int size = config.size(config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size");
  if (!config.flag("block_auto_adjust_ff_dim", true)) return size;
  const int reduced = 2 * size / 3;
  if (!config.has("block_ffn_dim_multiplier")) return reduced;
  const double multiple = config.size("block_multiple_of", 256);
  const double adjusted =
      std::ceil(std::floor(config.positive("block_ffn_dim_multiplier") * reduced) / multiple) * multiple;
  if (adjusted < 1 || adjusted > Config::kMaxSize) config.refuse("block_ffn_dim_multiplier", "near 1");
  return static_cast<int>(adjusted);
}

Moe read_moe(const Builder& b) {
  Moe moe = sigmoid_moe(b, "num_experts", "moe_intermediate_size");
  moe.has_correction_bias = b.config.flag("use_expert_bias", true);
  moe.router.renormalize = b.config.flag("norm_topk_prob", true);
  moe.router.epsilon = 1e-6F;
  moe.routed_scaling_factor = b.config.positive("routed_scaling_factor", 1);
  return moe;
}

void build(Builder& b) {
  const Config& config = b.config;
  const bool is_moe = config.word("model_type") == "lfm2_moe";
  std::vector<bool> is_attention = b.full_attention_layers("conv", 1);
  if (!config.has("layer_types") && config.has("full_attn_idxs")) {
    for (int i = 0; i < b.num_layers(); ++i)
      is_attention[i] = std::ranges::count(config.numbers("full_attn_idxs"), i) > 0;
  }
  SelfAttention attention{.heads = b.heads(), .qk_norm = true};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const auto mix = [&](Value x, const std::string& layer, int i) {
    return is_attention[i] ? b.self_attention(x, layer + "self_attn.", attention)
                           : short_conv(b, x, layer + "conv.");
  };
  build_decoder(b, mix, [&](Value x, const std::string& layer, int i) {
    return is_moe && i >= config.count("num_dense_layers")
               ? moe_block(b, x, layer + "mlp.", read_moe(b))
               : b.mlp(x, layer + "mlp.", mlp_size(config, is_moe), Activation::kSilu);
  });
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_layer_types(config, "conv");
  config.copy("conv_L_cache", config, "shortconv.l_cache");
  config.copy("norm_eps", config, "rms_norm_eps");
  config.copy("routed_scaling_factor", config, "expert_weights_scale");
  config.set_flag("block_auto_adjust_ff_dim", false);
  config.set_number("num_dense_layers", config.count("leading_dense_block_count"));
  config.set_flag("use_expert_bias", weights.has(layer_prefix(config.size("num_hidden_layers") - 1) +
                                                 "mlp.gate.e_score_correction_bias"));
}

void standardize_config(Config& config) {
  config.set_number("rms_norm_eps", config.positive("norm_eps", 1e-5));
  config.copy("tie_word_embeddings", config, "tie_embedding");
}

}  // namespace

Family lfm2_family() {
  return {.types = {"lfm2", "lfm2_moe"},
          .gguf_architectures = {"lfm2", "lfm2moe"},
          .defaults = R"({"hidden_act": "silu", "rope_theta": 1000000, "tie_word_embeddings": true,
                          "num_key_value_heads": 8, "conv_L_cache": 3, "block_ffn_dim_multiplier": 1,
                          "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4,
                          "max_position_embeddings": 128000, "vocab_size": 65536})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{".operator_norm.", ".input_layernorm."},
                      {".ffn_norm.", ".post_attention_layernorm."},
                      {"embedding_norm.", "norm."},
                      {"self_attn.out_proj.", "self_attn.o_proj."},
                      {".q_layernorm.", ".q_norm."},
                      {".k_layernorm.", ".k_norm."},
                      {".feed_forward.", ".mlp."},
                      {".w1.", ".gate_proj."},
                      {".w3.", ".up_proj."},
                      {".w2.", ".down_proj."},
                      {".expert_bias", ".gate.e_score_correction_bias"}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
