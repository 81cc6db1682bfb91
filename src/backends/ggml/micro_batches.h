// Splits and pads a batch for ggml, whose ops take dense tensors and know nothing of block tables.
#pragma once

#include <cstdint>
#include <vector>

#include "executor/model_runner.h"

namespace sluice::ggml {

// CUDA's fast attention kernels want a multiple of 256 keys.
inline constexpr int kBlockMultiple = 256 / kBlockTokens;
inline constexpr int kMaxBuckets = 16;
inline constexpr int kMaxBucketSequences = 64;
inline constexpr int kMaxBucketBlocks = 65536 / kBlockTokens;  // unless one sequence has more

// Sequences with equal row counts and similar context lengths, which one op can take together.
struct Bucket {
  int first_chunk = 0;
  int first_row = 0;
  int sequences = 0;
  int rows = 0;  // of each

  bool operator==(const Bucket&) const = default;
};

// How attention reads one KV pool. Either every row reads one contiguous range of it in place, with other
// sequences' cells masked, or each bucket's blocks are first gathered into a copy.
struct KvAccess {
  int first_block = 0;
  int blocks = 0;             // of the range
  std::vector<int> gathered;  // or else, for each bucket, the blocks of each sequence

  bool in_place() const { return gathered.empty(); }
  bool operator==(const KvAccess&) const = default;
};

// All that decides a ggml graph. Lengths are rounded up, so that it seldom changes while sequences decode.
struct Shape {
  int rows = 0;
  int logit_rows = 0;
  std::vector<Bucket> buckets;
  std::vector<KvAccess> kv_access;  // for each pool

  bool operator==(const Shape&) const = default;
};

// Consecutive rows of one sequence.
struct Chunk {
  const StepSequence* sequence = nullptr;
  int batch_row = 0;
  int position = 0;
  int rows = 0;

  // The entries of its block table that it reads.
  int first_entry(int window) const;
  int end_entry() const { return (position + rows - 1) / kBlockTokens + 1; }
};

// One run of a ggml graph, as llama.cpp's ubatch. Nearly every batch is a single micro-batch.
struct MicroBatch {
  Shape shape;
  std::vector<Chunk> chunks;       // in the order of the micro-batch's rows
  std::vector<int> logit_rows;     // among the micro-batch's rows
  std::vector<int> logit_indices;  // of each among the batch's logits; ascending
};

struct MicroBatchLimits {
  std::vector<int> windows;      // of each pool
  std::vector<int> pool_blocks;  // multiples of kBlockMultiple
  int64_t max_cells = 0;         // rows times keys, which is the size of the masks
};

std::vector<MicroBatch> plan_micro_batches(const StepInput& batch, const MicroBatchLimits& limits);

// Shapes that between them take as much memory, and as many nodes, as any that `limits` allow.
std::vector<Shape> largest_shapes(const Limits& limits, const MicroBatchLimits& micro_batch_limits);

}  // namespace sluice::ggml
