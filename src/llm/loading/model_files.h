// From a model's name to files on this machine.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "chat/assets.h"
#include "models/model.h"
#include "sluice/engine_args.h"

namespace sluice::hub {
struct PendingDownload;
}

namespace sluice::llm {

// A folder or a GGUF file, downloaded if need be. Throws hub::ModelUnavailable if it cannot be had. Of
// `config`, only the hub's settings are read. The result is empty if `approve` refuses to download the
// weights.
std::filesystem::path locate(const std::string& model, const std::string& revision, bool weights,
                             const ModelConfig& config,
                             std::function<bool(const hub::PendingDownload&)> approve = {});

bool has_dummy_weights(const ModelConfig& config);
models::WeightSource weight_source(const ModelConfig& config);

struct TextFiles {
  chat::Assets assets;
  std::string generation_config;  // JSON, or empty
};

// The tokenizer and template come from `tokenizer`, which is usually the model itself.
TextFiles read_text_files(const std::filesystem::path& model, const std::filesystem::path& tokenizer,
                          const ModelConfig& config);

std::string weights_fingerprint(const std::filesystem::path& location);

}  // namespace sluice::llm
