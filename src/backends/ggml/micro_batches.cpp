#include "backends/ggml/micro_batches.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <span>
#include <utility>

namespace sluice::ggml {
namespace {

// A kernel reads the keys once for each tile of about this many rows.
constexpr int kTileRows = 16;
// Gathering reads each block and writes it.
constexpr int kGatherMoves = 2;

int divide_up(int value, int unit) { return (value + unit - 1) / unit; }

// Rounds up to one of eight sizes for each power of two.
int padded_blocks(int blocks) {
  const int step =
      std::max(kBlockMultiple, static_cast<int>(std::bit_floor(static_cast<unsigned>(blocks)) / 8));
  return divide_up(blocks, step) * step;
}

// An upper bound that stays constant as a window slides over block boundaries.
int blocks_read(const Chunk& chunk, int window) {
  const int all = chunk.end_entry();
  return padded_blocks(window == 0 ? all
                                   : std::min(all, divide_up(window + chunk.rows - 1, kBlockTokens) + 1));
}

int widest_read(const Chunk& chunk, const MicroBatchLimits& limits) {
  int blocks = kBlockMultiple;
  for (const int window : limits.windows) blocks = std::max(blocks, blocks_read(chunk, window));
  return blocks;
}

int64_t cells(int64_t rows, int blocks) { return rows * blocks * kBlockTokens; }

int most_rows(const Chunk& chunk, const MicroBatchLimits& limits) {
  const int64_t fitting = limits.max_cells / cells(1, widest_read(chunk, limits));
  return static_cast<int>(std::clamp<int64_t>(fitting, 1, chunk.rows));
}

int most_sequences(int rows, int blocks, const MicroBatchLimits& limits) {
  const int64_t fitting =
      std::min<int64_t>(kMaxBucketBlocks / blocks, limits.max_cells / cells(rows, blocks));
  return static_cast<int>(std::clamp<int64_t>(fitting, 1, kMaxBucketSequences));
}

// Takes whichever way moves fewer bytes.
KvAccess choose_kv_access(const MicroBatch& micro_batch, int pool, const MicroBatchLimits& limits) {
  const int window = limits.windows[pool];
  KvAccess gather;
  int64_t gather_cost = 0;
  for (const Bucket& bucket : micro_batch.shape.buckets) {
    const int blocks =
        gather.gathered.emplace_back(blocks_read(micro_batch.chunks[bucket.first_chunk], window));
    gather_cost += int64_t{bucket.sequences} * blocks * (kGatherMoves + divide_up(bucket.rows, kTileRows));
  }

  int lowest = INT_MAX;
  int highest = 0;
  for (const Chunk& chunk : micro_batch.chunks) {
    for (int entry = chunk.first_entry(window); entry < chunk.end_entry(); ++entry) {
      lowest = std::min(lowest, chunk.sequence->block_tables[pool][entry]);
      highest = std::max(highest, chunk.sequence->block_tables[pool][entry]);
    }
  }
  lowest -= lowest % kBlockMultiple;
  const int blocks = std::min(padded_blocks(highest + 1 - lowest), limits.pool_blocks[pool]);
  const bool is_cheaper = int64_t{blocks} * divide_up(micro_batch.shape.rows, kTileRows) <= gather_cost;
  if (!is_cheaper || cells(micro_batch.shape.rows, blocks) > limits.max_cells) return gather;
  return {.first_block = std::min(lowest, limits.pool_blocks[pool] - blocks), .blocks = blocks};
}

void pick_logit_rows(const StepInput& batch, MicroBatch& micro_batch) {
  std::vector<int> micro_batch_rows(batch.tokens.size(), -1);
  int row = 0;
  for (const Chunk& chunk : micro_batch.chunks) {
    for (int offset = 0; offset < chunk.rows; ++offset) micro_batch_rows[chunk.batch_row + offset] = row++;
  }
  for (int place = 0; place < std::ssize(batch.logit_rows); ++place) {
    if (micro_batch_rows[batch.logit_rows[place]] < 0) continue;
    micro_batch.logit_rows.push_back(micro_batch_rows[batch.logit_rows[place]]);
    micro_batch.logit_indices.push_back(place);
  }
  micro_batch.shape.logit_rows = static_cast<int>(micro_batch.logit_rows.size());
}

// No two of the chunks are of one sequence. A bucket's first chunk is its longest.
void add_micro_batches(std::vector<Chunk> chunks, const MicroBatchLimits& limits,
                       std::vector<MicroBatch>& micro_batches) {
  std::ranges::sort(chunks, {}, [](const Chunk& chunk) { return std::pair(chunk.rows, -chunk.position); });
  micro_batches.emplace_back();
  int64_t micro_batch_cells = 0;
  for (auto first = chunks.begin(); first != chunks.end();) {
    const int blocks = widest_read(*first, limits);
    const auto limit =
        first + std::min<ptrdiff_t>(most_sequences(first->rows, blocks, limits), chunks.end() - first);
    const auto end = std::find_if(first, limit, [&](const Chunk& chunk) {
      return chunk.rows != first->rows || 2 * widest_read(chunk, limits) < blocks;
    });
    const auto sequences = static_cast<int>(end - first);
    const int64_t bucket_cells = cells(int64_t{sequences} * first->rows, blocks);
    if (micro_batches.back().shape.buckets.size() == kMaxBuckets ||
        (micro_batch_cells > 0 && micro_batch_cells + bucket_cells > limits.max_cells)) {
      micro_batches.emplace_back();
      micro_batch_cells = 0;
    }
    MicroBatch& micro_batch = micro_batches.back();
    micro_batch.shape.buckets.push_back(
        {static_cast<int>(micro_batch.chunks.size()), micro_batch.shape.rows, sequences, first->rows});
    micro_batch.shape.rows += sequences * first->rows;
    micro_batch.chunks.insert(micro_batch.chunks.end(), first, end);
    micro_batch_cells += bucket_cells;
    first = end;
  }
}

// `count` buckets, each of `sequences` like `chunk`.
Shape uniform_shape(int count, int sequences, const Chunk& chunk, const Limits& limits,
                    const MicroBatchLimits& micro_batch_limits) {
  Shape shape{.rows = count * sequences * chunk.rows};
  shape.logit_rows = std::min(shape.rows, limits.max_logit_rows);
  for (int bucket = 0; bucket < count; ++bucket)
    shape.buckets.push_back({bucket * sequences, bucket * sequences * chunk.rows, sequences, chunk.rows});
  for (const int window : micro_batch_limits.windows)
    shape.kv_access.push_back({.gathered = std::vector<int>(count, blocks_read(chunk, window))});
  return shape;
}

}  // namespace

int Chunk::first_entry(int window) const {
  return window == 0 ? 0 : std::max(0, position + 1 - window) / kBlockTokens;
}

std::vector<MicroBatch> plan_micro_batches(const StepInput& batch, const MicroBatchLimits& limits) {
  std::vector<Chunk> left;
  left.reserve(batch.sequences.size());
  for (const StepSequence& sequence : batch.sequences)
    left.push_back({&sequence, sequence.first_row, sequence.position, sequence.rows});

  std::vector<MicroBatch> micro_batches;
  const auto is_done = [](const Chunk& chunk) { return chunk.rows == 0; };
  for (std::erase_if(left, is_done); !left.empty(); std::erase_if(left, is_done)) {
    std::vector<Chunk> pieces;
    for (Chunk& chunk : left) {
      const int rows = most_rows(chunk, limits);
      pieces.push_back({chunk.sequence, chunk.batch_row, chunk.position, rows});
      chunk = {chunk.sequence, chunk.batch_row + rows, chunk.position + rows, chunk.rows - rows};
    }
    add_micro_batches(std::move(pieces), limits, micro_batches);
  }
  for (MicroBatch& micro_batch : micro_batches) {
    for (int pool = 0; pool < std::ssize(limits.windows); ++pool)
      micro_batch.shape.kv_access.push_back(choose_kv_access(micro_batch, pool, limits));
    pick_logit_rows(batch, micro_batch);
  }
  return micro_batches;
}

std::vector<Shape> largest_shapes(const Limits& limits, const MicroBatchLimits& micro_batch_limits) {
  const int rows = limits.max_batch_tokens;
  // The most rows, at the longest context that fits one micro-batch; and a chunk at the longest context of
  // all.
  const auto depth =
      static_cast<int>(std::min<int64_t>(limits.max_context, micro_batch_limits.max_cells / rows));
  const Chunk widest{.position = std::max(0, depth - rows), .rows = rows};
  Chunk deepest{.position = std::max(0, limits.max_context - rows), .rows = rows};
  deepest.rows = most_rows(deepest, micro_batch_limits);
  deepest.position = std::max(0, limits.max_context - deepest.rows);

  const int sequences = std::min(limits.max_sequences, kMaxBucketSequences);
  const Chunk decoding{
      .position = std::min(limits.max_context, kMaxBucketBlocks / sequences * kBlockTokens) - 1, .rows = 1};
  const int full_buckets = std::min(kMaxBuckets, divide_up(limits.max_sequences, sequences));
  return {uniform_shape(1, 1, widest, limits, micro_batch_limits),
          uniform_shape(1, 1, deepest, limits, micro_batch_limits),
          uniform_shape(full_buckets, sequences, decoding, limits, micro_batch_limits),
          uniform_shape(kMaxBuckets, 1, {.rows = 1}, limits, micro_batch_limits)};
}

}  // namespace sluice::ggml
