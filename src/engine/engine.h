// The engine thread: continuous batching over one ModelRunner. An exception on it fails requests, never the
// process.
#pragma once

#include <cstdint>
#include <future>
#include <memory>

#include "engine/options.h"
#include "engine/request.h"
#include "engine/stats.h"
#include "executor/model_runner.h"

namespace sluice::engine {

// The smallest cache that `plan_limits` accepts.
size_t min_cache_bytes(const CacheLayout& layout, const Options& options);

// The limits to compile a ModelRunner with, so that its cache takes at most `cache_bytes`. Throws
// std::runtime_error, naming the remedy, when one sequence of `max_model_len` would not fit.
Limits plan_limits(const CacheLayout& layout, const Options& options, size_t cache_bytes);

// How many tokens the cache holds, counted over sequences of `max_model_len`.
int64_t cache_tokens(const CacheLayout& layout, const Limits& limits);

enum class PauseMode {
  kAbort,  // every open request finishes as cancelled
  kWait,   // running requests finish first
  kKeep,   // running requests freeze where they are
};

// Every method may be called from any thread, and returns without waiting for a step.
class Engine {
 public:
  // `draft` is the draft model of Options::speculation, compiled with limits of its own.
  Engine(std::unique_ptr<ModelRunner> runner, const Options& options,
         std::unique_ptr<ModelRunner> draft = nullptr);
  // Finishes open requests as cancelled.
  ~Engine();

  // Throws std::invalid_argument, naming the field and value, for a request that could never run.
  RequestId submit(Request request);
  // Both ignore a request that has finished.
  void cancel(RequestId id);
  void resume(RequestId id);

  // No request starts or advances while paused; new ones wait. `mode` says what becomes of running ones.
  // The future is ready once nothing runs any more.
  std::future<void> pause(PauseMode mode);
  void unpause();
  // Evicts every prefix that no running request holds, and with `stored_too` this model's records on disk.
  std::future<void> reset_prefix_cache(bool stored_too = true);

  Stats stats() const;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace sluice::engine
