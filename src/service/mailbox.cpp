#include "service/mailbox.h"

#include <utility>

namespace sluice::service {

void Mailbox::watch(std::function<void()> wake) {
  const std::lock_guard lock(mutex_);
  wake_ = std::move(wake);
  if (wake_ && !updates_.empty()) wake_();
}

bool Mailbox::put(RequestOutput update) {
  const std::lock_guard lock(mutex_);
  tokens_ += update.tokens.size();
  updates_.push_back(std::move(update));
  if (wake_ && updates_.size() == 1) wake_();
  return tokens_ < kCapacityTokens;
}

bool Mailbox::take(std::vector<RequestOutput>& updates) {
  updates.clear();
  const std::lock_guard lock(mutex_);
  updates.swap(updates_);
  return std::exchange(tokens_, 0) >= kCapacityTokens;
}

}  // namespace sluice::service
