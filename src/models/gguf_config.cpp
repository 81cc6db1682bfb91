#include <stdexcept>
#include <utility>

#include "models/gguf_model.h"

namespace sluice::models {
namespace {

using KeyMapping = std::pair<const char*, const char*>;  // transformers' key, then GGUF's

// No list is longer than the number of layers.
constexpr size_t kMaxListLength = 1 << 12;

constexpr KeyMapping kConfigKeys[] = {
    {"max_position_embeddings", "context_length"},
    {"hidden_size", "embedding_length"},
    {"intermediate_size", "feed_forward_length"},
    {"num_attention_heads", "attention.head_count"},
    {"num_key_value_heads", "attention.head_count"},
    {"num_key_value_heads", "attention.head_count_kv"},
    {"head_dim", "attention.key_length"},
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon"},
    {"sliding_window", "attention.sliding_window"},
    {"rope_theta", "rope.freq_base"},
    {"rope_local_base_freq", "rope.freq_base_swa"},
    {"num_experts", "expert_count"},
    {"num_experts_per_tok", "expert_used_count"},
    {"moe_intermediate_size", "expert_feed_forward_length"},
};

constexpr KeyMapping kRopeScaling[] = {
    {"rope_type", "rope.scaling.type"},
    {"factor", "rope.scaling.factor"},
    {"original_max_position_embeddings", "rope.scaling.original_context_length"},
    {"attention_factor", "rope.scaling.yarn_attn_factor"},
    {"beta_fast", "rope.scaling.yarn_beta_fast"},
    {"beta_slow", "rope.scaling.yarn_beta_slow"},
    {"truncate", "rope.scaling.yarn_truncate"},
};

void copy_gguf_keys(const checkpoint::GgufFile& file, Config& config) {
  const std::string prefix = std::string(file.at("general.architecture").text()) + ".";
  for (const auto& [name, value] : file.metadata()) {
    if (!name.starts_with(prefix)) continue;
    const std::string_view key = name.substr(prefix.size());
    if (value.is_array()) {
      if (value.is_text() || value.is_nested()) continue;
      if (value.size() > kMaxListLength) {
        throw std::runtime_error(file.name() + ": " + std::string(name) + " has " +
                                 std::to_string(value.size()) +
                                 " entries, more than any model has layers; convert the model again");
      }
      config.set_numbers(key, value.numbers());
    } else if (value.is_text()) {
      config.set_word(key, value.text());
    } else {
      config.set_number(key, value.number());
    }
  }
}

void read_layer_types(Config& config) {
  for (const auto& [key, type] : {std::pair{"attention.sliding_window_pattern", "sliding_attention"},
                                  {"attention.recurrent_layers", "linear_attention"}}) {
    if (!config.has_list(key)) continue;
    std::vector<std::string> types;
    for (const double flag : config.numbers(key)) types.emplace_back(flag != 0 ? type : "full_attention");
    config.set_words("layer_types", types);
    return;
  }
  config.copy("sliding_window_pattern", config, "attention.sliding_window_pattern");
}

void read_rope_scaling(Config& config) {
  if (!config.has("rope.scaling.factor")) config.copy("rope.scaling.factor", config, "rope.scale_linear");
  // Older files name no type, since there was only one.
  const bool is_scaled = config.positive_or_zero("rope.scaling.factor") > 0;
  config.set_word("rope.scaling.type", config.word("rope.scaling.type", is_scaled ? "linear" : "none"));
  if (config.word("rope.scaling.type") == "none") return;
  Config scaling("{}", config.source());
  for (const auto& [key, gguf_key] : kRopeScaling) scaling.copy(key, config, gguf_key);
  config.set_child("rope_scaling", scaling);
}

}  // namespace

Config gguf_config(const checkpoint::GgufFile& file) {
  if (file.find("prism.hadamard.version")) {
    throw std::runtime_error(file.name() +
                             " holds rotated weights, which are not supported; use another quantization");
  }
  Config config("{}", file.name());
  copy_gguf_keys(file, config);
  for (const auto& [key, gguf_key] : kConfigKeys) config.copy(key, config, gguf_key);
  // Some files count their multi-token prediction (MTP) layers in block_count.
  const int blocks = config.size("block_count");
  const bool is_all_head = file.at("general.architecture").text() == "gemma4-assistant";
  const int mtp_layers = config.has("nextn_predict_layers") && !is_all_head
                             ? config.integer("nextn_predict_layers", 0, blocks - 1)
                             : 0;
  config.set_number("num_hidden_layers", blocks - mtp_layers);
  read_layer_types(config);
  read_rope_scaling(config);
  const auto embeddings = file.tensors().find("token_embd.weight");
  if (embeddings == file.tensors().end())
    with_file_in_errors(file.name(), [] { refuse_missing("token_embd.weight"); });
  config.set_number("vocab_size", static_cast<double>(embeddings->second.shape.front()));
  config.set_flag("tie_word_embeddings", !file.tensors().contains("output.weight"));
  return config;
}

}  // namespace sluice::models
