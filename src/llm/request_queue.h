// Admission control: counts the sequences that are running or waiting, whatever their task.
#pragma once

#include <atomic>
#include <memory>

#include "llm/engine_client.h"
#include "llm/stat_logger.h"
#include "sluice/engine_args.h"

namespace sluice::llm {

// Any thread may call any method.
class RequestQueue {
 public:
  // `stat_logger` may be null.
  RequestQueue(EngineClient& engine, SchedulerConfig config, StatLogger* stat_logger);

  EngineClient& engine() const { return engine_; }
  StatLogger& stat_logger() const { return stat_logger_; }
  int size() const { return size_; }
  int capacity() const { return config_.max_num_queued_reqs; }

  // Throws RequestError if there is no room for this many more.
  void check_room(int sequences) const;
  // Counts as one sequence until the result is released.
  std::shared_ptr<void> take_slot();
  // What the engine is given for a request's priority, under the scheduling policy.
  int priority(int requested) const;

  // For pooling and speech, whose listeners neither hold a slot nor report statistics.
  engine::Request tracked(engine::Request request);
  // Throws RequestError.
  engine::RequestId submit_tracked(engine::Request request);

 private:
  EngineClient& engine_;
  SchedulerConfig config_;
  StatLogger& stat_logger_;
  std::atomic<int> size_ = 0;
};

FinishReason finish_reason(engine::Finish finish);

}  // namespace sluice::llm
