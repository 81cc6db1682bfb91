// Decides which sequences hold cache, and which of their tokens each step computes.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "engine/pacer.h"
#include "engine/sequence.h"
#include "engine/stats.h"

namespace sluice::engine {

class Scheduler {
 public:
  Scheduler(Cache& cache, const Pacer& pacer, const Limits& limits);

  void add(std::unique_ptr<Sequence> sequence);
  Sequence* find(RequestId id) const;  // may be null
  std::vector<Sequence*> sequences() const;
  // With `remember`, what it computed stays cached.
  std::unique_ptr<Sequence> remove(Sequence& sequence, bool remember);

  // Admits and preempts, and returns the next step's runs, streams first, with room for all their rows.
  // Without `admit_new`, requests that have not started stay in the queue.
  std::vector<Run> plan(bool admit_new);
  // Says that a run has computed the tokens before `position`.
  void advance(Sequence& sequence, int position);

  // Whether no request is part of the way through.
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
  void place_marks(Sequence& sequence, int divergence);
  void requeue(Sequence& sequence);
  Sequence* weakest() const;
  void preempt(Sequence& sequence);
  bool load_from_disk();
  void secure_next_rows();
  std::vector<Sequence*> order_runnable();
  std::vector<Run> share_step(const std::vector<Sequence*>& order);
  void start(Sequence& sequence);

  Cache& cache_;
  const Pacer& pacer_;
  const Limits& limits_;
  Queue waiting_;
  Queue running_;  // these have a lease
  std::unordered_map<RequestId, Sequence*> by_id_;
  bool shortest_first_ = false;
  uint64_t queried_tokens_ = 0;
  uint64_t hit_tokens_ = 0;
  uint64_t preemptions_ = 0;
};

}  // namespace sluice::engine
