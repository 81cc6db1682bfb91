// Turns a checkpoint into a graph.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sluice::models {

struct Model {
  Graph graph;       // its matrices keep the checkpoint's files mapped
  std::string type;  // config.json's "model_type", such as "qwen3"
  int max_context = 0;
  // Spellings of tokens that end a turn even where the checkpoint's settings leave them out. A tokenizer may
  // lack some.
  std::vector<std::string> stop_tokens;
  std::string quantization;  // the checkpoint's own, in vLLM's words ("awq", "gguf"); empty for none
};

struct LoadOptions {
  std::string config_overrides;  // vLLM's --hf-overrides: a JSON object merged into config.json, or empty
  int context = 0;               // --max-model-len, or 0. The "dynamic" and "longrope" scalings depend on it.
};

// `path` is a folder or a GGUF file. Matrices are checked but not read, so this takes milliseconds. Throws
// std::runtime_error with one line that names the cause and the remedy.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace sluice::models
