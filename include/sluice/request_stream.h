// A GenerateRequest that is running.
#pragma once

#include <functional>
#include <vector>

#include "sluice/outputs.h"

namespace sluice {

// For one thread at a time. A request pauses while its outputs are not read, and destroying the stream
// cancels it. The stream must not outlive its LLM.
class RequestStream {
 public:
  virtual ~RequestStream() = default;

  // One for each input. A second call gives none.
  virtual std::vector<RenderedPrompt> take_prompts() = 0;
  // True once every choice's Finished event has been taken.
  virtual bool finished() const = 0;

  // The outputs since the last call, perhaps none. They are valid until the next call.
  virtual std::vector<RequestOutput>& take() = 0;
  // As `take`, but waits for an output unless the stream has finished. It replaces the callback of `watch`.
  std::vector<RequestOutput>& next();
  // For event loops: `wake` is called, on any thread, when there is something to take. It must neither block
  // nor use the stream. Once it has been replaced, it is not called again.
  virtual void watch(std::function<void()> wake) = 0;
};

}  // namespace sluice
