// Nomic Embed: BERT with RoPE and SwiGLU.
#include <cmath>

#include "models/families/encoder.h"
#include "models/layer_settings.h"

namespace sluice::models {
namespace {

// Published checkpoints and transformers' own modules name the tensors differently.
struct Names {
  const char* embedding_norm;
  const char* layers;
  const char* o_proj;
  const char* attention_norm;
  const char* gate_proj;
  const char* up_proj;
  const char* down_proj;
  const char* mlp_norm;
};
constexpr Names kPublished{"emb_ln",   "encoder.", "attn.out_proj", "norm1",
                           "mlp.fc12", "mlp.fc11", "mlp.fc2",       "norm2"};
constexpr Names kTransformers{"embeddings.LayerNorm", "",
                              "self_attn.o_proj",     "post_attention_layernorm",
                              "mlp.gate_proj",        "mlp.up_proj",
                              "mlp.down_proj",        "post_mlp_layernorm"};

// The publisher's code has these options, and transformers none of them.
void check_fixed_settings(const Config& config) {
  constexpr std::string_view kRemedy = "use another model";
  for (const char* key : {"prenorm", "use_rms_norm", "parallel_block", "causal", "rotary_emb_interleaved"}) {
    if (config.flag(key)) config.refuse(key, "false", kRemedy);
  }
  if (config.count("moe_every_n_layers") > 0) config.refuse("moe_every_n_layers", "0", kRemedy);
  if (config.has("rotary_emb_scale_base")) config.refuse("rotary_emb_scale_base", "null", kRemedy);
  if (config.word("activation_function", "swiglu") != "swiglu")
    config.refuse("activation_function", "swiglu", kRemedy);
}

void build(Builder& b, PoolingRules& rules) {
  const Config& config = b.config;
  check_fixed_settings(config);
  rules.segments = config.size("type_vocab_size");
  rules.pair_separators = 1;
  const bool is_published = !b.weights.has(kTransformers.embedding_norm + std::string(".weight"));
  const Names& names = is_published ? kPublished : kTransformers;
  const double epsilon = config.positive("layer_norm_eps");
  const AttentionHeads heads = b.heads();
  const RotaryEmbedding rotary = b.rotary(heads.head_dim);
  Value x = b.embed("embeddings.word_embeddings", config.size("hidden_size"));
  x = b.layer_norm(b.add(x, token_type_embeddings(b, rules.segments, x.width)), names.embedding_norm,
                   epsilon);
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = names.layers + layer_prefix(i);
    const int rows = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim;
    const Qkv qkv = is_published ? b.split_qkv(b.load_linear(layer + "attn.Wqkv", rows, x.width), x, heads)
                                 : b.project_qkv(x, layer + "self_attn.", {heads});
    const Value queries = b.rope(qkv.queries, rotary);
    const Value attn_output = b.encoder_attention(queries, b.rope(qkv.keys, rotary), qkv.values, heads,
                                                  1 / std::sqrt(static_cast<float>(heads.head_dim)));
    x = b.add(x, b.linear(attn_output, layer + names.o_proj, x.width));
    x = b.layer_norm(x, layer + names.attention_norm, epsilon);
    const Value gate = b.linear(x, layer + names.gate_proj, config.size("intermediate_size"));
    const Value up = b.linear(x, layer + names.up_proj, gate.width);
    x = b.add(x, b.linear(b.glu(b.activation("hidden_act"), gate, up), layer + names.down_proj, x.width));
    x = b.layer_norm(x, layer + names.mlp_norm, epsilon);
  }
}

void build_classifier(Builder& b, Value x, int labels, bool per_token) {
  const std::string root = b.weights.has("bert.pooler.dense") ? "bert." : "nomic_bert.";
  build_tanh_classifier(b, x, root + "pooler.dense", "classifier", labels, per_token);
}

void standardize_config(Config& config) {
  accept_aliases(config, "hidden_size", {"n_embd"});
  accept_aliases(config, "num_hidden_layers", {"n_layer"});
  accept_aliases(config, "num_attention_heads", {"n_head"});
  accept_aliases(config, "intermediate_size", {"n_inner"});
  accept_aliases(config, "layer_norm_eps", {"layer_norm_epsilon"});
  accept_aliases(config, "rope_theta", {"rotary_emb_base"});
  accept_aliases(config, "partial_rotary_factor", {"rotary_emb_fraction"});
  // Not n_positions, which counts what a dynamic scaling reaches.
  accept_aliases(config, "max_position_embeddings", {"max_trained_positions"});
}

}  // namespace

Encoder nomic_bert_encoder() {
  return {.types = {"nomic_bert"},
          .defaults = R"({"hidden_act": "silu", "layer_norm_eps": 1e-12, "rope_theta": 1000,
                          "type_vocab_size": 2, "max_position_embeddings": 2048})",
          .build = build,
          .build_classifier = build_classifier,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
