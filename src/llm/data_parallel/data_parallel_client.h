// Several engines, each with its own copy of the model, behind one EngineClient.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "llm/data_parallel/placement.h"
#include "llm/data_parallel/prefix_index.h"
#include "llm/engine_client.h"

namespace sluice::llm {

// A conversation stays with the engine that has its prefix, and a new one goes to the engine with the least
// to do. Any thread may call any method.
class DataParallelClient final : public EngineClient {
 public:
  struct Loader {
    std::function<Placements(int size)> place;
    std::function<std::unique_ptr<EngineClient>(const Placement&)> load;
  };

  struct EngineInfo {
    std::string placement;
    int open_sequences = 0;
    uint64_t total_sequences = 0;
  };

  struct Status {
    std::vector<EngineInfo> engines;    // those that take requests, by rank
    std::optional<int> requested_size;  // while `scale` runs
  };

  // It has no engine until `add`. `cache_blocks` is what each engine's cache holds.
  DataParallelClient(Loader loader, size_t cache_blocks);
  ~DataParallelClient() override;

  void add(const Placement& placement, std::unique_ptr<EngineClient> engine);

  // Engines whose placement stays the same go on. Each of the others serves until its successor is loaded,
  // and ends when its last request has. Up to `drain_seconds` in all are spent waiting for that, to have its
  // memory for the next. If a load throws, the engines so far go on serving. Throws RequestError while
  // another call runs.
  Placements scale(int size, double drain_seconds);
  Status status() const;

  engine::RequestId submit(engine::Request request) override;
  void cancel(engine::RequestId id) override;
  void resume(engine::RequestId id) override;
  void pause(engine::PauseMode mode) override;
  void unpause() override;
  void reset_prefix_cache() override;
  void reset_prefix_cache_in_memory() override;
  engine::Stats stats() const override;

 private:
  struct Member {
    uint64_t serial = 0;
    std::unique_ptr<EngineClient> engine;
    PrefixIndex index;
    EngineInfo info;
    int uses = 0;                // its open sequences, and the calls that are made without the mutex
    uint64_t last_newcomer = 0;  // when it last got a new conversation
    bool is_retired = false;
  };

  void install(size_t rank, const Placement& placement, std::unique_ptr<EngineClient> engine);
  // These five need the mutex.
  Member& choose(const PromptHashes& prompt);
  Member* owner_of(engine::RequestId id) const;
  std::shared_ptr<void> use(Member& member, int sequences);
  void retire(Member& member);
  void end_if_drained(Member& member);

  void destroy(const Member* member);
  void on_each_at_once(const std::function<void(EngineClient&)>& action, bool forgets_prefixes);

  const Loader loader_;
  const size_t cache_blocks_;
  mutable std::mutex mutex_;
  std::condition_variable destroyed_;
  std::vector<std::unique_ptr<Member>> members_;  // also those that are retired
  std::vector<Member*> ranks_;
  int retiring_ = 0;  // retired, and not yet destroyed
  uint64_t last_serial_ = 0;
  uint64_t newcomers_ = 0;
  bool is_paused_ = false;
  std::optional<int> requested_size_;
  engine::Stats past_;    // of the engines that are gone, so that no counter falls
  WorkerPool reaper_{1};  // an engine cannot be destroyed on its own thread
};

}  // namespace sluice::llm
