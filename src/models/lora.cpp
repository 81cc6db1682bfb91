#include "models/lora.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/safetensors.h"
#include "models/builder.h"
#include "models/folder.h"

namespace sluice::models {
namespace {

constexpr std::string_view kMergeAdvice = "merge the adapter into the model, and serve the result";
constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kLoraA = ".lora_A.weight";
constexpr std::string_view kLoraB = ".lora_B.weight";

Config read_adapter_config(const std::filesystem::path& folder) {
  std::optional<Config> config = read_config(folder / "adapter_config.json");
  if (!config) throw std::runtime_error(folder.string() + " has no adapter_config.json; give a PEFT adapter");
  if (config->word("peft_type", "lora") != "lora") config->refuse("peft_type", "LORA", kMergeAdvice);
  if (config->flag("use_dora")) config->refuse("use_dora", "false", kMergeAdvice);
  for (const char* key : {"layer_replication", "alora_invocation_tokens", "arrow_config"}) {
    if (config->has(key)) config->refuse(key, "null", kMergeAdvice);
  }
  // These initialisations modify the base weights, so the adapter is wrong on the original model.
  const std::string start = config->has_text("init_lora_weights") ? config->word("init_lora_weights") : "";
  for (const char* method : {"pissa", "olora", "corda", "loftq", "lora_ga"}) {
    if (start.starts_with(method))
      config->refuse("init_lora_weights", "one that leaves the model's weights alone", kMergeAdvice);
  }
  return std::move(*config);
}

// `module` is PEFT's name for it. PEFT uses the first key of alpha_pattern that matches the end of the name.
double alpha_of(const Config& config, const std::string& module) {
  const Config pattern = config.child("alpha_pattern");
  for (const std::string& key : pattern.keys()) {
    std::string name = key;
    std::erase(name, '\\');
    if (key.find_first_of("*+?[(|{$") != std::string::npos || key.find("\\d") != std::string::npos)
      pattern.refuse(key, "keyed by a module's name, not by a pattern", "list the modules one by one");
    if (name == module || name == "^" + module || module.ends_with("." + name)) return pattern.number(key);
  }
  return config.has("lora_alpha") ? config.number("lora_alpha") : 8;
}

// The module's name in the form that LoraTarget has.
std::string_view strip_prefixes(std::string_view module) {
  for (const std::string_view root : {"model.", "language_model.", "model.", "transformer."}) {
    if (module.starts_with(root)) module.remove_prefix(root.size());
  }
  return module;
}

bool is_tower_tensor(std::string_view name) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{".visual.", ".vision_tower.", ".audio_tower."},
      [&](std::string_view tower) { return name.find(tower) != std::string_view::npos; });
}

// The given rows and columns of `tensor`, times `scale`. An empty list selects all.
MatrixPtr slice_scaled(const Tensor& tensor, std::vector<int> rows, std::vector<int> columns, double scale) {
  const auto width = static_cast<int>(tensor.shape[1]);
  if (rows.empty()) rows = index_range(0, static_cast<int>(tensor.shape[0]));
  if (columns.empty()) columns = index_range(0, width);
  const std::vector<float> whole = read_floats(tensor);
  std::vector<float> part;
  part.reserve(rows.size() * columns.size());
  for (const size_t row : rows) {
    for (const int column : columns) part.push_back(static_cast<float>(whole[row * width + column] * scale));
  }
  if (!std::ranges::all_of(part, [](float weight) { return std::isfinite(weight); }))
    throw std::runtime_error("tensor " + tensor.name + " holds a number that is not finite; train it again");
  return float_matrix(static_cast<int>(rows.size()), static_cast<int>(columns.size()), std::move(part));
}

LowRank read_target(const Config& config, const checkpoint::Tensors& tensors, const std::string& stem,
                    const LoraTarget& target) {
  const auto tensor = [&](std::string_view ending) -> const Tensor& {
    const auto found = tensors.find(stem + std::string(ending));
    if (found == tensors.end()) refuse_missing(stem + std::string(ending));
    return found->second;
  };
  const Tensor& lora_a = tensor(kLoraA);
  const Tensor& lora_b = tensor(kLoraB);
  const int64_t rank = lora_a.shape.empty() ? 0 : lora_a.shape[0];
  if (rank < 1 || rank > LowRank::kMaxRank)
    refuse_shape(lora_a.name, lora_a.shape, "a rank of 1 to " + std::to_string(LowRank::kMaxRank));
  for (const auto& [found, needed] :
       {std::pair{&lora_a, Shape{rank, target.inputs}}, std::pair{&lora_b, Shape{target.outputs, rank}}}) {
    if (found->shape != needed) refuse_shape(found->name, found->shape, shape_text(needed));
  }
  if (config.has("r") && config.child("rank_pattern").keys().empty() && config.size("r") != rank)
    config.refuse("r", std::to_string(rank) + ", the rank of " + lora_a.name);
  const double alpha = alpha_of(config, stem.substr(stem.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0));
  const double scale = alpha / (config.flag("use_rslora") ? std::sqrt(rank) : static_cast<double>(rank));
  return {slice_scaled(lora_a, {}, target.column_order, 1), slice_scaled(lora_b, target.rows, {}, scale)};
}

}  // namespace

Lora read_lora(const std::filesystem::path& folder, std::span<const LoraTarget> targets) {
  const Config config = read_adapter_config(folder);
  const std::filesystem::path file = folder / "adapter_model.safetensors";
  if (!std::filesystem::exists(file) && std::filesystem::exists(folder / "adapter_model.bin")) {
    throw std::runtime_error(folder.string() +
                             " has only pickled weights (adapter_model.bin), which can run code when loaded; "
                             "convert them to safetensors, for example with save_pretrained in PEFT");
  }
  const checkpoint::Tensors tensors = checkpoint::open_safetensors(file);
  Lora lora{std::vector<LowRank>(targets.size())};
  std::set<std::string> stems;
  for (const auto& [name, tensor] : tensors) {
    if (is_tower_tensor(name)) {
      ++lora.tower_tensors;
    } else if (name.ends_with(kLoraA) || name.ends_with(kLoraB)) {
      stems.insert(name.substr(0, name.size() - kLoraA.size()));
    } else if (!name.ends_with("lm_head.base_layer.weight")) {  // PEFT's copy of the base weight
      throw std::runtime_error(file.string() + ": tensor " + name +
                               " is not one of a projection's two LoRA matrices; " +
                               std::string(kMergeAdvice));
    }
  }
  if (stems.empty()) throw std::runtime_error(folder.string() + " has no LoRA weights for the text model");

  for (const std::string& stem : stems) {
    const std::string_view module =
        strip_prefixes(std::string_view(stem).substr(stem.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0));
    bool found = false;
    for (size_t index = 0; index < targets.size(); ++index) {
      if (targets[index].module != module) continue;
      lora.sites[index] =
          with_file_in_errors(file, [&] { return read_target(config, tensors, stem, targets[index]); });
      found = true;
    }
    if (!found) {
      throw std::runtime_error(file.string() + " changes " + std::string(module) +
                               ", which is no plain projection of this model; check that it was made for "
                               "this model, or " +
                               std::string(kMergeAdvice));
    }
  }
  return lora;
}

}  // namespace sluice::models
