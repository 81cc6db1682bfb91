// A GenerateRequest under way.
#pragma once

#include <functional>

#include "sluice/outputs.h"

namespace sluice::service {

// Destroying it cancels what is left. It must not outlive its Service.
class RequestStream {
 public:
  virtual ~RequestStream() = default;

  virtual std::vector<RenderedPrompt> take_prompts() = 0;
  // See Mailbox::watch.
  virtual void watch(std::function<void()> wake) = 0;
  // The updates since the last call, which last until the next. A job that is not read pauses.
  virtual std::vector<RequestOutput>& take() = 0;
};

}  // namespace sluice::service
