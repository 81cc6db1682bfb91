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
  // The newer place for it would otherwise win over the override.
  if (Config parameters = config.child("rope_parameters"); parameters.has("rope_theta")) {
    parameters.copy("rope_theta", overrides, "rope_theta");
    config.set_child("rope_parameters", parameters);
  }
}

FolderConfig read_folder_config(const fs::path& folder, const LoadOptions& options) {
  const std::optional<Config> whole = read_config(folder / "config.json");
  if (!whole) {
    throw std::runtime_error(folder.string() +
                             " has no config.json; give a model's folder, a GGUF file or a hub id");
  }
  Config config = *whole;
  if (whole->has("text_config")) {
    config = whole->child("text_config");
    for (const char* key : {"tie_word_embeddings", "architectures"}) config.copy(key, *whole, key);
    if (!config.has("model_type")) config.set_word("model_type", whole->word("model_type") + "_text");
  }
  apply_overrides(options, config);
  return {*whole, config};
}

bool has_architecture(const Config& config, std::string_view ending) {
  for (const std::string& name : config.words("architectures")) {
    if (name.ends_with(ending)) return true;
  }
  return false;
}

}  // namespace sluice::models
