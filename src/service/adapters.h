// The LoRA adapters that requests may name as their model.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

#include "executor/step_input.h"

namespace sluice::service {

struct NamedAdapter {
  std::string name;
  std::string source;  // a folder or a hub id, as it was given
  std::shared_ptr<const Adapter> weights;
  std::string cache_salt;  // follows from the weights, and is the start of no salt that a client can give
};

// Any thread may call any method. A request that has begun keeps its adapter, whatever becomes of the name.
class Adapters {
 public:
  // Fills in the weights and the salt. Throws std::runtime_error with one line.
  using Loader = std::function<void(NamedAdapter&)>;

  // `model_names` are the model's own, which no adapter may take.
  Adapters(Loader loader, std::vector<std::string> model_names)
      : loader_(std::move(loader)), model_names_(std::move(model_names)) {}

  // The next three throw RequestError.
  void load(const std::string& name, const std::string& source, bool replaces);
  void unload(std::string_view name);
  NamedAdapter get(std::string_view name) const;

  // In the order of loading.
  std::vector<NamedAdapter> list() const;

 private:
  Loader loader_;
  std::vector<std::string> model_names_;
  std::atomic<int> loads_ = 0;  // running or waiting
  std::mutex loading_mutex_;
  mutable std::mutex mutex_;
  std::vector<NamedAdapter> loaded_;
};

}  // namespace sluice::service
