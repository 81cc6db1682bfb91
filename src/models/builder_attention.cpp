// Builder's attention layers and RoPE.
#include <cmath>
#include <stdexcept>
#include <utility>

#include "models/builder.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// GGUF stores Llama 3's RoPE scaling and Gemma 4's partial rotary factor as a divisor for each frequency.
void divide_frequencies(const std::vector<float>& divisors, std::vector<float>& frequencies) {
  for (size_t i = 0; i < frequencies.size(); ++i) {
    if (!(divisors[i] > 0))
      throw std::runtime_error("tensor rope_freqs.weight is not positive; convert the model again");
    frequencies[i] /= divisors[i];
  }
  constexpr float kNoRotation = 1e-20F;
  while (frequencies.size() > 1 && frequencies.back() < kNoRotation) frequencies.pop_back();
}

}  // namespace

AttentionHeads Builder::heads(const Config& overrides) const {
  const auto holder = [&](const char* key) -> const Config& {
    return overrides.has(key) ? overrides : config;
  };
  const auto read = [&](const char* key, int limit, int fallback) {
    return holder(key).has(key) ? holder(key).integer(key, 1, limit) : fallback;
  };
  AttentionHeads heads{.num_heads =
                           holder("num_attention_heads").integer("num_attention_heads", 1, kMaxHeads)};
  heads.num_kv_heads = read("num_key_value_heads", kMaxHeads, heads.num_heads);
  heads.head_dim = read("head_dim", kMaxHeadDim, config.size("hidden_size") / heads.num_heads);
  if (heads.num_heads % heads.num_kv_heads != 0) {
    holder("num_key_value_heads")
        .refuse("num_key_value_heads",
                "a divisor of the " + std::to_string(heads.num_heads) + " attention heads");
  }
  if (heads.head_dim == 0 || heads.head_dim % 2 != 0 || heads.head_dim > kMaxHeadDim) {
    if (holder("head_dim").has("head_dim")) holder("head_dim").refuse("head_dim", "even");
    config.refuse("num_attention_heads", "a count that splits hidden_size into heads of an even size");
  }
  return heads;
}

AttentionHeads Builder::mha_heads(std::string_view key, int width) const {
  const int count = config.integer(key, 1, kMaxHeads);
  if (width % count != 0) config.refuse(key, "a divisor of the width, " + std::to_string(width));
  return {count, count, width / count};
}

RotaryEmbedding Builder::rotary(const Config& settings, int head_dim, std::string_view layer_type) {
  RopeSettings rope = read_rope(settings, head_dim, max_model_len, layer_type);
  std::vector<float>& frequencies = rope.cos_sin.frequencies;
  if (layer_type != "sliding_attention" && weights.has("rope_freqs.weight")) {
    // Under partial RoPE, some files still have a divisor for every pair of the head.
    const bool is_padded = weights.stored_shape("rope_freqs.weight") == Shape{head_dim / 2};
    divide_frequencies(
        weights.floats("rope_freqs.weight", {is_padded ? head_dim / 2 : std::ssize(frequencies)}),
        frequencies);
  }
  // Where RoPE is set per layer type, max_position_embeddings already includes the scaling.
  if (layer_type.empty()) max_context = rope.max_context;
  return {graph.add(std::move(rope.cos_sin)), rope.rope};
}

RotaryEmbedding Builder::mrope(int head_dim, const std::vector<double>& default_sections) {
  constexpr std::string_view kKey = "mrope_section";
  RopeSettings settings = read_rope(config, head_dim, max_model_len);
  max_context = settings.max_context;
  const Config parameters = rope_section(config, kKey);
  const std::vector<double> sections = parameters.has(kKey) ? parameters.numbers(kKey) : default_sections;
  if (sections.size() != 3) parameters.refuse(kKey, "three numbers");
  op::MRope angles{std::move(settings.cos_sin)};
  for (int pair = 0; pair < std::ssize(angles.angles.frequencies); ++pair)
    angles.axes.push_back(static_cast<op::MRope::Axis>(pair < 3 * sections[pair % 3] ? pair % 3 : 0));
  return {graph.add(std::move(angles)), settings.rope};
}

