// Chooses, for each sequence of a step, the source and the length of its draft.
#pragma once

#include <functional>
#include <span>
#include <vector>

namespace sluice::engine {

// For each token that a source could draft, the chance that it and all before it are accepted.
struct DraftChances {
  std::vector<double> lookup;
  std::vector<double> model;
};

struct DraftChoice {
  bool is_from_model = false;
  int length = 0;
};

// The time of a step with this many draft rows and passes of the draft model, over its time with none. It may
// be infinite.
using DraftCost = std::function<double(int rows, int passes)>;

// Maximizes the geometric mean of the sequences' expected tokens per second. Their sum would let one request
// that copies a file slow all the others down by its long drafts.
std::vector<DraftChoice> plan_drafts(std::span<const DraftChances> sequences, const DraftCost& cost);

}  // namespace sluice::engine
