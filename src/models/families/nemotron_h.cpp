// Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without RoPE, an MLP or experts. The
// MLPs and experts have no gate.
#include <algorithm>
#include <utility>

#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/mamba2.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

// A letter for each layer, as in hybrid_override_pattern.
std::string layer_pattern(const Config& config) {
  const char* key = config.has("layers_block_type") ? "layers_block_type"
                    : config.has("layer_types")     ? "layer_types"
                                                    : "hybrid_override_pattern";
  std::string pattern = config.has_list(key) ? "" : config.text(key);
  for (const std::string& type : config.has_list(key) ? config.words(key) : std::vector<std::string>()) {
    pattern += type == "mamba" || type == "linear_attention"     ? 'M'
               : type == "attention" || type == "full_attention" ? '*'
               : type == "mlp"                                   ? '-'
               : type == "moe"                                   ? 'E'
                                                                 : '?';
  }
  if (pattern.empty() || pattern.find_first_not_of("M*-E") != std::string::npos)
    config.refuse(key, "M (mamba), * (attention), - (mlp) or E (moe) for each layer");
  return pattern;
}

Value mlp(Builder& b, Value x, const std::string& prefix, int size) {
  const Value inner = b.activate(b.activation("mlp_hidden_act"), b.linear(x, prefix + "up_proj", size));
  return b.linear(inner, prefix + "down_proj", x.width);
}

// One projection of every expert, which are stored one by one or stacked.
std::vector<Projection> load_projections(const Builder& b, const std::string& prefix, const std::string& name,
                                         int count, int outputs, int inputs) {
  const MatrixPtr stack = b.weights.has(prefix + name)
                              ? b.weights.unpermuted_matrix(prefix + name, {count, outputs, inputs})
                              : nullptr;
  const std::string suffix = "." + name;
  std::vector<Projection> projections(count);
  for (int i = 0; i < count; ++i) {
    projections[i].weight =
        stack ? slice_rows(stack, i * outputs, outputs)
              : b.weights.unpermuted_matrix((prefix + std::to_string(i)).append(suffix), {outputs, inputs});
  }
  return projections;
}

// The routed experts may work in a narrower latent space.
Value experts_block(Builder& b, Value x, const std::string& prefix) {
  const Config& config = b.config;
  if (config.count("n_shared_experts") != 1) config.refuse("n_shared_experts", "1", "use another model");
  const Moe moe = deepseek_moe(b);
  const Value routing = route(b, x, prefix, moe);
  const bool is_latent = config.has("moe_latent_size");
  Value y = is_latent ? b.linear(x, prefix + "fc1_latent_proj", config.size("moe_latent_size")) : x;
  const auto ups =
      load_projections(b, prefix + "experts.", "up_proj", moe.num_experts, moe.intermediate_size, y.width);
  const auto downs =
      load_projections(b, prefix + "experts.", "down_proj", moe.num_experts, y.width, moe.intermediate_size);
  op::Experts experts{.gating = {b.activation("mlp_hidden_act")}};
  for (int i = 0; i < moe.num_experts; ++i) experts.experts.push_back({.up = ups[i], .down = downs[i]});
  y = b.graph.add(std::move(experts), {y, routing});
  if (is_latent) y = b.linear(y, prefix + "fc2_latent_proj", x.width);
  return b.add(y, mlp(b, x, prefix + "shared_experts.", config.size("moe_shared_expert_intermediate_size")));
}

void build(Builder& b) {
  if (b.config.has("sliding_window")) b.config.refuse("sliding_window", "null", "use another model");
  const std::string pattern = layer_pattern(b.config);
  Value x = b.embed();
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string mixer = layer_prefix(i) + "mixer.";
    const Value normed = b.rms_norm(x, layer_prefix(i) + "norm");
    x = b.add(x, pattern[i] == 'M'   ? mamba2_mixer(b, normed, mixer)
                 : pattern[i] == '*' ? b.self_attention(normed, mixer, {.heads = b.heads()})
                 : pattern[i] == '-' ? mlp(b, normed, mixer, layer_size(b.config, "intermediate_size", i))
                                     : experts_block(b, normed, mixer));
  }
  b.lm_head(b.rms_norm(x, "norm"));
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_mamba2_config(config);
  translate_gguf_moe_config(config);
  translate_gguf_layer_types(config, "mamba");
  std::vector<std::string> types = config.words("layer_types");
  // The converter may leave an MLP's size out of feed_forward_length, so the tensors decide.
  std::vector<double> sizes(types.size());
  for (int i = 0; i < std::ssize(types); ++i) {
    if (weights.has(layer_prefix(i) + "mixer.gate")) types[i] = "moe";
    if (const Shape up = weights.stored_shape(layer_prefix(i) + "mixer.up_proj.weight"); !up.empty()) {
      types[i] = "mlp";
      sizes[i] = static_cast<double>(up.front());
    }
  }
  config.set_numbers("intermediate_size", sizes);
  config.set_words("layer_types", types);
  accept_aliases(config, "layer_norm_epsilon", {"rms_norm_eps", "attention.layer_norm_epsilon"});
  config.copy("moe_shared_expert_intermediate_size", config, "expert_shared_feed_forward_length");
}

void standardize_config(Config& config) {
  // Where a config has both names, transformers takes these.
  for (const auto& [key, older] : {std::pair{"n_groups", "mamba_n_groups"},
                                   {"conv_kernel", "mamba_d_conv"},
                                   {"time_step_limit", "mamba_dt_limit"},
                                   {"use_conv_bias", "mamba_conv_bias"}})
    config.copy(key, config, older);
  accept_aliases(config, "head_dim", {"attention_head_dim"});
  accept_aliases(config, "n_routed_experts", {"num_local_experts"});
  config.set_number("rms_norm_eps", config.positive("layer_norm_epsilon", 1e-5));
  config.set_number("num_hidden_layers", static_cast<double>(layer_pattern(config).size()));
}

}  // namespace

Family nemotron_h_family() {
  return {.types = {"nemotron_h", "nemotron_h"},
          .gguf_architectures = {"nemotron_h", "nemotron_h_moe"},
          .defaults = R"({"hidden_act": "relu2", "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu",
                          "num_key_value_heads": 8, "head_dim": 128, "mamba_num_heads": 128,
                          "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
                          "n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1,
                          "max_position_embeddings": 4096, "vocab_size": 131072})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{"^backbone.", "model."},
                      {"^model.embeddings.", "model.embed_tokens."},
                      {"^model.norm_f.", "model.norm."}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
