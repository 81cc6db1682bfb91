// ModernBERT: an encoder with RoPE and gated MLPs, in which two of three layers attend only nearby.
#include <cmath>

#include "models/families/encoder.h"
#include "models/folder.h"
#include "models/layer_settings.h"

namespace sluice::models {
namespace {

Bias bias_if(const Builder& b, std::string_view key) {
  return b.config.flag(key) ? Bias::kRequired : Bias::kOptional;
}

Value norm(Builder& b, Value x, const std::string& module) {
  return b.layer_norm(x, module, b.config.positive("norm_eps"), bias_if(b, "norm_bias"));
}

Value attention(Builder& b, Value x, const std::string& prefix, const RotaryEmbedding& rotary, int radius) {
  const AttentionHeads heads = b.mha_heads("num_attention_heads", x.width);
  const Qkv qkv =
      b.split_qkv(b.load_linear(prefix + "Wqkv", 3 * x.width, x.width, b.attention_bias()), x, heads);
  const Value queries = b.rope(qkv.queries, rotary);
  const Value attn_output = b.encoder_attention(queries, b.rope(qkv.keys, rotary), qkv.values, heads,
                                                1 / std::sqrt(static_cast<float>(heads.head_dim)), radius);
  return b.linear(attn_output, prefix + "Wo", x.width, b.attention_bias());
}

Value mlp(Builder& b, Value x, const std::string& prefix) {
  const int size = b.config.size("intermediate_size");
  const LinearWeights fused = b.load_linear(prefix + "Wi", 2 * size, x.width, bias_if(b, "mlp_bias"));
  const Value gate = b.apply(fused.select_outputs(0, size), x);
  const Value up = b.apply(fused.select_outputs(size, size), x);
  return b.linear(b.glu(b.activation("hidden_activation"), gate, up), prefix + "Wo", x.width,
                  bias_if(b, "mlp_bias"));
}

void build(Builder& b, PoolingRules& rules) {
  const Config& config = b.config;
  for (const char* head : {"head.*", "decoder.*"}) b.weights.skip(head);
  rules.segments = 1;
  rules.pair_separators = 1;
  if (const std::string pooling = config.word("classifier_pooling"); pooling != "cls" && pooling != "mean") {
    config.refuse("classifier_pooling", "cls or mean");
  } else if (pooling == "mean" && has_architecture(config, "forsequenceclassification")) {
    rules.reductions = {Reduction::kMean};
  }
  b.max_context = config.size("max_position_embeddings");
  Value x = norm(b, b.embed("embeddings.tok_embeddings", config.size("hidden_size")), "embeddings.norm");
  const int head_dim = b.mha_heads("num_attention_heads", x.width).head_dim;
  const RotaryEmbedding global = b.rotary(head_dim, "full_attention");
  const RotaryEmbedding local = b.rotary(head_dim, "sliding_attention");
  const int radius = config.integer("local_attention", 2, Config::kMaxSize) / 2;
  const std::vector<bool> is_listed_as_full = b.full_attention_layers("sliding_attention", 1);
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    const bool is_full =
        config.has("layer_types") ? is_listed_as_full[i] : i % config.size("global_attn_every_n_layers") == 0;
    const Value normed = i == 0 ? x : norm(b, x, layer + "attn_norm");
    x = b.add(x, attention(b, normed, layer + "attn.", is_full ? global : local, is_full ? 0 : radius));
    x = b.add(x, mlp(b, norm(b, x, layer + "mlp_norm"), layer + "mlp."));
  }
  norm(b, x, "final_norm");
}

void build_classifier(Builder& b, Value x, int labels, bool /*per_token*/) {
  x = b.linear(x, "head.dense", x.width, bias_if(b, "classifier_bias"));
  x = norm(b, b.activate(b.activation("classifier_activation"), x), "head.norm");
  b.linear(x, "classifier", labels, Bias::kRequired);
}

void standardize_config(Config& config) {
  config.copy("rope_theta", config, "global_rope_theta");
  // In the publisher's code, a null means that the local layers share the global base.
  if (config.has("global_rope_theta") || config.has("local_rope_theta"))
    accept_aliases(config, "rope_local_base_freq", {"local_rope_theta", "global_rope_theta"});
  // Unlike a decoder's, its rope_scaling applies to the local layers too.
  if (!config.has("rope_scaling")) return;
  Config parameters = config.child("rope_parameters");
  Config local = parameters.child("sliding_attention");
  local.override_with(config.child("rope_scaling"));
  parameters.set_child("sliding_attention", local);
  config.set_child("rope_parameters", parameters);
}

}  // namespace

Encoder modernbert_encoder() {
  return {.types = {"modernbert"},
          .defaults = R"({"hidden_activation": "gelu", "norm_eps": 1e-5, "rope_theta": 160000,
                          "rope_local_base_freq": 10000, "local_attention": 128,
                          "global_attn_every_n_layers": 3, "classifier_pooling": "cls",
                          "classifier_activation": "gelu", "max_position_embeddings": 8192})",
          .build = build,
          .build_classifier = build_classifier,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
