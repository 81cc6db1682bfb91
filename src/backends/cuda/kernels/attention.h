// The layout of the paged KV cache, and the parameters of the attention kernels.
#pragma once

#include "backends/cuda/kernels/step.h"

namespace sluice::cuda {

// One layer's part of the cache. In each page, every head has 32 rows of keys and then 32 rows of values, in
// f16 or E4M3. Rows are padded with zeros to multiples of 16 elements.
struct KvLayer {
  char* data = nullptr;  // in page 0
  int64_t page_bytes = 0;
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int key_row_bytes = 0;
  int value_row_bytes = 0;  // 0 where the values are the keys' first columns, as in MLA
  bool fp8 = false;
  // A compressed cache has one entry for this many positions, and so fewer rows in a page.
  int compress_ratio = 1;
  int page_entries = kPageTokens;

  SLUICE_SHARED int head_bytes() const { return page_entries * (key_row_bytes + value_row_bytes); }
  SLUICE_SHARED char* keys(int page, int head) const {
    return data + page * page_bytes + head * head_bytes();
  }
};

inline constexpr int kSoftmaxFloats = 16;

// The sizes that a kernel is compiled for. It serves all heads up to them.
struct AttentionShape {
  int key_dim;
  int value_dim;
  bool values_in_keys;
  int query_tiles = 1;  // of 16 queries, in each warp

  // Wide values would not fit in a warp's registers, so two warps share 16 queries and take half each.
  SLUICE_SHARED constexpr int value_parts() const { return value_dim > 256 ? 2 : 1; }
  SLUICE_SHARED constexpr int queries() const { return 64 * query_tiles / value_parts(); }
  // For long prefill chunks. Each fragment of keys and values then serves twice the queries, where the
  // registers allow that.
  SLUICE_SHARED constexpr AttentionShape for_prefill() const {
    return {key_dim, value_dim, values_in_keys, key_dim <= 128 ? 2 : 1};
  }
  SLUICE_SHARED constexpr int positions() const { return key_dim <= 128 ? 64 : key_dim <= 256 ? 32 : 16; }
  SLUICE_SHARED constexpr int tile_bytes() const {
    return positions() * (key_dim + (values_in_keys ? 0 : value_dim)) * 2;
  }
  // Two tiles and the queries. With an fp8 cache, two tiles as stored take the room of one.
  SLUICE_SHARED constexpr int shared_bytes() const { return queries() * key_dim * 2 + 2 * tile_bytes(); }
  // A query's sums of values, then for each lane that works on it its highest score and the sum of its
  // weights.
  SLUICE_SHARED constexpr int partial_floats() const { return value_dim + kSoftmaxFloats; }
};
inline constexpr AttentionShape kAttentionShapes[] = {
    {64, 64, false}, {128, 128, false}, {256, 256, false}, {512, 512, false}, {576, 512, true}};
inline constexpr int kAttentionThreads = 128;
// Only encoders with small heads have a position bias, so the other kernels save its registers.
inline constexpr int kMaxBiasedKeyDim = 64;

// Split-KV. A query takes its softmax over splits that depend on position alone, and merges them in order. So
// it gets the same bits in prefill, where one block takes the splits in turn, as in decode, where each has a
// block. Far into a context the splits are longer, unless a window keeps their number small.
struct KvSplits {
  static constexpr int kShort = 256;
  static constexpr int kLong = 1024;
  int short_splits = 0;

  SLUICE_SHARED int index_of(int position) const {
    const int index = position / kShort;
    return index < short_splits ? index : short_splits + (position - short_splits * kShort) / kLong;
  }
  SLUICE_SHARED int start_of(int index) const {
    return index < short_splits ? index * kShort : short_splits * kShort + (index - short_splits) * kLong;
  }
};

// The positions that a row attends to, both included.
struct KvRange {
  int first;
  int last;
};

// Some queries of one sequence, against some of its positions. For each KV head, query q is head q % group of
// row q / group.
struct AttentionWork {
  int first_query;
  int queries;
  KvRange range;
  int block_table;  // the index in AttentionParams::pages of position 0's page
  int partial;      // its first row of partial results, if the range is one of several splits; or else -1
};

// A query whose splits have been computed apart.
struct AttentionMerge {
  int query;
  int first_partial;
  int partial_stride;
  int splits;
};

// Both kernels loop over their list, for each KV head, so any grid will do.
struct AttentionParams {
  KvLayer cache;
  Rows queries;
  Rows output;
  int group = 0;
  float scale = 0;
  float soft_cap = 0;
  const float* sinks = nullptr;
  const float* position_bias = nullptr;  // [heads, 2 * bias_reach + 1], or null
  int bias_reach = 0;
  StepList<Row> rows;
  KvSplits splits;
  StepList<KvRange> ranges;
  StepList<int> pages;
  StepList<AttentionWork> work;
  StepList<AttentionMerge> merges;
  int partial_floats = 0;
  float* partials = nullptr;  // [row of partial results, KV head, partial_floats]
  float* totals = nullptr;    // [block, query, partial_floats]
};

}  // namespace sluice::cuda
