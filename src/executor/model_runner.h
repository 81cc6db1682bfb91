// A compiled model with its KV cache, as the engine sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <future>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "executor/step_input.h"
#include "executor/step_output.h"
#include "graph/output_names.h"

namespace sluice {

// What a model keeps for each sequence. It follows from the graph's stateful ops.
struct CacheLayout {
  // Attention layers with the same window share a pool: one block holds the keys and values of all of them.
  struct KvGroup {
    int window = 0;  // positions that a token attends to, itself included; 0 for full attention
    size_t block_bytes = 0;

    bool operator==(const KvGroup&) const = default;
  };
  std::vector<KvGroup> groups;
  size_t state_bytes = 0;  // of one slot; 0 when the model has no recurrent layers
  bool can_share = false;  // the backend lays its pools out with `place_pools`

  bool operator==(const CacheLayout&) const = default;
};

// The most that a ModelRunner will be asked for. Memory is reserved up front but touched only when used.
struct Limits {
  int max_batch_tokens = 0;
  int max_sequences = 0;
  int max_logit_rows = 0;
  int max_context = 0;
  std::vector<int> blocks;  // size of each group's pool
  int state_slots = 0;
  // If not 0, all pools overlay one buffer of this size, and the engine never uses two ids that overlap. It
  // zeroes a block whose bytes were another pool's. A state slot may hold any bytes.
  size_t shared_bytes = 0;
};

// A draft head's steps have one row for each sequence, and few sequences, since a large batch gains nothing.
Limits draft_head_limits(Limits target);

// Where the pools lie in one zeroed buffer. Block `i` of group `g` starts at `offsets[g] + i * block_bytes`,
// and state slot `s` at `offsets.back() + s * state_bytes`.
struct CachePlacement {
  std::vector<size_t> offsets;
  size_t bytes = 0;
};
CachePlacement place_pools(const CacheLayout& layout, const Limits& limits);

// Names the outputs of one forward pass.
using StepId = uint64_t;

// For one thread at a time. Calls take effect in the order in which they are made, as on a CUDA stream, so a
// block may be copied or reused as soon as the last step that reads it has been submitted.
class ModelRunner {
 public:
  virtual ~ModelRunner() = default;

  virtual int vocab_size() const = 0;  // the width of the main output
  virtual const CacheLayout& cache_layout() const = 0;
  virtual const Limits& limits() const = 0;
  // Runs Graph::draft_head on this runner's KV cache, in order with this runner's calls. Null if there is
  // none.
  virtual ModelRunner* draft_head() { return nullptr; }

  // For async scheduling. From now on `forward` may return before its pass has ended, and `sample` may return
  // a deferred future, whose `get` waits. Between the two calls and that `get`, the next pass may be
  // submitted with StepInput::sampled_tokens. False, and no change, if the runner cannot work so.
  virtual bool enable_async() { return false; }
  // Returns when the last pass has ended.
  virtual void wait() {}

  // Runs the model, which writes keys, values and states to the cache. A failure is thrown here, or by
  // whatever waits for the pass. Its outputs stay with the runner until the next call.
  virtual StepId forward(StepInput input) = 0;
  // May be called several times for one step, but only once for each of its rows. Each call's output must be
  // read before the next call, or never.
  virtual std::future<StepOutput> sample(StepId step, std::span<const SampleRow> rows) = 0;
  // [logit_rows, width] of one of the graph's outputs, on the host. For pooling and encoders.
  virtual std::span<const float> read_output(StepId step, std::string_view name) = 0;

  // The most StepSequence::draft_rows that one step may have in all. With 0, the engine copies a recurrent
  // state before a draft instead, and computes the accepted tokens again after a miss.
  virtual int max_draft_rows() const { return 0; }
  // Advances the states of the last step's sequences over this many of the draft rows of each. Only the
  // recurrent ops run again, on inputs that the step kept, and its outputs stay as they are.
  virtual void accept_drafts(std::span<const int> /*accepted*/) {}

  // Keeps one row of logits through later steps, for a request whose grammar mask is late. The result names a
  // step with that one row, and lasts until it is released.
  virtual StepId retain(StepId step, int row) = 0;
  virtual void release(StepId retained) noexcept = 0;

  // Raw cache contents, for copying a block or a state to another, or to disk and back.
  virtual void read_block(int group, BlockId block, std::span<std::byte> out) const = 0;
  virtual void write_block(int group, BlockId block, std::span<const std::byte> in) = 0;
  virtual void copy_block(int group, BlockId from, BlockId to) = 0;
  virtual void read_state(StateSlot slot, std::span<std::byte> out) const = 0;
  virtual void write_state(StateSlot slot, std::span<const std::byte> in) = 0;
  virtual void copy_state(StateSlot from, StateSlot to) = 0;

  // One forward pass and its main output, for a caller that does not sample.
  std::span<const float> run(StepInput input) { return read_output(forward(std::move(input)), kMainOutput); }
};

}  // namespace sluice
