// Runs this process's tensor-parallel ranks in step with each other, and with those of other processes.
#pragma once

#include <deque>
#include <functional>

#include "backends/cuda/partition.h"
#include "backends/cuda/rank.h"
#include "base/worker_pool.h"

namespace sluice::cuda {

class RankGroup {
 public:
  // Loads the weights, and connects the ranks.
  RankGroup(Partition partition, const Limits& limits, const RunnerOptions& options);

  // For the draft head of `target`.
  RankGroup(const RankGroup& target, const Limits& limits, const RunnerOptions& options);

  const std::deque<Rank>& ranks() const { return ranks_; }

  // `make_rows` may throw, to refuse the step. `samples` is 0, or as in Rank::copy_sampled_tokens. Only a
  // step with collectives has ended on return.
  void run(const std::function<const StepRows&()>& make_rows, int sequences, Address samples);
  void wait() const;

  // As Rank::accept_drafts on each, and waits for all.
  void accept_drafts(const StepRows& rows, int sequences);

 private:
  bool has_collectives() const { return ranks_.front().program().part.ranks > 1; }
  void connect();
  // On all ranks at once. The others would wait forever for one that fails, so that ends the process.
  void on_each_rank(const std::function<void(Rank&)>& work, bool has_timeout);

  Processes processes_;
  std::deque<Rank> ranks_;
  WorkerPool threads_{0};
};

// Logs the reason. For a state from which no request could be served.
[[noreturn]] void end_process(const std::string& reason);

}  // namespace sluice::cuda
