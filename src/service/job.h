// A Generation under way.
#pragma once

#include <functional>

#include "conversation/update.h"

namespace sluice::service {

// Destroying it cancels what is left. It must not outlive its Service.
class Job {
 public:
  virtual ~Job() = default;

  virtual std::vector<RenderedPrompt> take_prompts() = 0;
  // See Mailbox::watch.
  virtual void watch(std::function<void()> wake) = 0;
  // The updates since the last call, which last until the next. A job that is not read pauses.
  virtual std::vector<Update>& take() = 0;
};

}  // namespace sluice::service
