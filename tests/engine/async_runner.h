// Gives a fake model the interface of a GPU: its samples are deferred, and the next step may refer to them.
#pragma once

#include <gtest/gtest.h>

#include <utility>

#include "executor/model_runner.h"

namespace sluice::engine {

class AsyncRunner final : public ModelRunner {
 public:
  explicit AsyncRunner(ModelRunner& inner) : inner_(inner) {}

  bool enable_async() override { return true; }

  StepId forward(StepInput input) override {
    overlapped_steps += is_unread_ ? 1 : 0;
    for (const auto [row, sample] : input.sampled_tokens) {
      EXPECT_TRUE(is_unread_);
      input.tokens.at(row) = last_.at(sample).token;
    }
    return inner_.forward(std::move(input));
  }

  std::future<StepOutput> sample(StepId step, std::span<const SampleRow> rows) override {
    EXPECT_FALSE(std::exchange(is_unread_, true));
    last_ = inner_.sample(step, rows).get();
    return std::async(std::launch::deferred, [this] {
      is_unread_ = false;
      if (before_output) before_output();
      return last_;
    });
  }

  int vocab_size() const override { return inner_.vocab_size(); }
  const CacheLayout& cache_layout() const override { return inner_.cache_layout(); }
  const Limits& limits() const override { return inner_.limits(); }
  std::span<const float> read_output(StepId step, std::string_view name) override {
    return inner_.read_output(step, name);
  }
  int max_draft_rows() const override { return inner_.max_draft_rows(); }
  void accept_drafts(std::span<const int> accepted) override { inner_.accept_drafts(accepted); }
  StepId retain(StepId step, int row) override { return inner_.retain(step, row); }
  void release(StepId retained) noexcept override { inner_.release(retained); }
  void read_block(int group, BlockId block, std::span<std::byte> out) const override {
    inner_.read_block(group, block, out);
  }
  void write_block(int group, BlockId block, std::span<const std::byte> in) override {
    inner_.write_block(group, block, in);
  }
  void copy_block(int group, BlockId from, BlockId to) override { inner_.copy_block(group, from, to); }
  void read_state(StateSlot slot, std::span<std::byte> out) const override { inner_.read_state(slot, out); }
  void write_state(StateSlot slot, std::span<const std::byte> in) override { inner_.write_state(slot, in); }
  void copy_state(StateSlot from, StateSlot to) override { inner_.copy_state(from, to); }

  int overlapped_steps = 0;  // submitted before the last one's samples were read
  std::function<void()> before_output;

 private:
  ModelRunner& inner_;
  StepOutput last_;
  bool is_unread_ = false;
};

}  // namespace sluice::engine
