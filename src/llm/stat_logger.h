// What the engine's clients report for metrics and traces.
#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "sluice/event.h"

namespace sluice::llm {

using Clock = std::chrono::steady_clock;

inline double seconds(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

// Of one sequence. Times are in seconds.
struct FinishedRequestStats {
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
  int preemptions = 0;
  bool is_corrupted = false;  // its logits were not finite
};

// Of a block of the prefix cache: from storing to eviction, from the last use to eviction, and between uses.
enum class KvBlockTime { kLifetime, kIdleBeforeEviction, kReuseGap };

// Called mostly on the engine thread, so it must be quick.
class StatLogger {
 public:
  virtual ~StatLogger() = default;

  virtual void on_prompt(int tokens, int cached_tokens) = 0;
  // The time since the token before, or for the first since the request arrived.
  virtual void on_token(double seconds, bool first) = 0;
  virtual void on_finish(const FinishedRequestStats& stats) = 0;
  // A request has found the queue full.
  virtual void on_rejection() {}
  // The first is called once at start-up, if the second is to be called.
  virtual void enable_kv_block_times() {}
  virtual void on_kv_block_time(KvBlockTime /*kind*/, double /*seconds*/) {}
  // Counts a waiting or running sequence of this LoRA adapter until the result is released.
  virtual std::shared_ptr<void> track_adapter(const std::string& /*name*/, bool /*running*/) {
    return nullptr;
  }
};

}  // namespace sluice::llm
