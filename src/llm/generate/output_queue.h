// Carries one request's RequestOutputs from the engine thread to its reader.
#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <vector>

#include "sluice/outputs.h"

namespace sluice::llm {

class OutputQueue {
 public:
  static constexpr size_t kCapacityTokens = 512;

  // `wake` is called when the queue stops being empty, on the sender's thread. It must not block or come
  // back here. It is not called once it has been replaced.
  void watch(std::function<void()> wake);

  // Always takes the output. False asks the sender to pause until the queue has been emptied.
  bool put(RequestOutput output);

  // Replaces the contents of `outputs`. True if a sender was asked to pause.
  bool take(std::vector<RequestOutput>& outputs);

 private:
  std::mutex mutex_;
  std::vector<RequestOutput> outputs_;
  size_t tokens_ = 0;
  std::function<void()> wake_;
};

}  // namespace sluice::llm
