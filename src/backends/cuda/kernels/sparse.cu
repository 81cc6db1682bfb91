// The lightning indexer, attention over the entries that it chooses, the pooling of rows into entries, and
// the hashes of n-grams.
#include "backends/cuda/kernels/softmax.cuh"
#include "backends/cuda/kernels/sparse.h"

namespace sluice::cuda {
namespace {

struct Entry {
  const char* keys;
  const char* values;
  bool fp8;

  SLUICE_DEVICE float element(const char* row, int i) const {
    if (!fp8) return f16_to_float(reinterpret_cast<const uint16_t*>(row)[i]);
    const uint32_t bits = reinterpret_cast<const uint8_t*>(row)[i];
    return kFp8Factor * f16_to_float((bits & 0x80) << 8 | (bits & 0x7F) << 7);
  }
  SLUICE_DEVICE float key(int i) const { return element(keys, i); }
  SLUICE_DEVICE float value(int i) const { return element(values, i); }
};

// An entry is in the page of the position that wrote it.
SLUICE_DEVICE Entry entry_of(const PagedEntries& cache, int row, int head, int index) {
  const KvLayer& layer = cache.layer;
  const int position = (index + 1) * layer.compress_ratio - 1;
  const int slot = position % kPageTokens / layer.compress_ratio;
  const char* first = layer.keys(cache.pages[cache.block_tables[row] + position / kPageTokens], head);
  const char* keys = first + slot * layer.key_row_bytes;
  const char* values = first + layer.page_entries * layer.key_row_bytes + slot * layer.value_row_bytes;
  return {keys, layer.value_row_bytes != 0 ? values : keys, layer.fp8};
}

SLUICE_DEVICE float index_score(const IndexerParams& p, int row, int index) {
  const Entry entry = entry_of(p.keys, row, 0, index);
  const int dim = p.keys.layer.key_dim;
  float total = 0;
  for (int head = 0; head < p.heads; ++head) {
    const float* query = row_of(p.queries, row) + head * dim;
    float product = 0;
#pragma unroll 4
    for (int i = 0; i < dim; ++i) product = fmaf(query[i], entry.key(i), product);
    total = fmaf(p.weights.data != nullptr ? row_of(p.weights, row)[head] : 1, fmaxf(product, 0), total);
  }
  return total;
}

// Writes the numbers of the `top_k` best of more entries than that, ascending. Each thread has a range of its
// own.
SLUICE_DEVICE void choose_entries(const IndexerParams& p, int row, int entries, float* out) {
  __shared__ int counts[kIndexerThreads];
  float* scores = p.scores + static_cast<int64_t>(blockIdx.x) * p.max_entries;
  const int share = ceil_div(entries, kIndexerThreads);
  const int first = p.first_entry + threadIdx.x * share, end = min(first + share, entries);
  for (int i = first; i < end; ++i) scores[i] = index_score(p, row, i);
  const auto count_from = [&](uint64_t bound) {
    int count = 0;
    for (int i = first; i < end; ++i) count += ranked(scores[i], i) >= bound;
    return count;
  };
  uint64_t bound = 0;
#pragma unroll 1
  for (uint64_t bit = uint64_t{1} << 63; bit != 0; bit >>= 1) {
    const int count = block_sum(count_from(bound | bit));
    if (count >= p.top_k) bound |= bit;
    if (count == p.top_k) break;
  }
  counts[threadIdx.x] = count_from(bound);
  __syncthreads();
  for (int thread = 0; thread < threadIdx.x; ++thread) out += counts[thread];
  for (int i = first; i < end; ++i) {
    if (ranked(scores[i], i) >= bound) *out++ = i;
  }
}

// One warp's share of a query's entries.
class SparseSoftmax {
 public:
  static constexpr int kOwnValues = kMaxSparseValueDim / kWarpSize;

  SLUICE_DEVICE explicit SparseSoftmax(const SparseAttentionParams& p) : p_(p) {}

