// Attention over a paged cache, from ops that know only masks and rows.
#include <algorithm>

#include "backends/ggml/ops/ops.h"

namespace sluice::ggml {
namespace {

// As f16.
constexpr uint16_t kVisible = 0;
constexpr uint16_t kMasked = 0xFC00;

// Fills `mask` with a row of `blocks` blocks for each of the chunks' rows. `place` says at which of those
// blocks an entry of a chunk's block table is.
template <typename Place>
void fill_mask(std::span<const Chunk> chunks, int window, size_t blocks, void* mask, Place place) {
  auto* row = static_cast<uint16_t*>(mask);
  for (const Chunk& chunk : chunks) {
    for (int position = chunk.position; position < chunk.position + chunk.rows; ++position) {
      std::fill_n(row, blocks * kBlockTokens, kMasked);
      for (int at = window == 0 ? 0 : std::max(0, position + 1 - window); at <= position;) {
        const int count = std::min(position + 1 - at, kBlockTokens - at % kBlockTokens);
        std::fill_n(row + place(chunk, at / kBlockTokens) * kBlockTokens + at % kBlockTokens, count,
                    kVisible);
        at += count;
      }
      row += blocks * kBlockTokens;
    }
  }
}

std::span<const Chunk> chunks_of(const MicroBatch& micro_batch, const Bucket& bucket) {
  return std::span(micro_batch.chunks).subspan(bucket.first_chunk, bucket.sequences);
}

// A view of the same bytes as another type, for which ggml has no op.
ggml_tensor* retyped(ggml_context* context, ggml_tensor* x, ggml_type type, int64_t width) {
  const size_t bytes = ggml_nbytes(x);
  const size_t row_bytes = ggml_row_size(type, width);
  ggml_tensor* view = ggml_view_1d(context, x, ggml_nelements(x), 0);
  view->type = type;
  std::ranges::copy(std::array<int64_t, 4>{width, static_cast<int64_t>(bytes / row_bytes), 1, 1}, view->ne);
  std::ranges::copy(std::array{ggml_type_size(type), row_bytes, bytes, bytes}, view->nb);
  return view;
}

// A copy of the blocks of each of the bucket's sequences, padded with its last. ggml widens the rows that it
// gathers to f32 unless they are integers, and on Vulkan copies only the first 512 of those. So blocks are
// gathered as short rows of integers.
ggml_tensor* gather(StepBuilder& b, ggml_tensor* cells, int pool, int window, int bucket_index) {
  const auto block_words = static_cast<int>(cells->nb[1] * kBlockTokens / sizeof(int32_t));
  int row_words = std::min(block_words, 512);
  while (block_words % row_words != 0) --row_words;
  const int block_rows = block_words / row_words;
  const Bucket bucket = b.shape().buckets[bucket_index];
  const int blocks = b.shape().kv_access[pool].gathered[bucket_index];
  const auto list = [=](const MicroBatch& micro_batch, std::vector<int32_t>& out) {
    for (const Chunk& chunk : chunks_of(micro_batch, bucket)) {
      for (int i = 0; i < blocks; ++i) {
        const BlockId block =
            chunk.sequence
                ->block_tables[pool][std::min(chunk.first_entry(window) + i, chunk.end_entry() - 1)];
        for (int row = 0; row < block_rows; ++row) out.push_back(block * block_rows + row);
      }
    }
  };
  ggml_tensor* rows =
      b.indices({"blocks", pool, bucket_index, block_rows}, blocks * block_rows * bucket.sequences, list);
  ggml_tensor* words = ggml_get_rows(b.context, retyped(b.context, cells, GGML_TYPE_I32, row_words), rows);
  return retyped(b.context, words, cells->type, cells->ne[0]);
}

// From [heads * head_dim, rows * sequences] to [head_dim, rows, heads, sequences].
ggml_tensor* by_head(ggml_context* context, ggml_tensor* x, int head_dim, int64_t sequences) {
  x = ggml_reshape_4d(context, x, head_dim, x->ne[0] / head_dim, x->ne[1] / sequences, sequences);
  return ggml_permute(context, x, 0, 2, 1, 3);
}

// The first three are [heads * head_dim, rows]. The mask is [keys, queries, 1, sequences].
struct Operands {
  ggml_tensor* queries;
  ggml_tensor* keys;
  ggml_tensor* values;
  ggml_tensor* mask;
  ggml_tensor* sinks;  // may be null
  int head_dim;
  float scale;
};

ggml_tensor* flash_attention(ggml_context* context, const Operands& in) {
  const auto heads = [&](ggml_tensor* x) { return by_head(context, x, in.head_dim, in.mask->ne[3]); };
  ggml_tensor* mixed = ggml_flash_attn_ext(context, heads(in.queries), heads(in.keys), heads(in.values),
                                           in.mask, in.scale, 0, 0);
  ggml_flash_attn_ext_add_sinks(mixed, in.sinks);
  accumulate_in_f32(mixed);
  return mixed;
}

ggml_tensor* plain_attention(ggml_context* context, const Operands& in) {
  const auto heads = [&](ggml_tensor* x) {
    if (x->type != GGML_TYPE_F32) x = ggml_cast(context, x, GGML_TYPE_F32);
    return by_head(context, x, in.head_dim, in.mask->ne[3]);
  };
  const auto dense = [&](ggml_tensor* x) { return ggml_cont(context, x); };
  ggml_tensor* scores = ggml_mul_mat(context, dense(heads(in.keys)), dense(heads(in.queries)));
  scores = ggml_soft_max_ext(context, scores, in.mask, in.scale, 0);
  ggml_soft_max_add_sinks(scores, in.sinks);
  ggml_tensor* mixed = ggml_mul_mat(context, dense(ggml_transpose(context, heads(in.values))), scores);
  return dense(ggml_permute(context, mixed, 0, 2, 1, 3));
}

}  // namespace

bool has_flash_attention(const Model& model, int node) {
  if (model.options.precision.float32) return false;
  const Node& attention = model.graph.nodes()[node];
  const auto& op = std::get<op::Attention>(attention.op);
  const ggml_tensor* pool = model.cache.kv(op.cache).keys;
  const int head_dim = model.graph.caches()[op.cache].head_dim;
  constexpr int kKeys = kBlockMultiple * kBlockTokens;
  const Owned<ggml_context> context = new_context(16);
  const auto tensor = [&](ggml_type type, int64_t width, int64_t rows) {
    return ggml_new_tensor_4d(context.get(), type, width, rows, 1, 1);
  };
  ggml_tensor* keys = tensor(pool->type, pool->ne[0], kKeys);
  ggml_tensor* sinks = op.sinks.empty() ? nullptr : tensor(GGML_TYPE_F32, std::ssize(op.sinks), 1);
  return model.placement.devices[model.placement.of_node[node]].supports(
      flash_attention(context.get(), {tensor(GGML_TYPE_F32, attention.width, 1), keys, keys,
                                      tensor(GGML_TYPE_F16, kKeys, 1), sinks, head_dim, op.scale}));
}

void kv_write(StepBuilder& b, const op::KvWrite& op, ggml_tensor* keys, ggml_tensor* values) {
  const CacheStore::Kv& kv = b.model.cache.kv(op.cache);
  ggml_tensor* cells =
      b.indices({"cells", kv.pool}, b.shape().rows, [&kv](const MicroBatch& micro_batch, auto& out) {
        for (const Chunk& chunk : micro_batch.chunks) {
          for (int at = chunk.position; at < chunk.position + chunk.rows; ++at)
            out.push_back(chunk.sequence->block_tables[kv.pool][at / kBlockTokens] * kBlockTokens +
                          at % kBlockTokens);
        }
      });
  // Other sequences multiply these cells by zero, so a NaN here would spread to them.
  b.add(ggml_set_rows(b.context, kv.keys, finite(b, keys), cells));
  b.add(ggml_set_rows(b.context, kv.values, finite(b, values), cells));
}

ggml_tensor* paged_attention(StepBuilder& b, const op::Attention& op, ggml_tensor* queries) {
  const CacheStore::Kv& kv = b.model.cache.kv(op.cache);
  const int pool = kv.pool;
  const int window = b.model.graph.caches()[op.cache].window;
  const KvAccess& access = b.shape().kv_access[pool];
  const auto mix = [&, is_flash = has_flash_attention(b.model, b.node)](ggml_tensor* rows, ggml_tensor* mask,
                                                                        const auto& cells_of) {
    const Operands operands{rows,
                            cells_of(kv.keys),
                            cells_of(kv.values),
                            mask,
                            op.sinks.empty() ? nullptr : b.floats(0, op.sinks),
                            b.model.graph.caches()[op.cache].head_dim,
                            op.scale};
    return b.reshape((is_flash ? flash_attention : plain_attention)(b.context, operands), rows->ne[0],
                     rows->ne[1]);
  };

  if (access.in_place()) {
    const int64_t cells = int64_t{access.blocks} * kBlockTokens;
    ggml_tensor* mask = b.input(
        {"mask", pool}, GGML_TYPE_F16, {cells, b.shape().rows, 1, 1},
        [=](const StepInput&, const MicroBatch& micro_batch, void* out) {
          fill_mask(micro_batch.chunks, window, access.blocks, out, [&](const Chunk& chunk, int entry) {
            return chunk.sequence->block_tables[pool][entry] - access.first_block;
          });
        });
    return mix(queries, mask, [&](ggml_tensor* all) {
      return ggml_view_2d(b.context, all, all->ne[0], cells, all->nb[1],
                          all->nb[1] * kBlockTokens * access.first_block);
    });
  }

  return b.by_bucket([&](int index, const Bucket& bucket) {
    const int blocks = access.gathered[index];
    ggml_tensor* mask = b.input(
        {"mask", pool, index}, GGML_TYPE_F16, {blocks * kBlockTokens, bucket.rows, 1, bucket.sequences},
        [=](const StepInput&, const MicroBatch& micro_batch, void* out) {
          fill_mask(chunks_of(micro_batch, bucket), window, blocks, out,
                    [&](const Chunk& chunk, int entry) { return entry - chunk.first_entry(window); });
        });
    return mix(b.rows_of(queries, bucket.first_row, bucket.sequences * bucket.rows), mask,
               [&](ggml_tensor* all) { return gather(b, all, pool, window, index); });
  });
}

}  // namespace sluice::ggml
