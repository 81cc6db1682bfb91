// The part of a ModelRunner that is the same for all backends whose logits end up in host memory.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "base/thread_pool.h"
#include "executor/model_runner.h"
#include "executor/sampler.h"

namespace sluice {

// `forward` returns when the pass has ended. Rows are sampled in parallel, on the compute threads.
class HostModelRunner : public ModelRunner {
 public:
  explicit HostModelRunner(std::shared_ptr<ThreadPool> pool);

  StepId forward(StepInput input) final;
  std::future<StepOutput> sample(StepId step, std::span<const SampleRow> rows) final;
  std::span<const float> read_output(StepId step, std::string_view name) final;
  StepId retain(StepId step, int row) final;
  void release(StepId retained) noexcept final { retained_.erase(retained); }

 protected:
  // Runs the pass, and returns its main output, which the caller may change. It lasts until the next call.
  virtual std::span<float> execute(const StepInput& input) = 0;
  // Another output of the last pass. Throws std::invalid_argument if the graph has none of that name.
  virtual std::span<const float> extra_output(std::string_view name);

  ThreadPool& pool() const { return *pool_; }

 private:
  std::span<float> logits_of(StepId step);
  std::span<float> row_of(std::span<float> logits, int row) const;

  std::shared_ptr<ThreadPool> pool_;
  std::vector<Sampler> samplers_;  // one for each compute thread
  StepId last_id_ = 0;
  StepId current_ = 0;  // 0 while no pass's outputs are held
  std::span<float> logits_;
  std::map<StepId, std::vector<float>> retained_;
};

}  // namespace sluice
