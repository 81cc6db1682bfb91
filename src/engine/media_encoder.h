// Encodes the images of waiting sequences, on a thread of its own: one can take seconds.
#pragma once

#include <atomic>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/worker_pool.h"
#include "engine/background_jobs.h"
#include "engine/request.h"

namespace sluice::engine {

// Some of one sequence's input embeddings. Dropping it cancels those that have not begun.
struct Encoding {
  std::atomic<bool> is_done = false;                     // nothing else may be read before
  std::vector<std::pair<size_t, Media::Values>> values;  // with their indices in Media::inputs_embeds
  std::optional<std::string> error;
};

class MediaEncoder {
 public:
  explicit MediaEncoder(BackgroundJobs& jobs) : jobs_(jobs) {}

  // Starts on the embeddings that end after `position` and have no values. Null if there are none.
  std::shared_ptr<const Encoding> start(const Media& media, int position);
  // How long the current input has been taking, or 0. Any thread may call it.
  double busy_seconds() const;

 private:
  static constexpr double kIdle = std::numeric_limits<double>::infinity();

  BackgroundJobs& jobs_;
  std::atomic<double> busy_since_ = kIdle;
  std::optional<WorkerPool> thread_;  // last, so that it ends first
};

}  // namespace sluice::engine
