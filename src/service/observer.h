// What the service tells the metrics.
#pragma once

#include "sluice/event.h"

namespace sluice::service {

// Times are in seconds.
struct SequenceReport {
  Finished finished;
  int prompt_tokens = 0;
  int cached_tokens = 0;
  int output_tokens = 0;
  int max_tokens = 0;
  int n = 1;
  float temperature = 0;
  float top_p = 0;
  double queued = 0;
  double prefill = 0;
  double decode = 0;
};

// Called mostly on the engine thread, so it must be quick.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void on_prompt(int tokens, int cached_tokens) = 0;
  // The time since the token before, or for the first since the request arrived.
  virtual void on_token(double seconds, bool first) = 0;
  virtual void on_finish(const SequenceReport& report) = 0;
};

}  // namespace sluice::service
