#include "engine/fake_model_runner.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>

namespace sluice::engine {
namespace {

// The low bits of every word in the cache name the pool that wrote it.
constexpr uint64_t kTagMask = 7;

uint64_t tagged(uint64_t value, size_t pool) { return value << 3 | (pool + 1); }

uint64_t hash(uint64_t a, uint64_t b) {
  const uint64_t bits = (a ^ a >> 29) * 0xbf58476d1ce4e5b9 + b + 1;
  return (bits ^ bits >> 32) * 0x94d049bb133111eb;
}

}  // namespace

CacheLayout fake_layout(const std::vector<int>& windows, bool recurrent) {
  CacheLayout layout{.state_bytes = recurrent ? sizeof(uint64_t) : 0, .can_share = true};
  for (const int window : windows) layout.groups.push_back({window, kBlockTokens * sizeof(uint64_t)});
  return layout;
}

FakeModelRunner::FakeModelRunner(CacheLayout layout, Limits limits, uint64_t weights, int threads)
    : HostModelRunner(std::make_shared<ThreadPool>(threads)),
      layout_(std::move(layout)),
      limits_(std::move(limits)),
      weights_(weights),
      placement_(place_pools(layout_, limits_)),
      memory_(placement_.bytes / sizeof(uint64_t)) {}

std::span<uint64_t> FakeModelRunner::words(int pool, int address) const {
  const bool is_state = pool == std::ssize(layout_.groups);
  const size_t bytes = is_state ? layout_.state_bytes : layout_.groups[pool].block_bytes;
  if (address < 0 || address >= (is_state ? limits_.state_slots : limits_.blocks[pool]))
    throw std::out_of_range("an address is outside its pool");
  return {&memory_[(placement_.offsets[pool] + address * bytes) / sizeof(uint64_t)],
          bytes / sizeof(uint64_t)};
}

std::span<float> FakeModelRunner::execute(const StepInput& batch) {
  EXPECT_LE(std::ssize(batch.tokens), limits_.max_batch_tokens);
  EXPECT_LE(std::ssize(batch.sequences), limits_.max_sequences);
  EXPECT_LE(std::ssize(batch.logit_rows), limits_.max_logit_rows);
  drafts_.assign(batch, draft_rows);
  std::vector<uint64_t> outputs;
  for (const StepSequence& sequence : batch.sequences) {
    EXPECT_EQ(sequence.first_row, std::ssize(outputs));
    EXPECT_GT(sequence.rows, 0);
    EXPECT_LE(sequence.position + sequence.rows, limits_.max_context);
    std::vector<uint64_t> confirmed;
    const auto state = [&] { return words(static_cast<int>(layout_.groups.size()), sequence.state_slot); };
    for (int row = 0; row < sequence.rows; ++row) {
      if (row == sequence.rows - sequence.draft_rows) confirmed.assign(state().begin(), state().end());
      outputs.push_back(step(sequence, sequence.position + row, batch.tokens.at(sequence.first_row + row)));
    }
    if (sequence.draft_rows > 0) std::ranges::copy(confirmed, state().begin());
  }
  EXPECT_EQ(outputs.size(), batch.tokens.size());
  rows_computed += static_cast<int>(outputs.size());

  logits_.clear();
  for (const int row : batch.logit_rows) {
    const uint64_t output = outputs.at(row);
    const bool is_regular = (output >> 40) % 8 != 0;
    for (Token token = 0; token < kFakeVocab; ++token) {
      const bool is_next = is_regular && token == (batch.tokens[row] + 1) % kFakeVocab;
      logits_.push_back(static_cast<float>(hash(output, token) >> 44) * 0x1p-19F + (is_next ? 6.0F : 0.0F));
    }
  }
  if (after_run) after_run(batch, logits_);
  return logits_;
}

void FakeModelRunner::accept_drafts(std::span<const int> accepted) {
  const StepInput drafts = drafts_.take(accepted);
  for (const StepSequence& sequence : drafts.sequences) {
    for (int row = 0; row < sequence.rows - sequence.draft_rows; ++row)
      recur(sequence, sequence.position + row, drafts.tokens[sequence.first_row + row]);
  }
}

uint64_t FakeModelRunner::recur(const StepSequence& sequence, int position, Token token) {
  uint64_t value = hash(hash(weights_, token), position);
  if (layout_.state_bytes > 0) {
    const std::span<uint64_t> state = words(static_cast<int>(layout_.groups.size()), sequence.state_slot);
    if (position > 0) value = hash(std::accumulate(state.begin(), state.end(), uint64_t{0}), value);
    std::fill(state.begin(), state.end(), tagged(value, layout_.groups.size()));
  }
  return value;
}

uint64_t FakeModelRunner::step(const StepSequence& sequence, int position, Token token) {
  uint64_t value = recur(sequence, position, token);
  for (int group = 0; group < std::ssize(layout_.groups); ++group) {
    const int window = layout_.groups[group].window;
    const int first = window == 0 ? 0 : std::max(0, position - window + 1);
    const std::span<const BlockId> table = sequence.block_tables.at(group);
    if (position / kBlockTokens >= std::ssize(table)) throw std::logic_error("a block table is too short");
    const std::span<uint64_t> last = words(group, table[position / kBlockTokens]);
    if (position % kBlockTokens == 0) {
      for (const uint64_t word : last) {
        if (word != 0 && (word & kTagMask) != tagged(0, group))
          throw std::logic_error("a new block holds another pool's bytes");
      }
      std::fill(last.begin() + kBlockTokens, last.end(), tagged(value, group));
    }
    last[position % kBlockTokens] = tagged(value, group);
    for (int start = first / kBlockTokens * kBlockTokens; start <= position; start += kBlockTokens) {
      const BlockId block = table[start / kBlockTokens];
      highest_block = std::max(highest_block, block);
      const std::span<const uint64_t> all = words(group, block);
      const uint64_t* cells = all.data();
      const int end = std::min(kBlockTokens, position + 1 - start);
      for (int i = std::max(0, first - start); i < end; ++i) value = value * 0x9e3779b97f4a7c15 + cells[i];
      if (all.size() > kBlockTokens) value += all.back();
    }
    value = hash(value, group);
  }
  return value;
}

void FakeModelRunner::read_block(int group, BlockId block, std::span<std::byte> out) const {
  if (before_block_access) before_block_access();
  std::memcpy(out.data(), words(group, block).data(), out.size());
}

void FakeModelRunner::write_block(int group, BlockId block, std::span<const std::byte> in) {
  std::memcpy(words(group, block).data(), in.data(), in.size());
}

void FakeModelRunner::copy_block(int group, BlockId from, BlockId to) {
  if (before_block_access) before_block_access();
  ++copies;
  std::ranges::copy(words(group, from), words(group, to).begin());
}

void FakeModelRunner::read_state(StateSlot slot, std::span<std::byte> out) const {
  read_block(static_cast<int>(layout_.groups.size()), slot, out);
}

void FakeModelRunner::write_state(StateSlot slot, std::span<const std::byte> in) {
  write_block(static_cast<int>(layout_.groups.size()), slot, in);
}

void FakeModelRunner::copy_state(StateSlot from, StateSlot to) {
  copy_block(static_cast<int>(layout_.groups.size()), from, to);
}

}  // namespace sluice::engine
