// The whole engine but for its thread: plans a step, runs it, and hands out the tokens.
#pragma once

#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "engine/scheduler.h"
#include "engine/speculation/drafter.h"

namespace sluice::engine {

double steady_seconds();

class Stepper {
 public:
  // The programs must outlive it; `draft` may be null. `clock` gives seconds.
  Stepper(Program& program, const Options& options, Program* draft = nullptr,
          std::function<double()> clock = steady_seconds);

  // Ids must rise from 1: they give the order of arrival.
  void add(std::unique_ptr<Sequence> sequence) { scheduler_.add(std::move(sequence)); }
  void cancel(RequestId id);
  void cancel_all();
  void resume(RequestId id);
  void reset_prefix_cache() { cache_.reset(); }

  // Returns whether there was anything to do. Without `admit_new`, only requests that have started advance.
  // `on_planned` is called before the model runs, which may take long.
  bool step(bool admit_new = true, const std::function<void()>& on_planned = {});
  // Calls on_finish for the sequences that have ended. It is apart so that stats can be published first.
  void notify_finished();
  // Passes new cache blocks on to the disk's writer. Returns whether some must wait for a later call.
  bool save_to_disk() { return cache_.disk() != nullptr && cache_.disk()->pump(); }

  bool is_drained() const { return scheduler_.is_drained(); }
  Stats stats() const;
  // Throws std::logic_error if a page or slot is lost, miscounted or wrongly shared.
  void audit() const { scheduler_.audit(); }

 private:
  void add_drafts(std::vector<Run>& runs);
  void settle(const Run& run, std::span<float> logits);
  void record_draft(Sequence& sequence, int drafted, int accepted);
  void finish(Sequence& sequence, Outcome outcome);

  Program& program_;
  const int max_draft_;
  const std::function<double()> clock_;
  Cache cache_;
  Pacer pacer_;
  Scheduler scheduler_;
  Sampler sampler_;
  std::unique_ptr<Drafter> drafter_;  // may be null
  std::vector<std::pair<std::unique_ptr<Sequence>, Outcome>> finished_;
  Stats stats_;
};

}  // namespace sluice::engine
