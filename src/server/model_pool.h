// Decides which models are in memory: loads them on first use, unloads the least recently used when another
// needs the room, and puts them to sleep.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "llm/loading/memory_budget.h"
#include "server/serving.h"

namespace sluice::server {

// The server cannot take the request now.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Residency {
  std::string_view status;  // "loaded", "loading", "unloaded", "sleeping" or "failed"
  int sleep_level = 0;      // 1 or 2 while it is unloaded for a sleep
  int waiting = 0;          // requests, for it to be loaded
  uint64_t loads = 0;
  uint64_t failures = 0;
  size_t budget_bytes = 0;  // that it holds now
};

// Any thread may call any method. Those that wait say so.
class ModelPool {
 public:
  // A request that waits for its model.
  struct Waiter {
    std::weak_ptr<void> client;  // nothing is loaded for one that has gone
    // Called once, on any thread, with a lease or else the reason why there is none. It must not block.
    std::function<void(Lease lease, const std::string& failure)> ready;
  };

  // The models must outlive it, and it must outlive its leases.
  explicit ModelPool(const std::vector<std::unique_ptr<Serving>>& models);
  ~ModelPool();

  // Call one of these two first. This loads the only model on the calling thread, and throws if that fails.
  void open_alone();
  // This measures every model, and waits for the pinned ones to load. A failure is only logged.
  void open_shared(std::optional<size_t> budget_bytes);
  // Nothing more is loaded, and nothing waits any more. False if a load is still running.
  bool stop();

  // Null if the request has to wait. Throws Unavailable.
  Lease acquire(const Serving& model, Waiter waiter);
  // Null unless the model is loaded. It does not count as a use.
  Lease lease_if_loaded(const Serving& model);
  // Of each model in order, all at one moment.
  std::vector<Residency> residencies() const;
  Residency residency(const Serving& model) const;

  // As Engine::pause, and it holds for later loads too. Waits.
  void pause(Serving& model, engine::PauseMode mode, bool clears_cache);
  // Unloads the model once its open requests have been aborted or, in the other modes, have finished. Waits.
  // For the same thread as `wake`.
  void sleep(Serving& model, int level, engine::PauseMode mode);
  // Ends a pause or a sleep, and waits for a model that was loaded before it. Throws Unavailable, and the
  // model then sleeps on.
  void wake(Serving& model);

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;
  enum class State { kUnloaded, kLoading, kLoaded, kUnloading };

  struct Slot {
    Serving& model;
    size_t index = 0;
    State state = State::kUnloaded;
    bool is_reserved = false;  // it counts against the budget
    bool is_draining = false;  // it is to make room, so new requests wait
    int sleep_level = 0;
    bool reloads_on_wake = false;
    int leases = 0;
    Clock::time_point last_used;
    std::vector<Waiter> waiters;
    std::string failure;  // of the last load, for clients
    Clock::time_point failed_at;
    uint64_t loads = 0;
    uint64_t failures = 0;

    bool takes_requests() const { return state == State::kLoaded && !is_draining && sleep_level == 0; }
  };

  Slot& slot_of(const Serving& model);
  Residency residency_of(const Slot& slot) const;
  Lease lease(Slot& slot, bool is_use);
  void settle(Slot& slot, Lock& lock);
  void refuse_waiters(Slot& slot, const std::string& failure, Lock& lock);
  void start_load(Slot& slot);
  void load(Slot& slot);
  void prepare(Slot& slot);
  void note_failure(Slot& slot, const std::exception& error);
  std::vector<std::string> exceeded_with(const Slot& slot) const;
  Slot* choose_victim(const std::vector<std::string>& devices);
  void make_room(Slot& slot, Lock& lock);
  void unload(Slot& slot, Lock& lock);

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Slot> slots_;
  std::optional<llm::MemoryBudget> budget_;  // none for a server with one model
  std::deque<const Slot*> queue_for_room_;
  bool is_stopping_ = false;
  WorkerPool loaders_;  // one for each model, so that a download holds up no other
};

}  // namespace sluice::server
