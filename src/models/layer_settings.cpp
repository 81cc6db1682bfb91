#include "models/layer_settings.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

namespace sluice::models {

double layer_number(const Config& config, std::string_view key, int layer) {
  if (!config.has_list(key)) return config.number(key);
  const std::vector<double> values = config.numbers(key);
  if (layer >= std::ssize(values)) config.refuse(key, "a list with a number for each layer");
  return values[layer];
}

double layer_number(const Config& config, std::string_view key, int layer, double fallback) {
  const bool is_absent = !config.has(key) || (config.has_list(key) && config.numbers(key).empty());
  return is_absent ? fallback : layer_number(config, key, layer);
}

int layer_size(const Config& config, std::string_view key, int layer) {
  if (!config.has_list(key)) return config.size(key);
  const double size = layer_number(config, key, layer);
  if (size < 1 || size > Config::kMaxSize || size != std::floor(size))
    config.refuse(key, "a list of positive whole numbers");
  return static_cast<int>(size);
}

std::optional<Config> per_layer_config(const Config& config, int layer) {
  const Config all = config.child("per_layer_config");
  for (const std::string& key : all.keys()) {
    const size_t zeros = std::min(key.find_first_not_of('0'), key.empty() ? 0 : key.size() - 1);
    if (key.substr(zeros) == std::to_string(layer)) return all.child(key);
  }
  return std::nullopt;
}

bool uses_rope(const Config& config, int layer) {
  const bool by_interval = (layer + 1) % config.size("no_rope_layer_interval", 4) != 0;
  return layer_number(config, "no_rope_layers", layer, by_interval ? 1 : 0) != 0;
}

bool is_moe_layer(const Config& config, int layer) {
  if (config.has("mlp_layer_types")) {
    const std::vector<std::string> types = config.words("mlp_layer_types");
    if (layer >= std::ssize(types) || (types[layer] != "dense" && types[layer] != "sparse"))
      config.refuse("mlp_layer_types", "dense or sparse for each layer");
    return types[layer] == "sparse";
  }
  if (config.has_list("moe_layer_freq")) return layer_number(config, "moe_layer_freq", layer) != 0;
  return layer >= config.count("first_k_dense_replace") && layer % config.size("moe_layer_freq", 1) == 0;
}

void accept_aliases(Config& config, std::string_view key, std::initializer_list<std::string_view> aliases) {
  for (const std::string_view alias : aliases) {
    if (!config.has(key)) config.copy(key, config, alias);
  }
}

}  // namespace sluice::models
