#include "models/folder.h"

#include "checkpoint/checkpoint.h"

namespace sluice::models {

namespace fs = std::filesystem;

std::optional<Config> read_config(const fs::path& file) {
  const std::optional<std::string> text = checkpoint::read_text(file);
  return text ? std::optional(Config(*text, file.string())) : std::nullopt;
}

void apply_overrides(const LoadOptions& options, Config& config) {
  if (options.config_overrides.empty()) return;
  const Config overrides(options.config_overrides, "--hf-overrides");
  config.override_with(overrides);
  config.override_with(overrides.child("text_config"));
  // rope_parameters.rope_theta would otherwise take precedence over a top-level override.
  if (Config parameters = config.child("rope_parameters"); parameters.has("rope_theta")) {
    parameters.copy("rope_theta", overrides, "rope_theta");
    config.set_child("rope_parameters", parameters);
  }
}

FolderConfig read_folder_config(const fs::path& folder, const LoadOptions& options) {
  std::optional<Config> root = read_config(folder / "config.json");
  if (!root) {
    throw std::runtime_error(folder.string() +
                             " has no config.json; give a model's folder, a GGUF file or a hub id");
  }
  Config config = *root;
  if (root->has("text_config")) {
    config = root->child("text_config");
    for (const char* key : {"tie_word_embeddings", "architectures"}) config.copy(key, *root, key);
    if (!config.has("model_type")) config.set_word("model_type", root->word("model_type") + "_text");
  }
  apply_overrides(options, config);
  if (!options.config_overrides.empty())
    root->override_with(Config(options.config_overrides, "--hf-overrides"));
  return {*root, config};
}

bool has_architecture(const Config& config, std::string_view ending) {
  for (const std::string& name : config.words("architectures")) {
    if (name.ends_with(ending)) return true;
  }
  return false;
}

}  // namespace sluice::models