  // The block's warps take the entries of successive calls in turn.
  SLUICE_DEVICE void attend(const PagedEntries& cache, int index) {
    if (calls_++ % (kSparseThreads / kWarpSize) != warp_index()) return;
    const Entry entry = entry_of(cache, blockIdx.x, blockIdx.y / p_.group, index);
    const float* query = row_of(p_.queries, blockIdx.x) + blockIdx.y * cache.layer.key_dim;
    float score = 0;
#pragma unroll 4
    for (int i = lane_index(); i < cache.layer.key_dim; i += kWarpSize)
      score = fmaf(query[i], entry.key(i), score);
    score = warp_sum(score) * p_.scale;
    if (p_.soft_cap != 0) score = p_.soft_cap * fast_tanh(score / p_.soft_cap);
    const SplitWeights weights = total.add(score * kLog2E, 1);
#pragma unroll
    for (int j = 0; j < kOwnValues; ++j) {
      if (const int i = j * kWarpSize + lane_index(); i < cache.layer.value_dim)
        values[j] = weights.merged(values[j], entry.value(i));
    }
  }

  SoftmaxTotal total;
  float values[kOwnValues] = {};

 private:
  const SparseAttentionParams& p_;
  int calls_ = 0;
};

}  // namespace

extern "C" __global__ void __launch_bounds__(kIndexerThreads)
    indexer(const __grid_constant__ IndexerParams p) {
  for (int row = blockIdx.x; row < p.rows.size(); row += gridDim.x) {
    const int entries = (p.rows[row].position + 1) / p.keys.layer.compress_ratio;
    float* out = row_of(p.output, row);
    if (entries - p.first_entry > p.top_k) {
      choose_entries(p, row, entries, out);
      continue;
    }
    for (int i = threadIdx.x; i < p.top_k; i += kIndexerThreads)
      out[i] = p.first_entry + i < entries ? p.first_entry + i : -1;
  }
}

extern "C" __global__ void __launch_bounds__(kSparseThreads)
    sparse_attention(const __grid_constant__ SparseAttentionParams p) {
  constexpr int kWarps = kSparseThreads / kWarpSize;
  __shared__ float sums[kWarps][kMaxSparseValueDim];
  __shared__ float2 totals[kWarps];
  if (blockIdx.x >= p.rows.size()) return;
  const int position = p.rows[blockIdx.x].position;
  const int entries = (position + 1) / p.chosen.layer.compress_ratio;
  const int whole_blocks = p.indices.data != nullptr ? entries / p.block_size : 0;

  // The window, then the chosen blocks, and then whatever follows the last whole block.
  SparseSoftmax softmax(p);
#pragma unroll 1
  for (int run = -1; run <= p.index_count; ++run) {
    int first = whole_blocks * p.block_size, end = entries;
    if (run < 0) {
      first = max(0, position + 1 - p.window), end = position + 1;
    } else if (run < p.index_count) {
      const int block = static_cast<int>(row_of(p.indices, blockIdx.x)[run]);
      if (block < 0 || block >= whole_blocks) continue;
      first = block * p.block_size, end = first + p.block_size;
    }
    for (int index = first; index < end; ++index) softmax.attend(run < 0 ? p.recent : p.chosen, index);
  }
#pragma unroll
  for (int j = 0; j < SparseSoftmax::kOwnValues; ++j)
    sums[warp_index()][j * kWarpSize + lane_index()] = softmax.values[j];
  if (lane_index() == 0) totals[warp_index()] = {softmax.total.highest, softmax.total.sum};
  __syncthreads();

  const int dim = p.chosen.layer.value_dim;
  for (int i = threadIdx.x; i < dim; i += kSparseThreads) {
    SoftmaxTotal total = p.sinks != nullptr ? SoftmaxTotal{p.sinks[blockIdx.y] * kLog2E, 1} : SoftmaxTotal{};
    float value = 0;
    for (int warp = 0; warp < kWarps; ++warp)
      value = total.add(totals[warp].x, totals[warp].y).merged(value, sums[warp][i]);
    store(row_of(p.output, blockIdx.x), p.output.dtype, blockIdx.y * dim + i,
          total.sum > 0 ? value / total.sum : value);
  }
}

extern "C" __global__ void __launch_bounds__(kCompressThreads)
    compress(const __grid_constant__ CompressParams p) {
  const int column = blockIdx.x * kCompressThreads + threadIdx.x;
  if (blockIdx.y >= p.sequences.size() || column >= p.width) return;
  const Sequence sequence = p.sequences[blockIdx.y];
  const bool has_scores = p.scores.data != nullptr;
  const int halves = p.overlap ? 2 : 1;
  const int input_width = halves * p.width;
  const auto kept = [&](int position) {
    return p.state.of(sequence) + position % (halves * p.ratio) * (has_scores ? 2 : 1) * input_width;
  };
  const auto given = [&](const Rows& rows, int position, int i) {
    return row_of(rows, sequence.first_row + position - sequence.position)[i];
  };
  const auto biased_score = [&](int position, int i) {
    return given(p.scores, position, i) + p.position_bias[position % p.ratio * input_width + i];
  };
  // A draft's rows stay out of the ring, where they would replace rows that a rollback needs.
  const int first_draft = sequence.position + sequence.confirmed_rows();
  for (int row = sequence.first_row, position = sequence.position; row < sequence.first_row + sequence.rows;
       ++row, ++position) {
    for (int i = column; i < input_width && position < first_draft; i += p.width) {
      kept(position)[i] = given(p.input, position, i);
      if (has_scores) kept(position)[input_width + i] = biased_score(position, i);
    }
    float pooled = 0;
    if ((position + 1) % p.ratio == 0) {
      SoftmaxTotal total;
      for (int at = max(0, position + 1 - halves * p.ratio); at <= position; ++at) {
        const int i = p.overlap && at > position - p.ratio ? p.width + column : column;
        const bool is_kept = at < first_draft;
        const float score = !has_scores ? 0 : is_kept ? kept(at)[input_width + i] : biased_score(at, i);
        pooled = total.add(score * kLog2E, 1).merged(pooled, is_kept ? kept(at)[i] : given(p.input, at, i));
      }
      pooled /= total.sum;
    }
    row_of(p.output, row)[column] = pooled;
  }
}

extern "C" __global__ void __launch_bounds__(kNgramThreads)
    ngram_rows(const __grid_constant__ NgramParams p) {
  if (blockIdx.x >= p.sequences.size()) return;
  const Sequence sequence = p.sequences[blockIdx.x];
  int* state = reinterpret_cast<int*>(p.state.of(sequence));
  const auto token = [&](int row) {
    if (row >= 0) return p.rows[sequence.first_row + row].token;
    return sequence.position > 0 ? state[row + p.kept] : p.separator;
  };
  const int heads = p.kept * p.heads_per_ngram;
  for (int i = threadIdx.x; i < sequence.rows * heads; i += kNgramThreads) {
    const int row = i / heads, head = i % heads;
    int64_t hash = token(row) * p.multipliers[0];
    bool is_separated = false;
    for (int back = 1; back < 2 + head / p.heads_per_ngram; ++back) {
      is_separated = is_separated || token(row - back) == p.separator;
      hash ^= (is_separated ? p.separator : token(row - back)) * p.multipliers[back];
    }
    const int64_t size = p.head_sizes[head];
    p.table_rows[sequence.first_row * heads + i] = p.head_offsets[head] + (hash % size + size) % size;
  }
  __syncthreads();
  for (int i = 0; threadIdx.x == 0 && i < p.kept; ++i)
    state[i] = token(sequence.confirmed_rows() - p.kept + i);
}

}  // namespace sluice::cuda
