#include "executor/host_model_runner.h"

#include <stdexcept>
#include <string>

#include "base/current_error.h"

namespace sluice {

HostModelRunner::HostModelRunner(std::shared_ptr<ThreadPool> pool)
    : pool_(std::move(pool)), samplers_(pool_->size()) {}

StepId HostModelRunner::forward(StepInput input) {
  current_ = 0;
  logits_ = execute(input);
  return current_ = ++last_id_;
}

std::future<StepOutput> HostModelRunner::sample(StepId step, std::span<const SampleRow> rows) {
  const std::span<float> logits = logits_of(step);
  StepOutput output(rows.size());
  pool_->run_each(static_cast<int>(rows.size()), [&](int index, int worker) {
    const std::span<float> row = row_of(logits, rows[index].row);
    try {
      output[index] = samplers_[worker].sample(row, rows[index]);
    } catch (...) {
      output[index].error = current_error();
    }
  });
  std::promise<StepOutput> ready;
  ready.set_value(std::move(output));
  return ready.get_future();
}

std::span<const float> HostModelRunner::read_output(StepId step, std::string_view name) {
  const std::span<const float> logits = logits_of(step);
  if (name == kMainOutput) return logits;
  if (step != current_) throw std::logic_error("a retained row has logits only");
  return extra_output(name);
}

StepId HostModelRunner::retain(StepId step, int row) {
  const std::span<const float> logits = row_of(logits_of(step), row);
  retained_[++last_id_].assign(logits.begin(), logits.end());
  return last_id_;
}

std::span<const float> HostModelRunner::extra_output(std::string_view name) {
  throw std::invalid_argument("the model has no output named '" + std::string(name) + "'");
}

std::span<float> HostModelRunner::logits_of(StepId step) {
  if (step == current_ && step != 0) return logits_;
  const auto found = retained_.find(step);
  if (found == retained_.end())
    throw std::logic_error("the outputs of step " + std::to_string(step) + " are gone");
  return found->second;
}

std::span<float> HostModelRunner::row_of(std::span<float> logits, int row) const {
  const size_t width = vocab_size();
  if (row < 0 || (row + 1) * width > logits.size())
    throw std::out_of_range("the step has no logits for row " + std::to_string(row));
  return logits.subspan(row * width, width);
}

}  // namespace sluice
