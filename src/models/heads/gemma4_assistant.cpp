#include "models/heads/gemma4_assistant.h"

#include <cmath>
#include <stdexcept>
#include <utility>

#include "models/families/family.h"
#include "models/folder.h"

namespace sluice::models {

Family gemma4_family();

namespace {

// That of the target's last layer of the type that has one.
int shared_cache(const HeadBuilder& b, bool is_full) {
  const std::vector<KvCache>& caches = b.target.graph.caches();
  for (int cache = static_cast<int>(caches.size()) - 1; cache >= 0; --cache) {
    if ((caches[cache].window == 0) == is_full) return cache;
  }
  b.config.refuse("layer_types", "types that the model has", "use the assistant made for this model");
}

// The row is at the last position in the cache, and its query is that of the next.
RotaryEmbedding rotary_of_next_position(HeadBuilder& b, int head_dim, bool is_full) {
  RotaryEmbedding rotary = b.rotary(head_dim, is_full ? "full_attention" : "sliding_attention");
  auto angles = std::get<op::RopeCosSin>(b.graph.nodes()[rotary.cos_sin.node].op);
  angles.position_offset = 1;
  rotary.cos_sin = b.graph.add(std::move(angles));
  return rotary;
}

Value attention(HeadBuilder& b, Value x, const std::string& prefix, bool is_full) {
  const op::Attention attend{shared_cache(b, is_full)};
  const int head_dim = b.graph.caches()[attend.cache].head_dim;
  Value queries =
      b.linear(x, prefix + "q_proj", b.config.integer("num_attention_heads", 1, kMaxHeads) * head_dim);
  queries = b.rms_norm(queries, prefix + "q_norm", head_dim);
  queries = b.rope(queries, rotary_of_next_position(b, head_dim, is_full));
  // The oldest key of that row's window may be in a block that has been freed, which the drafter then masks.
  const op::MaskedAttention masked{attend, op::MaskedAttention::AttentionMask::kDecoderSelfAttention};
  return b.linear(b.graph.add(is_full ? Op(attend) : Op(masked), {queries}), prefix + "o_proj", x.width);
}

// With use_ordered_embeddings, the reference scores only the tokens near the best centroids. This scores all.
void build(HeadBuilder& b) {
  const Config& config = b.config;
  std::vector<bool> is_full = b.full_attention_layers("sliding_attention", 6);
  is_full.back() = true;
  const Value hidden = b.previous(b.target_hidden_states());
  const Value embeddings = b.scale(b.target_embeddings(), std::sqrt(hidden.width));
  Value x =
      b.linear(b.graph.add(op::Concat{}, {embeddings, hidden}), "pre_projection", config.size("hidden_size"));
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    Value y = attention(b, b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", is_full[i]);
    x = b.add(x, b.rms_norm(y, layer + "post_attention_layernorm"));
    y = b.mlp(b.rms_norm(x, layer + "pre_feedforward_layernorm"), layer + "mlp.",
              config.size("intermediate_size"), b.activation("hidden_activation"));
    x = b.add(x, b.rms_norm(y, layer + "post_feedforward_layernorm"));
    x = b.scale(x, b.weights.floats(layer + "layer_scalar", {1}).front());
  }
  x = b.rms_norm(x, "norm");
  const Value projected = b.linear(x, "post_projection", hidden.width);
  b.set_outputs(projected,
                b.linear(x, b.weights.has("lm_head") ? "lm_head" : "embed_tokens", b.target_vocab_size()));
}

}  // namespace

DraftHead load_gemma4_assistant(const Target& target, Config config, const Weights& weights) {
  if (const std::string type = target.config.word("model_type"); !type.starts_with("gemma4"))
    throw std::runtime_error(config.source() + " is of an assistant for Gemma 4, and the model's type is " +
                             type);
  const Family family = gemma4_family();
  if (weights.is_gguf()) family.translate_gguf_config(config, weights);
  config.default_to(Config(family.defaults, "the family's defaults"));
  HeadBuilder builder(target, config, weights);
  with_config_errors(config, [&] { build(builder); });
  return builder.finish("Gemma 4 assistant");
}

}  // namespace sluice::models
