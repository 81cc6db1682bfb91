// Continuous batching with chunked prefill: admits and preempts sequences, and picks the tokens of each step.
#pragma once

#include <map>
#include <memory>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "engine/prefill_budget.h"
#include "engine/sequence.h"
#include "engine/spec_decode/drafter.h"
#include "engine/stats.h"

namespace sluice::engine {

class Scheduler {
 public:
  Scheduler(Cache& cache, MediaEncoder& encoder, const PrefillBudget& prefill_budget, const Limits& limits);

  void add(std::unique_ptr<Sequence> sequence);
  Sequence* find(RequestId id) const;  // may be null
  std::vector<Sequence*> sequences() const;
  // With `cache_prefix`, what it computed stays cached.
  std::unique_ptr<Sequence> remove(Sequence& sequence, bool cache_prefix);

  // Empties both queues without a call to the cache, whose blocks must then be discarded.
  std::vector<std::unique_ptr<Sequence>> take_all();

  // Admits and preempts, and returns the next step's batch, decodes first, with blocks for all its rows.
  // Without `admit_new`, requests that have not started stay in the queue. `drafter` may be null.
  std::vector<ScheduledSequence> schedule(bool admit_new, Drafter* drafter);
  // The waiting sequences that `schedule` has given an outcome, because an image could not be encoded.
  std::vector<Sequence*> take_failed() { return std::exchange(failed_, {}); }

  // Whether every request that has started has also finished.
  bool is_drained() const;
  // Fills in the queue's and the cache's figures.
  void report(Stats& stats) const;
  void audit() const;

 private:
  using Rank = std::tuple<int, int64_t, RequestId>;  // priority, round, arrival
  using Queue = std::map<Rank, std::unique_ptr<Sequence>>;
  enum class Admission { kAdmitted, kNotReady, kNoRoom };

  static Rank rank(const Sequence& sequence) { return {sequence.priority, sequence.round, sequence.id}; }

  int64_t current_round(int priority) const;

  // These are in admission.cpp.
  void admit_waiting(bool admit_new);
  bool is_ready(const Sequence& sequence) const;
  Admission admit(Sequence& sequence);
  bool has_media(Sequence& sequence, int position);
  bool fits_without(Sequence& sequence, Queue::const_iterator first_leaving);
  Sequence* victim_for(Sequence& sequence);
  bool is_following(const Sequence& sequence) const;
  bool follow_leader(Sequence& sequence, int cached);

  void requeue(Sequence& sequence);
  Sequence* preemption_victim() const;
  void preempt(Sequence& sequence);
  bool load_prefixes();
  void preempt_until_all_fit();
  std::vector<Sequence*> order_runnable(Drafter* drafter);
  std::vector<ScheduledSequence> allot_token_budget(const std::vector<Sequence*>& order);
  bool start(Sequence& sequence);

  Cache& cache_;
  MediaEncoder& encoder_;
  const PrefillBudget& prefill_budget_;
  const Limits& limits_;
  Queue waiting_;
  Queue running_;  // these hold blocks
  std::unordered_map<RequestId, Sequence*> by_id_;
  std::vector<Sequence*> failed_;
  int64_t last_round_ = 0;
  uint64_t releases_ = 1;  // rises whenever a sequence gives up its blocks
  bool shortest_first_ = false;
  uint64_t queried_tokens_ = 0;
  uint64_t hit_tokens_ = 0;
  uint64_t external_queries_ = 0;
  uint64_t external_hits_ = 0;
  uint64_t preemptions_ = 0;
};

}  // namespace sluice::engine
