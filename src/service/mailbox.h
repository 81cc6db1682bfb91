// Carries one request's RequestOutputs from the engine thread to whoever writes its reply.
#pragma once

#include <cstddef>
#include <functional>
#include <mutex>
#include <vector>

#include "sluice/outputs.h"

namespace sluice::service {

class Mailbox {
 public:
  static constexpr size_t kCapacityTokens = 512;

  // `wake` is called when the mailbox stops being empty, on the sender's thread. It must not block or come
  // back here. It is not called once it has been replaced.
  void watch(std::function<void()> wake);

  // Always takes the update. False asks the sender to pause until the mailbox has been emptied.
  bool put(RequestOutput update);

  // Replaces the contents of `updates`. True if a sender was asked to pause.
  bool take(std::vector<RequestOutput>& updates);

 private:
  std::mutex mutex_;
  std::vector<RequestOutput> updates_;
  size_t tokens_ = 0;
  std::function<void()> wake_;
};

}  // namespace sluice::service
