// Whether a model is supported and fits, from its configs and its files' headers: `sluice plan`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "models/model.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// What the process takes of one device's memory, in bytes.
struct DevicePlan {
  std::string name;
  size_t weights = 0;      // on a GPU, with the activations
  size_t runtime = 0;      // the program, the tokenizer and what else is not packed
  size_t activations = 0;  // of the largest step
  size_t kv_cache = 0;     // the most. On the CPU, it takes memory only as it fills.
  size_t available = 0;
  double cache_fraction = 0;  // of the whole KV cache

  size_t loaded() const { return weights + runtime; }
  size_t peak() const { return loaded() + activations + kv_cache; }
};

struct ModelPlan {
  models::WeightSource basis = models::WeightSource::kFiles;  // kDummy: the config alone
  std::string type;
  std::string quantization;
  models::RunnerType runner = models::RunnerType::kGenerate;
  std::string dialect;          // of a model that generates text
  uint64_t download_bytes = 0;  // from the config alone, an estimate
  std::vector<DevicePlan> devices;
  int model_context = 0;
  int longest_context = 0;            // that fits; 0 if none does
  std::string shortage;               // why it does not fit; empty if it does
  std::vector<std::string> remedies;  // each would make it fit, or fit the whole context
  std::vector<std::string> warnings;

  // For a server that lists the model, and sizes its KV cache, before loading it.
  std::vector<std::string> tasks;  // as AsyncLLM::supported_tasks
  bool takes_images = false;
  int max_model_len = 0;         // as the settings ask
  size_t least_cache_bytes = 0;  // that is of use, or what the settings give
  size_t whole_cache_bytes = 0;  // for one sequence of `max_model_len`; 0 if the cache should not grow
  std::function<int(size_t cache_bytes)> context_with;  // 0 if the cache is too small; may be empty

  bool fits() const { return shortage.empty(); }
};

// Downloads configs, and no weights. Throws as LLM's constructor does for a model that is not supported.
ModelPlan plan_model(const EngineArgs& args);

// The model's folder or file. Before downloading weights, it throws if they are not supported or would not
// fit.
std::filesystem::path locate_checked(const EngineArgs& args);

}  // namespace sluice::llm
