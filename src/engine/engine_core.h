// The engine without its thread. A step is: schedule, forward, grammar masks meanwhile, sample, update. With
// async scheduling, a step's update comes after the next step's forward, so the GPU always has a pass queued.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/batch_sampler.h"
#include "engine/clock.h"
#include "engine/scheduler.h"
#include "engine/spec_decode/speculator.h"

namespace sluice::engine {

// A failure of a guide, a listener or one row of logits ends that request, and a failed forward pass ends
// those in it. Any other exception is thrown, and `fail_all` must then be the next call.
class EngineCore {
 public:
  // The runners must outlive it; `draft` may be null. `clock` gives seconds. `wake` is called, on another
  // thread, when a late grammar mask or a background job gives `step` or `notify_finished` something to do.
  EngineCore(ModelRunner& runner, const Options& options, ModelRunner* draft = nullptr,
             std::function<double()> clock = steady_seconds, const std::function<void()>& wake = {});

  // Ids must rise from 1: they give the order of arrival.
  void add(std::unique_ptr<Sequence> sequence);
  void cancel(RequestId id);
  void cancel_all();
  // Fails every request and empties the caches in memory, which an exception may have left inconsistent.
  void fail_all(const std::string& error);
  void resume(RequestId id);
  void reset_prefix_cache(bool stored_too = true);

  // Returns whether there was anything to do. Without `admit_new`, only requests that have started advance.
  // `on_scheduled` is called before the forward pass, which may take long.
  bool step(bool admit_new = true, const std::function<void()>& on_scheduled = {});
  // Updates the sequences of the step that async scheduling has left running, if there is one.
  void wait_for_step();
  // Calls on_finish for the sequences that have ended, but for those whose guide is still computing a mask.
  // It is apart from `step` so that stats can be published first.
  void notify_finished();
  bool has_unnotified() const { return !finished_.empty(); }
  void wait_for_masks() { sampler_.wait_for_masks(); }
  // As BackgroundJobs::wait.
  bool wait_for_jobs() { return jobs_.wait(); }
  // Passes new cache blocks on to the KvConnector. Returns whether some must wait for a later call.
  bool submit_writes();
  // How long the image that is being encoded has taken. Any thread may call it.
  double encoder_seconds() const { return encoder_.busy_seconds(); }

  bool is_drained() const { return scheduler_.is_drained(); }
  Stats stats() const;
  // Throws std::logic_error if a block or state slot is lost, miscounted or wrongly shared.
  void audit() const { scheduler_.audit(); }

 private:
  struct Step {
    std::vector<ScheduledSequence> batch;
    std::vector<Chunk> prefill;
    bool has_decodes = false;
    bool wants_drafts = false;  // it has some, or would have had but for async scheduling
    bool has_failed = false;
    double start = 0;
    double forward_start = 0;
    StepId id = 0;
    PendingSamples samples;
  };

  Drafter* drafter() const { return speculator_.drafter(); }
  Cache* draft_cache() const { return drafter() != nullptr ? drafter()->cache() : nullptr; }
  std::unique_ptr<Drafter> make_drafter(const Options& options, ModelRunner* draft);
  Step schedule(bool admit_new);
  // An exception in `action` fails every sequence in the step.
  static void attempt(Step& step, const std::function<void()>& action);
  void forward(Step& step);
  void catch_up(Step& step);
  bool sample(Step& step);
  void accept_drafts(std::span<const ScheduledSequence> batch);
  void count(const Step& step);
  void commit(const ScheduledSequence& scheduled);
  Step take_in_flight();
  void end_step(const Step& step, bool may_jump_forward);
  void finish_ended(const std::vector<Sequence*>& sequences);
  void finish(Sequence& sequence);

  ModelRunner& runner_;
  const SchedulerHints hints_;
  const std::function<double()> clock_;
  BackgroundJobs jobs_;
  const std::shared_ptr<KvConnector> connector_;  // may be null
  MediaEncoder encoder_;
  Cache cache_;
  PrefillBudget prefill_budget_;
  Scheduler scheduler_;
  Speculator speculator_;
  const bool is_async_;
  std::optional<Step> in_flight_;  // its positions are committed, and its tokens are not appended yet
  std::vector<std::unique_ptr<Sequence>> finished_;
  Stats stats_;
  BatchSampler sampler_;  // last, so that its workers end before the sequences that they use
};

}  // namespace sluice::engine
