// The input of one forward pass. It owns all that it holds, so the scheduler may go on while the pass runs.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "graph/inputs.h"

namespace sluice {

using BlockId = int32_t;
using StateSlot = int32_t;

// vLLM's block size. Block `i` of a sequence holds the keys and values of positions from `i * kBlockTokens`.
inline constexpr int kBlockTokens = 32;

// A LoRA adapter's weights, as the backend that will run them has packed them.
class Adapter {
 public:
  virtual ~Adapter() = default;
};

// Consecutive tokens of one sequence: a prefill chunk, or a decode token and its draft.
struct StepSequence {
  int first_row = 0;  // index into StepInput::tokens
  int rows = 0;
  int position = 0;  // of the first row; all earlier positions are in the cache already
  // One table for each of CacheLayout::groups, covering positions [0, position + rows). In a sliding-window
  // group, entries wholly before the first row's window are never read.
  std::vector<std::vector<BlockId>> block_tables;
  // Recurrent state, updated in place. Position 0 starts from zeros, whatever the slot holds.
  StateSlot state_slot = 0;
  // All of the sequence's, in order. Those outside the chunk may have no values.
  std::vector<InputEmbeds> inputs_embeds;
  std::shared_ptr<const Adapter> adapter;  // may be null
  // kDraftHiddenStates of the position before the first row, for op::PreviousRow. Null reads as zeros.
  std::shared_ptr<const std::vector<float>> previous_hidden_states;
  // The last rows, but never all, may be a draft. They change the state only in ModelRunner::accept_drafts.
  int draft_rows = 0;
};

// An input token that the host does not know yet. See ModelRunner::enable_async.
struct SampledToken {
  int row = 0;     // index into StepInput::tokens, whose entry is ignored
  int sample = 0;  // index into the rows of the last call of ModelRunner::sample
};

struct StepInput {
  std::vector<Token> tokens;
  std::vector<StepSequence> sequences;       // in row order, covering every row
  std::vector<int> logit_rows;               // the rows whose outputs are wanted, ascending; may be empty
  std::vector<SampledToken> sampled_tokens;  // in row order
};

}  // namespace sluice
