// From what was typed as MODEL to files on this machine.
#pragma once

#include <filesystem>
#include <string>

#include "chat/assets.h"
#include "cli/settings.h"

namespace sluice::cli {

// A folder or a GGUF file, downloaded if need be. Throws hub::ModelUnavailable if it cannot be had.
std::filesystem::path locate(const std::string& model, const std::string& revision, bool weights,
                             const Settings& settings);

struct TextFiles {
  chat::Assets assets;
  std::string generation_config;  // JSON, or empty
};

// The tokenizer and template come from `tokenizer`, which is usually the model itself.
TextFiles read_text_files(const std::filesystem::path& model, const std::filesystem::path& tokenizer);

std::string weights_fingerprint(const std::filesystem::path& location);

}  // namespace sluice::cli
