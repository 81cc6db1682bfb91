// A model made of hashes. Its logits depend on every byte of cache that a real model would read, so a wrong,
// stale or missing block changes them.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "executor/draft_rows.h"
#include "executor/host_model_runner.h"

namespace sluice::engine {

inline constexpr int kFakeVocab = 40;

// One group for each window, where 0 is full attention.
CacheLayout fake_layout(const std::vector<int>& windows, bool recurrent);
// Likewise, with a size for each group's blocks, of at least 256 bytes, and for a state. All are multiples
// of 8.
inline CacheLayout sized_layout(std::vector<CacheLayout::KvGroup> groups, size_t state_bytes) {
  return {std::move(groups), state_bytes, true};
}

class FakeModelRunner final : public HostModelRunner {
 public:
  // Mostly the token after `t` is `t + 1`, which lets drafts come true. `weights` decides the exceptions.
  FakeModelRunner(CacheLayout layout, Limits limits, uint64_t weights = 0, int threads = 1);

  int vocab_size() const override { return kFakeVocab; }
  const CacheLayout& cache_layout() const override { return layout_; }
  const Limits& limits() const override { return limits_; }
  // Fails the test if the batch is malformed or beyond the limits.
  std::span<float> execute(const StepInput& batch) override;
  int max_draft_rows() const override { return draft_rows; }
  void accept_drafts(std::span<const int> accepted) override;
  void read_block(int group, BlockId block, std::span<std::byte> out) const override;
  void write_block(int group, BlockId block, std::span<const std::byte> in) override;
  void copy_block(int group, BlockId from, BlockId to) override;
  void read_state(StateSlot slot, std::span<std::byte> out) const override;
  void write_state(StateSlot slot, std::span<const std::byte> in) override;
  void copy_state(StateSlot from, StateSlot to) override;

  int draft_rows = 0;  // with 0, the engine copies states to roll them back
  int rows_computed = 0;
  int highest_block = 0;
  int copies = 0;
  std::function<void(const StepInput&, std::span<float>)> after_run;
  std::function<void()> before_block_access;  // in read_block and copy_block

 private:
  std::span<uint64_t> words(int pool, int address) const;
  uint64_t recur(const StepSequence& sequence, int position, Token token);
  uint64_t step(const StepSequence& sequence, int position, Token token);

  CacheLayout layout_;
  Limits limits_;
  uint64_t weights_;
  CachePlacement placement_;
  mutable std::vector<uint64_t> memory_;
  std::vector<float> logits_;
  DraftRows drafts_;
};

}  // namespace sluice::engine
