// The engine thread: continuous batching over one Program.
#pragma once

#include <cstdint>
#include <memory>

#include "engine/request.h"
#include "graph/program.h"

namespace sluice::engine {

// In vLLM's words where it has them.
struct Options {
  int max_model_len = 0;
  int max_num_seqs = 256;
  int max_num_batched_tokens = 512;
  bool enable_prefix_caching = true;
};

struct Stats {
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;  // 0 to 1, held by running sequences
  uint64_t prefix_cache_queries = 0;
  uint64_t prefix_cache_hits = 0;
  uint64_t preemptions = 0;
  uint64_t steps = 0;
  double seconds_stalled = 0;  // since the last step ended, while there is work to do
};

// The limits to compile a Program with, so that its cache takes at most `cache_bytes`. Throws
// std::runtime_error, naming the remedy, when one sequence of `max_model_len` would not fit.
Limits plan_limits(const CacheLayout& layout, const Options& options, size_t cache_bytes);

// Every method may be called from any thread, and returns without waiting for a step.
class Engine {
 public:
  Engine(std::unique_ptr<Program> program, const Options& options);
  // Finishes open requests as cancelled.
  ~Engine();

  // Throws std::invalid_argument, naming the field and value, for a request that could never run.
  RequestId submit(Request request);
  // Both ignore a request that has finished.
  void cancel(RequestId id);
  void resume(RequestId id);

  Stats stats() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace sluice::engine
