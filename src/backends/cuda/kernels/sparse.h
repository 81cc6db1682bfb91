// The parameters of the kernels for sparse attention. They are plain ones, which do not use the tensor cores.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/recurrent.h"

namespace sluice::cuda {

// A cache, and the block tables of a step's rows.
struct PagedEntries {
  KvLayer layer;
  StepList<int> block_tables;  // for each row, the index in `pages` of position 0's page
  StepList<int> pages;
};

inline constexpr int kIndexerThreads = 256;

// Blocks take the rows in turn.
struct IndexerParams {
  StepList<Row> rows;
  PagedEntries keys;
  Rows queries;
  Rows weights;  // may have no data
  Rows output;
  int heads = 0;
  int top_k = 0;
  int max_entries = 0;
  float* scores = nullptr;  // [block, max_entries]
  int first_entry = 0;
};

inline constexpr int kSparseThreads = 128;
inline constexpr int kMaxSparseValueDim = 512;

// The grid is (rows, query heads).
struct SparseAttentionParams {
  StepList<Row> rows;
  PagedEntries chosen;
  PagedEntries recent;
  int window = 0;  // of `recent`; 0 if there is no such cache
  Rows queries;
  Rows indices;  // may have no data
  Rows output;
  int index_count = 0;
  int block_size = 1;
  int group = 0;
  float scale = 0;
  float soft_cap = 0;
  const float* sinks = nullptr;
};

inline constexpr int kCompressThreads = 64;

// The state is a ring of the latest rows, each its inputs and then its scores. The grid is (columns,
// sequences).
struct CompressParams {
  StepList<Sequence> sequences;
  StateSlots state;
  Rows input;
  Rows scores;  // may have no data
  Rows output;
  const float* position_bias = nullptr;
  int ratio = 0;
  int width = 0;
  bool overlap = false;
};

inline constexpr int kNgramThreads = 128;

// Finds NgramEmbed's rows. The state is the latest tokens, oldest first. A block for each sequence.
struct NgramParams {
  StepList<Sequence> sequences;
  StepList<Row> rows;
  StateSlots state;
  const int64_t* multipliers = nullptr;
  const int64_t* head_sizes = nullptr;
  const int64_t* head_offsets = nullptr;
  int kept = 0;
  int heads_per_ngram = 0;
  int separator = 0;
  int* table_rows = nullptr;  // [row, head]
};

}  // namespace sluice::cuda
