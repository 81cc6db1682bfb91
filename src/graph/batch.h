// All that changes from one step of a model to the next.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace sluice {

using Token = int32_t;
using PageId = int32_t;
using StateSlot = int32_t;

// Positions in one page of the KV cache. Page `i` of a sequence holds positions from `i * kPageTokens`.
inline constexpr int kPageTokens = 32;

// Positions whose input is numbers rather than tokens, such as an image or a piece of audio.
struct GivenSpan {
  int position = 0;
  int rows = 0;
  int width = 0;
  std::shared_ptr<const std::vector<float>> values;  // [rows, width]
  int grid_columns = 0;                              // if the rows are a grid, in reading order
  bool whole = false;                                // its rows see each other, so no run may end among them

  int end() const { return position + rows; }
};

// The span that holds `position`, or null.
inline const GivenSpan* span_at(std::span<const GivenSpan> spans, int position) {
  for (const GivenSpan& span : spans) {
    if (position >= span.position && position < span.end()) return &span;
  }
  return nullptr;
}

// A LoRA adapter's weights, as the backend that will run them has packed them.
class Adapter {
 public:
  virtual ~Adapter() = default;
};

// A run of consecutive tokens of one sequence.
struct BatchSequence {
  int first_row = 0;  // index into Batch::tokens
  int rows = 0;
  int position = 0;  // of the first row; all earlier positions are in the cache already
  // One table for each CacheLayout::groups entry, covering positions [0, position + rows). In a windowed
  // group, entries wholly before the first row's window are never read.
  std::vector<std::span<const PageId>> page_tables;
  // Recurrent state, updated in place. A run at position 0 starts from zeros, whatever the slot holds.
  StateSlot state_slot = 0;
  std::span<const GivenSpan> given;  // all of the sequence's, in order
  const Adapter* adapter = nullptr;
};

struct Batch {
  std::vector<Token> tokens;
  std::vector<BatchSequence> sequences;  // in row order, covering every row
  std::vector<int> logit_rows;           // ascending; may be empty
};

}  // namespace sluice
