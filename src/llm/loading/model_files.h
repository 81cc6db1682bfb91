// From a model's name to files on this machine.
#pragma once

#include <filesystem>
#include <string>

#include "chat/assets.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// A folder or a GGUF file, downloaded if need be. Throws hub::ModelUnavailable if it cannot be had. Of
// `config`, only the hub's settings are read.
std::filesystem::path locate(const std::string& model, const std::string& revision, bool weights,
                             const ModelConfig& config);

struct TextFiles {
  chat::Assets assets;
  std::string generation_config;  // JSON, or empty
};

// The tokenizer and template come from `tokenizer`, which is usually the model itself.
TextFiles read_text_files(const std::filesystem::path& model, const std::filesystem::path& tokenizer);

std::string weights_fingerprint(const std::filesystem::path& location);

}  // namespace sluice::llm
