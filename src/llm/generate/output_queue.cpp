#include "llm/generate/output_queue.h"

#include <utility>

namespace sluice::llm {

void OutputQueue::watch(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
  if (wake_ && !outputs_.empty()) wake_();
}

bool OutputQueue::put(RequestOutput output) {
  const std::lock_guard lock(mutex_);
  tokens_ += output.tokens.size();
  outputs_.push_back(std::move(output));
  if (wake_ && outputs_.size() == 1) wake_();
  return tokens_ < kCapacityTokens;
}

bool OutputQueue::take(std::vector<RequestOutput>& outputs) {
  outputs.clear();
  const std::lock_guard lock(mutex_);
  outputs.swap(outputs_);
  return std::exchange(tokens_, 0) >= kCapacityTokens;
}

}  // namespace sluice::llm
