#include "models/heads/eagle3.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

#include "models/folder.h"

namespace sluice::models {
namespace {

constexpr std::string_view kLayerIds = "eagle_aux_hidden_state_layer_ids";
// Finite, so that a sampler's arithmetic on it stays so.
constexpr float kImpossibleLogit = -1e30F;

// One object with the layer's keys and the head's.
Config flattened(const Config& root) {
  Config config = root;
  if (root.has("transformer_layer_config")) {
    config = root.child("transformer_layer_config");
    config.set_flag("norm_before_residual", true);
    for (const std::string_view key :
         std::initializer_list<std::string_view>{"draft_vocab_size", "norm_before_residual", "norm_before_fc",
                                                 "fc_norm", "norm_output", kLayerIds})
      config.copy(key, root, key);
  }
  const Config nested = root.child("eagle_config");
  config.copy(kLayerIds, nested, "layer_ids");
  for (const std::string_view key :
       std::initializer_list<std::string_view>{"use_aux_hidden_state", "norm_before_fc", kLayerIds})
    config.copy(key, nested, key);
  config.copy(kLayerIds, root, kLayerIds);
  config.default_to(Config(R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                               "num_hidden_layers": 1, "max_position_embeddings": 2048})",
                           "EAGLE3's defaults"));
  return config;
}

// The inputs of an early, a middle and a late layer, unless the config names others.
std::vector<Value> layer_inputs(const HeadBuilder& b) {
  const std::span<const Value> all = b.target.layer_inputs;
  if (all.empty())
    throw std::runtime_error("EAGLE3 heads do not run on " + b.target.config.word("model_type") + " models");
  const int layers = static_cast<int>(all.size()) - 1;
  const int middle = layers / 2;
  std::vector<double> ids = b.config.numbers(kLayerIds);
  if (ids.empty()) ids = {2, 1.0 * middle, layers - 3.0};
  std::ranges::sort(ids);
  std::vector<Value> inputs;
  for (const double id : ids) {
    if (id < 0 || id > layers || id != std::floor(id))
      b.config.refuse(kLayerIds, "numbers from 0 to " + std::to_string(layers),
                      "use the head made for this model");
    inputs.push_back(all[static_cast<size_t>(id)]);
  }
  return inputs;
}

Value combine_hidden_states(HeadBuilder& b) {
  if (!b.config.flag("use_aux_hidden_state", true)) return b.target_hidden_states();
  std::vector<Value> inputs = layer_inputs(b);
  if (b.config.flag("fc_norm")) {
    if (b.config.flag("norm_before_fc")) b.config.refuse("fc_norm", "false where norm_before_fc is set");
    for (size_t i = 0; i < inputs.size(); ++i)
      inputs[i] = b.rms_norm(inputs[i], "fc_norm." + std::to_string(i));
  }
  Value x = b.graph.add(op::Concat{}, std::move(inputs));
  if (b.config.flag("norm_before_fc")) x = b.rms_norm(x, "input_norm");
  return b.linear(x, "fc", b.config.size("hidden_size"));
}

// The head scores only the commonest tokens: its token `i` is the target's `i + d2t[i]`. The logits get the
// target's numbering, so that both models make the same random draw.
Value trimmed_lm_head(HeadBuilder& b, Value x, bool has_values) {
  const int vocab_size = b.target_vocab_size();
  const int count = b.config.size("draft_vocab_size", b.config.size("vocab_size", vocab_size));
  const Value logits = b.scale(b.linear(x, "lm_head", count), b.config.positive("logit_scale", 1));
  if (count == vocab_size) return logits;
  const std::vector<int> offsets = has_values && b.weights.has("d2t")
                                       ? b.weights.integers("d2t", {count}, vocab_size)
                                       : std::vector<int>(count);
  if (has_values && !b.weights.has("d2t") && count != b.config.size("vocab_size", vocab_size))
    refuse_missing("d2t");
  std::vector<int> sources(vocab_size, count);
  for (int token = 0; token < count; ++token) {
    // Two releases of one tokenizer may be padded to different sizes.
    if (token + offsets[token] < vocab_size) sources[token + offsets[token]] = token;
  }
  const Value impossible =
      b.graph.add(op::Affine{{0}, {kImpossibleLogit}}, {b.graph.add(op::Columns{{0}}, {x})});
  return b.graph.add(op::Columns{std::move(sources)}, {b.graph.add(op::Concat{}, {logits, impossible})});
}

void build(HeadBuilder& b, bool has_values) {
  const Config& config = b.config;
  if (b.num_layers() != 1) config.refuse("num_hidden_layers", "1", "use another head");
  const std::string layer = b.weights.has("midlayer.hidden_norm") ? "midlayer." : layer_prefix(0);
  const Value hidden = b.previous(combine_hidden_states(b));
  Value embeddings = b.target_embeddings();
  if (b.weights.has("embed_tokens") && config.size("vocab_size") >= b.target_vocab_size())
    embeddings = b.embed("embed_tokens", hidden.width);

  SelfAttention attention{
      .heads = b.heads(), .bias = b.attention_bias(), .qk_norm = b.weights.has(layer + "self_attn.q_norm")};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const Value normed = b.rms_norm(hidden, layer + "hidden_norm");
  const Value input = b.graph.add(op::Concat{}, {b.rms_norm(embeddings, layer + "input_layernorm"), normed});
  Qkv qkv = b.project_qkv(input, layer + "self_attn.", attention);
  if (attention.qk_norm) qkv = b.qk_norm(qkv, layer + "self_attn.", attention.heads.head_dim);
  Value x = b.linear(b.attend(qkv, attention), layer + "self_attn.o_proj", hidden.width);
  x = b.add(config.flag("norm_before_residual") ? normed : hidden, x);
  x = b.add(x, b.mlp(b.rms_norm(x, layer + "post_attention_layernorm"), layer + "mlp.",
                     config.size("intermediate_size"), b.activation("hidden_act")));
  const Value last = b.rms_norm(x, "norm");
  const bool shares_lm_head = has_values && !b.weights.has("lm_head");
  b.set_outputs(config.flag("norm_output") ? last : x,
                shares_lm_head ? b.target_lm_head(last) : trimmed_lm_head(b, last, has_values));
}

}  // namespace

bool is_eagle3(const Config& root) {
  if (root.has("speculators_model_type")) return root.word("speculators_model_type") == "eagle3";
  const auto says_so = [](const std::string& name) { return name.find("eagle3") != std::string::npos; };
  return root.has("draft_vocab_size") || std::ranges::any_of(root.words("architectures"), says_so);
}

DraftHead load_eagle3(const Target& target, const Config& root, const Weights& weights, bool has_values) {
  const Config config = flattened(root);
  HeadBuilder builder(target, config, weights);
  with_config_errors(config, [&] { build(builder, has_values); });
  return builder.finish("EAGLE3 head");
}

}  // namespace sluice::models
