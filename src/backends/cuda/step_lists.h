// What the host tells the kernels about a step. It is a few lists, which reach the device in one copy.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/kernels/step.h"
#include "executor/step_input.h"

namespace sluice::cuda {

static_assert(kPageTokens == kBlockTokens);

// The rows that a node runs on. One that feeds no cache runs only on those that want logits.
enum RowSpace { kTokenRows, kLogitRows, kEncoderRows, kRowSpaces };

// A sequence with more rows is in prefill. It may get kernels of its own, so its step replays no CUDA graph.
inline constexpr int kMaxShortChunk = 64;

struct StepRow {
  const StepSequence* sequence;
  int position;
  Token token;  // as Row::token
  int token_row;
};

// It points into the StepInput.
struct StepRows {
  // Throws std::out_of_range if an encoder's row wants logits.
  void assign(const StepInput& input, bool has_encoder);

  // Calls visit(first, end) for the rows of each sequence that has any in the space.
  void for_each_sequence(RowSpace space, const std::function<void(int, int)>& visit) const;

  // About `count` consecutive parts, which give the same results when they run in order.
  std::vector<StepRows> microbatches(int count) const;

  std::array<std::vector<StepRow>, kRowSpaces> of;
};

using ListId = int;

class StepLists {
 public:
  // Fills the lists from `first` on, with `write`.
  using Writer = std::function<void(const StepRows& rows, ListId first, StepLists& lists)>;

  // Returns the first of `count` consecutive lists. The stages that give the same key share them.
  ListId add(const std::string& key, int count, Writer writer);

  // The headers of all lists, in order, and then their items. It lasts until the next call.
  std::span<const std::byte> encode(const StepRows& rows);
  // Makes `size` answer for an earlier result of `encode`.
  void recall(std::span<const std::byte> encoded);
  int size(ListId list) const { return headers_[list].count; }

  template <typename Item>
  void write(ListId list, const std::vector<Item>& items) {
    write_bytes(list, std::as_bytes(std::span(items)), static_cast<int>(items.size()));
  }

 private:
  void write_bytes(ListId list, std::span<const std::byte> bytes, int count);

  std::map<std::string, ListId> ids_;
  std::vector<std::pair<ListId, Writer>> writers_;
  std::vector<ListHeader> headers_;
  std::vector<std::byte> bytes_;
};

// Which of a Row's fields the ops of one space read. The others are not filled in.
struct RowNeeds {
  bool mrope = false;
  bool lora = false;
  int embedding_width = 0;
  bool embedding_required = false;
};

// Writes the list of Row, and after it the list of their input embeddings. `device` chooses an adapter's
// copy.
void write_rows(std::span<const StepRow> rows, const RowNeeds& needs, int device, ListId first,
                StepLists& lists);

}  // namespace sluice::cuda
