// Loads a model's text side: its tokenizer, chat template and sampling defaults.
#pragma once

#include <filesystem>

#include "llm/async_llm.h"

namespace sluice::llm {

// Reads the template's file, if one is named.
chat::Options chat_options(const ChatConfig& config);

// The tokenizer and the template come from `tokenizer`, which is usually `model` itself.
LoadedTokenizer load_tokenizer(const ModelConfig& config, const chat::Options& options,
                               const std::filesystem::path& model, const std::filesystem::path& tokenizer);

}  // namespace sluice::llm
