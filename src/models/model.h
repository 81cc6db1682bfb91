// Turns a checkpoint into a graph.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sluice::models {

// A projection that an adapter may add to, as part of a module of transformers' model.
struct AdapterSite {
  std::string module;  // such as "layers.0.mlp.up_proj"
  int inputs = 0;      // of the module, like `outputs`
  int outputs = 0;
  std::vector<int> rows;          // the module's outputs that the projection has; empty for all
  std::vector<int> column_order;  // the module's input for each of the projection's; empty when in order
};

struct Vision;

struct Model {
  Graph graph;       // its matrices keep the checkpoint's files mapped
  std::string type;  // config.json's "model_type", such as "qwen3"
  int max_context = 0;
  // Spellings of tokens that end a turn even where the checkpoint's settings leave them out. A tokenizer may
  // lack some.
  std::vector<std::string> stop_tokens;
  std::string quantization;  // the checkpoint's own, in vLLM's words ("awq", "gguf"); empty for none
  std::vector<AdapterSite> adapter_sites;  // by op::Lora::site
  std::shared_ptr<const Vision> vision;    // null unless it takes images
};

struct LoadOptions {
  std::string config_overrides;  // vLLM's --hf-overrides: a JSON object merged into config.json, or empty
  int context = 0;               // --max-model-len, or 0. The "dynamic" and "longrope" scalings depend on it.
  bool pools = false;            // the graph ends at the last hidden states
  bool adapters = false;         // the graph has places for LoRA adapters
  bool images = false;           // the graph takes images, if the checkpoint does
  std::string image_settings;    // vLLM's --mm-processor-kwargs: a JSON object, or empty
};

enum class RunnerType { kGenerate, kPooling, kTranscription };

// What the checkpoint at `path` was made for. Throws as `load` does.
RunnerType runner_type_of(const std::filesystem::path& path, const LoadOptions& options = {});

// `path` is a folder or a GGUF file. Matrices are checked but not read, so this takes milliseconds. Throws
// std::runtime_error with one line that names the cause and the remedy.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace sluice::models
