// The config files in a model's folder. Everything here throws std::runtime_error with one line.
#pragma once

#include <filesystem>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "models/config.h"
#include "models/model.h"

namespace sluice::models {

// Nothing if the file is absent.
std::optional<Config> read_config(const std::filesystem::path& file);

void apply_overrides(const LoadOptions& options, Config& config);

struct FolderConfig {
  Config root;  // config.json
  Config text;  // its text_config, or the root
};

// With --hf-overrides applied to both.
FolderConfig read_folder_config(const std::filesystem::path& folder, const LoadOptions& options);

// `ending` is in lower case, such as "forcausallm".
bool has_architecture(const Config& config, std::string_view ending);

// Calls `build`, and reports a shape error from the graph as an error in `config`.
template <typename Build>
void with_config_errors(const Config& config, const Build& build) {
  try {
    build();
  } catch (const std::invalid_argument& error) {
    throw std::runtime_error(config.source() + " describes a model whose parts do not fit (" + error.what() +
                             "); correct it, or use another model");
  }
}

}  // namespace sluice::models
