// Continuous batching with chunked prefill: admits and preempts sequences, and picks the tokens of each step.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/prefill_budget.h"
#include "engine/sequence.h"
#include "engine/stats.h"

namespace sluice::engine {

class Scheduler {
 public:
  Scheduler(Cache& cache, const PrefillBudget& prefill_budget, const Limits& limits);

  void add(std::unique_ptr<Sequence> sequence);
  Sequence* find(RequestId id) const;  // may be null
  std::vector<Sequence*> sequences() const;
  // With `cache_prefix`, what it computed stays cached.
  std::unique_ptr<Sequence> remove(Sequence& sequence, bool cache_prefix);

  // Empties both queues without a call to the cache, whose blocks must then be discarded.
  std::vector<std::unique_ptr<Sequence>> take_all();

  // Admits and preempts, and returns the next step's batch, decodes first, with blocks for all its rows.
  // Without `admit_new`, requests that have not started stay in the queue.
  std::vector<ScheduledSequence> schedule(bool admit_new);
  // Says that a step has computed the tokens before `position`.
  void advance(Sequence& sequence, int position);

  // Whether every request that has started has also finished.
  bool is_drained() const;
  // Fills in the queue's and the cache's figures.
  void report(Stats& stats) const;
  void audit() const;

 private:
  using Rank = std::pair<int, RequestId>;  // priority, then arrival
  using Queue = std::map<Rank, std::unique_ptr<Sequence>>;
  enum class Admission { kAdmitted, kFollowing, kNoRoom };

  static Rank rank(const Sequence& sequence) { return {sequence.priority, sequence.id}; }

  void admit_waiting(bool admit_new);
  Admission admit(Sequence& sequence);
  bool is_following(const Sequence& sequence) const;
  bool follow_leader(Sequence& sequence, TokenSpan reusable, int cached);
  void place_snapshot_points(Sequence& sequence, int divergence);
  void requeue(Sequence& sequence);
  Sequence* preemption_victim() const;
  void preempt(Sequence& sequence);
  bool load_from_disk();
  void preempt_until_all_fit();
  std::vector<Sequence*> order_runnable();
  std::vector<ScheduledSequence> allot_token_budget(const std::vector<Sequence*>& order);
  bool start(Sequence& sequence);

  Cache& cache_;
  const PrefillBudget& prefill_budget_;
  const Limits& limits_;
  Queue waiting_;
  Queue running_;  // these hold blocks
  std::unordered_map<RequestId, Sequence*> by_id_;
  bool shortest_first_ = false;
  uint64_t queried_tokens_ = 0;
  uint64_t hit_tokens_ = 0;
  uint64_t preemptions_ = 0;
};

}  // namespace sluice::engine