int Builder::write_kv_cache(Value keys, Value values, const AttentionHeads& heads, int window, bool chunked) {
  const int cache = graph.add_cache({.heads = heads.num_kv_heads,
                                     .head_dim = heads.head_dim,
                                     .window = window,
                                     .value_dim = heads.value_dim == heads.head_dim ? 0 : heads.value_dim,
                                     .chunked = chunked});
  graph.add(op::KvWrite{cache}, {keys, values});
  return cache;
}

Value Builder::self_attention(Value x, const std::string& prefix, const SelfAttention& attention) {
  Qkv qkv = project_qkv(x, prefix, attention);
  if (attention.qk_norm) qkv = qk_norm(qkv, prefix, attention.heads.head_dim);
  return linear(attend(qkv, attention), prefix + "o_proj", x.width);
}

Qkv Builder::project_qkv(Value x, const std::string& prefix, const SelfAttention& attention) {
  const AttentionHeads& heads = attention.heads;
  const auto project = [&](const char* module, int count) {
    const LinearWeights stored =
        load_linear(prefix + module, count * heads.head_dim, x.width, attention.bias);
    return apply(
        attention.interleaved_rope ? stored.unpermuted(deinterleaved_rows(count, heads.head_dim)) : stored,
        x);
  };
  const int value_dim = heads.value_dim > 0 ? heads.value_dim : heads.head_dim;
  return {project("q_proj", heads.num_heads), project("k_proj", heads.num_kv_heads),
          linear(x, prefix + "v_proj", heads.num_kv_heads * value_dim, attention.bias)};
}

Qkv Builder::split_qkv(const LinearWeights& fused, Value x, const AttentionHeads& heads) {
  const int queries = heads.num_heads * heads.head_dim;
  const int keys = heads.num_kv_heads * heads.head_dim;
  return {apply(fused.select_outputs(0, queries), x), apply(fused.select_outputs(queries, keys), x),
          apply(fused.select_outputs(queries + keys, keys), x)};
}

Qkv Builder::qk_norm(Qkv qkv, const std::string& prefix, int head_dim) {
  return {rms_norm(qkv.queries, prefix + "q_norm", head_dim), rms_norm(qkv.keys, prefix + "k_norm", head_dim),
          qkv.values};
}

Value Builder::attend(Qkv qkv, const SelfAttention& attention) {
  if (!attention.rotary.is_none()) {
    qkv.queries = rope(qkv.queries, attention.rotary);
    qkv.keys = rope(qkv.keys, attention.rotary);
  }
  const float usual_scale = 1 / std::sqrt(static_cast<float>(attention.heads.head_dim));
  const int cache =
      write_kv_cache(qkv.keys, qkv.values, attention.heads, attention.window, attention.chunked);
  return graph.add(op::Attention{.cache = cache,
                                 .scale = attention.scale > 0 ? attention.scale : usual_scale,
                                 .sinks = attention.sinks,
                                 .soft_cap = attention.soft_cap},
                   {qkv.queries});
}

Value Builder::encoder_attention(Value queries, Value keys, Value values, const AttentionHeads& heads,
                                 float scale, int radius, std::vector<float> position_bias) {
  if (!shared_cache_) shared_cache_ = graph.add_cache({heads.num_kv_heads, heads.head_dim});
  graph.add(op::KvWrite{*shared_cache_}, {keys, values});
  return graph.add(
      op::MaskedAttention{
          .attention = {*shared_cache_, scale}, .radius = radius, .position_bias = std::move(position_bias)},
      {queries});
}

std::vector<int> deinterleaved_rows(int heads, int head_dim) {
  std::vector<int> rows = index_range(0, heads * head_dim);
  for (int& row : rows) {
    const int i = row % head_dim;
    row += i % (head_dim / 2) * 2 + i / (head_dim / 2) - i;
  }
  return rows;
}

}  // namespace sluice::models
