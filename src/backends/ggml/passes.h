// How a batch is laid out for ggml, whose ops want rectangles and know nothing of pages.
#pragma once

#include <cstdint>
#include <vector>

#include "executor/model_runner.h"

namespace sluice::ggml {

// CUDA's fast attention kernels want a multiple of 256 keys.
inline constexpr int kPageStep = 256 / kBlockTokens;
inline constexpr int kMaxLanes = 16;
inline constexpr int kMaxLaneSequences = 64;
inline constexpr int kMaxLanePages = 65536 / kBlockTokens;  // unless one sequence has more

// Sequences with as many rows each, and of similar lengths, which one call can take together.
struct Lane {
  int first_run = 0;
  int first_row = 0;
  int sequences = 0;
  int rows = 0;  // of each

  bool operator==(const Lane&) const = default;
};

// How attention gets at one pool. Either every row reads one stretch of it in place, with other sequences'
// cells masked, or each lane's pages are first gathered into a copy.
struct Reach {
  int first_page = 0;
  int pages = 0;              // of the stretch
  std::vector<int> gathered;  // or else, for each lane, the pages of each sequence

  bool in_place() const { return gathered.empty(); }
  bool operator==(const Reach&) const = default;
};

// All that decides a ggml graph. Lengths are rounded up, so that it seldom changes while sequences decode.
struct Shape {
  int rows = 0;
  int logit_rows = 0;
  std::vector<Lane> lanes;
  std::vector<Reach> reaches;  // for each pool

  bool operator==(const Shape&) const = default;
};

// Consecutive rows of one sequence.
struct Run {
  const StepSequence* sequence = nullptr;
  int batch_row = 0;
  int position = 0;
  int rows = 0;

  // The entries of its page table that it reads.
  int first_entry(int window) const;
  int end_entry() const { return (position + rows - 1) / kBlockTokens + 1; }
};

// One run of a ggml graph. Nearly every batch is a single pass.
struct Pass {
  Shape shape;
  std::vector<Run> runs;          // in the order of the pass's rows
  std::vector<int> logit_rows;    // among the pass's rows
  std::vector<int> logit_places;  // of each among the batch's logits; ascending
};

struct PassLimits {
  std::vector<int> windows;     // of each pool
  std::vector<int> pool_pages;  // multiples of kPageStep
  int64_t max_cells = 0;        // rows times keys, which is the size of the masks
};

std::vector<Pass> plan_passes(const StepInput& batch, const PassLimits& limits);

// Shapes that between them take as much memory, and as many nodes, as any that `limits` allow.
std::vector<Shape> largest_shapes(const Limits& limits, const PassLimits& pass_limits);

}  // namespace sluice::ggml
