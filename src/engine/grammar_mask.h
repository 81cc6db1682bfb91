// The grammar bitmask for a sequence's next token, and the threads that compute the costly ones.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "base/worker_pool.h"
#include "engine/guide.h"
#include "graph/inputs.h"

namespace sluice::engine {

// While it is pending, a worker owns it and the guide: neither may be used or destroyed.
class GrammarMask {
 public:
  // `guide` may be null, and must outlive it.
  GrammarMask(Guide* guide, int vocab_size) : guide_(guide), vocab_size_(vocab_size) {}

  bool is_pending() const { return state_ == State::kPending; }
  // Whether the latest request for it went to a worker.
  bool is_costly() const { return is_costly_; }
  // For a mask that is ready. Empty when every token is allowed. Both throw what the guide threw.
  std::span<const uint32_t> bits() const;
  std::optional<Token> forced_token() const;
  // The guide has accepted a token, so the mask is out of date.
  void invalidate() { state_ = State::kInvalid; }

 private:
  friend class MaskWorkers;
  enum class State { kInvalid, kPending, kReady };

  void compute() noexcept;

  Guide* const guide_;
  const int vocab_size_;
  std::atomic<State> state_ = State::kInvalid;
  std::vector<uint32_t> words_;
  bool is_costly_ = false;
  bool is_constrained_ = false;
  std::exception_ptr failure_;
  bool is_late_ = false;  // guarded by the workers' mutex
};

// Called from the engine thread. Threads start when they are first needed.
class MaskWorkers {
 public:
  // `wake` is called, on a worker, when a late mask is ready. It may be empty.
  explicit MaskWorkers(std::function<void()> wake);

  // Begins an invalid mask, and leaves any other alone. A cheap one is ready on return.
  void request(GrammarMask& mask);
  // Returns when none of `masks` is pending, or after `patience`.
  void wait(std::span<GrammarMask* const> masks, std::chrono::duration<double> patience);
  // The engine will go on without this mask, if it is still pending; returns whether it is. Each late mask
  // adds a thread, so that slow grammars cannot occupy them all.
  bool mark_late(GrammarMask& mask);
  // Returns when no mask is pending.
  void wait_for_all();

 private:
  void add_threads(int pending);
  void compute(GrammarMask& mask);

  const std::function<void()> wake_;
  const int cores_;
  int threads_ = 0;
  std::mutex mutex_;
  std::condition_variable ready_;
  int pending_ = 0;
  int late_ = 0;
  WorkerPool pool_{0};  // last, so that its threads end first
};

}  // namespace sluice::engine
