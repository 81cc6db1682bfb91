// The LoRA adapters that requests may name as their model.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "executor/step_input.h"

namespace sluice::llm {

struct LoraAdapter {
  std::string name;
  std::string source;  // a folder or a hub id, as it was given
  std::shared_ptr<const Adapter> weights;
  std::string cache_salt;  // a hash of the weights; no client's salt starts with it
};

// Any thread may call any method. A running request keeps its adapter, even if that is unloaded or replaced.
class LoraRegistry {
 public:
  // Fills in the weights and the salt. Throws std::runtime_error with one line.
  using Loader = std::function<void(LoraAdapter&)>;

  // `model_names` are the model's own, which no adapter may take.
  LoraRegistry(Loader loader, std::vector<std::string> model_names)
      : loader_(std::move(loader)), model_names_(std::move(model_names)) {}

  // The next three throw RequestError.
  void load(const std::string& name, const std::string& source, bool replaces);
  void unload(std::string_view name);
  LoraAdapter get(std::string_view name) const;

  // In the order of loading.
  std::vector<LoraAdapter> list() const;

 private:
  Loader loader_;
  std::vector<std::string> model_names_;
  std::atomic<int> loads_ = 0;  // running or waiting
  std::mutex loading_mutex_;
  mutable std::mutex mutex_;
  std::vector<LoraAdapter> loaded_;
};

}  // namespace sluice::llm
