// Turns a checkpoint into a graph.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sluice::models {

// A linear layer that LoRA can target. It is all or a slice of one module of the transformers model.
struct LoraTarget {
  std::string module;  // such as "layers.0.mlp.up_proj"
  int inputs = 0;      // of the module, like `outputs`
  int outputs = 0;
  std::vector<int> rows;          // the module's output features in this layer; empty for all
  std::vector<int> column_order;  // the module's input feature for each column; empty if not permuted
};

struct Vision;

struct DraftHead {
  Graph graph;            // the model's own graph, with the head added
  std::string name;       // for messages, such as "MTP head"
  bool has_cache = true;  // false if it only reads the model's keys and values
};

struct Model {
  Graph graph;       // its matrices keep the checkpoint's files mapped
  std::string type;  // config.json's "model_type", such as "qwen3"
  int max_context = 0;
  // Stop tokens, as text, that apply even if generation_config.json omits them. A tokenizer may lack some.
  std::vector<std::string> stop_tokens;
  std::string quantization;  // the checkpoint's, as vLLM names it ("awq", "gguf"); empty for none
  std::vector<LoraTarget> adapter_sites;  // indexed by op::Lora
  std::shared_ptr<const Vision> vision;   // null unless it takes images
  std::vector<std::string> warnings;      // for the log
  std::optional<DraftHead> draft_head;    // if one was asked for and found
  std::string draft_head_error;           // why one that was found cannot be used
};

enum class WeightSource {
  kFiles,
  kHeaders,  // the files have their headers and lengths but no values, so the graph is only for measuring
  kDummy,    // random values, in the format that the config states
};

struct DraftHeadOptions {
  std::filesystem::path path;  // a folder or a GGUF file; empty for the MTP head in the model's checkpoint
  WeightSource source = WeightSource::kFiles;  // of `path`
};

struct LoadOptions {
  std::string config_overrides;  // vLLM's --hf-overrides: a JSON object merged into config.json, or empty
  int context = 0;               // --max-model-len, or 0. The "dynamic" and "longrope" scalings depend on it.
  bool pools = false;            // the graph ends at the last hidden states
  bool adapters = false;         // the graph gets LoRA ops
  bool images = false;           // the graph takes images, if the checkpoint does
  std::string image_settings;    // vLLM's --mm-processor-kwargs: a JSON object, or empty
  WeightSource source = WeightSource::kFiles;
  std::optional<DraftHeadOptions> draft_head;
};

enum class RunnerType { kGenerate, kPooling, kTranscription };

// The default runner for the checkpoint at `path`, as with --runner auto. Throws as `load` does.
RunnerType runner_type_of(const std::filesystem::path& path, const LoadOptions& options = {});

// As Model::quantization, from the configs alone.
std::string quantization_of(const std::filesystem::path& path, const LoadOptions& options);

// Whether the checkpoint at `path` is a head for another model, and not a model itself.
bool is_draft_head(const std::filesystem::path& path);

// `path` is a folder or a GGUF file. Matrices are checked but not read, so this takes milliseconds. Throws
// std::runtime_error with one line that names the cause and the remedy.
Model load(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace sluice::models
