// The ops that carry state from one token to the next.
#include <cmath>
#include <string>

#include "backends/ggml/ops/ops.h"

namespace sluice::ggml {
namespace {

// The rows of a state tensor that `count` chunks from `first` start from, or else end in.
ggml_tensor* state_rows(StepBuilder& b, int first, int count, int rows_each, bool is_start) {
  const StateSlot zero_slot = b.model.cache.zero_slot();
  return b.indices({is_start ? "old state" : "new state", first, count, rows_each}, count * rows_each,
                   [=](const MicroBatch& micro_batch, auto& out) {
                     for (const Chunk& chunk : std::span(micro_batch.chunks).subspan(first, count)) {
                       const StateSlot slot =
                           is_start && chunk.position == 0 ? zero_slot : chunk.sequence->state_slot;
                       for (int row = 0; row < rows_each; ++row) out.push_back(slot * rows_each + row);
                     }
                   });
}

// A history is the micro-batch's rows, and then `kept` rows of state for each chunk. Calls `visit` for each
// chunk, with its row count and a function from a row of the chunk, which is negative for its state, to a row
// of the history.
template <typename Visit>
void visit_history(const MicroBatch& micro_batch, int kept, Visit visit) {
  int first_row = 0;
  int end_of_state = micro_batch.shape.rows;
  for (const Chunk& chunk : micro_batch.chunks) {
    end_of_state += kept;
    visit(chunk.rows, [&](int row) { return row + (row < 0 ? end_of_state : first_row); });
    first_row += chunk.rows;
  }
}

}  // namespace

// ggml's own convolution wants sequences of one length, and on CUDA a multiple of 128 channels. Gathering
// each row's taps needs neither.
ggml_tensor* causal_conv(StepBuilder& b, const op::CausalConv& op, ggml_tensor* x) {
  const int taps = op.taps;
  const int kept = taps - 1;
  const int64_t channels = x->ne[0];
  const int chunks = b.shape().buckets.back().first_chunk + b.shape().buckets.back().sequences;
  ggml_tensor* state = b.model.cache.state(b.node);
  ggml_tensor* history =
      ggml_concat(b.context, x, ggml_get_rows(b.context, state, state_rows(b, 0, chunks, kept, true)), 1);

  ggml_tensor* last_rows =
      b.indices({"last rows", taps}, chunks * kept, [=](const MicroBatch& micro_batch, auto& out) {
        visit_history(micro_batch, kept, [&](int rows, const auto& place) {
          for (int row = rows - kept; row < rows; ++row) out.push_back(place(row));
        });
      });
  b.add(ggml_set_rows(b.context, state, ggml_get_rows(b.context, history, last_rows),
                      state_rows(b, 0, chunks, kept, false)));

  ggml_tensor* tap_rows =
      b.indices({"tap rows", taps}, x->ne[1] * taps, [=](const MicroBatch& micro_batch, auto& out) {
        visit_history(micro_batch, kept, [&](int rows, const auto& place) {
          for (int i = 0; i < rows * taps; ++i) out.push_back(place(i / taps + i % taps - kept));
        });
      });
  ggml_tensor* filters = b.model.weights.floats({b.node, 0}, [&] {
    std::vector<float> by_tap(op.weight.size());
    for (int64_t i = 0; i < std::ssize(by_tap); ++i)
      by_tap[i] = op.weight[i % channels * taps + i / channels];
    return by_tap;
  });
  ggml_tensor* terms = b.reshape(ggml_get_rows(b.context, history, tap_rows), channels * taps, x->ne[1]);
  terms = b.reshape(ggml_mul(b.context, terms, filters), channels, taps, x->ne[1]);
  return ggml_silu(b.context, b.sum_slices(terms));
}

ggml_tensor* gated_delta(StepBuilder& b, const op::GatedDelta& op, ggml_tensor* qkv, ggml_tensor* decay,
                         ggml_tensor* beta) {
  if (op.key_dim != op.value_dim) {
    throw Unsupported("ggml's gated delta rule needs keys and values of one size, and this model's are " +
                      std::to_string(op.key_dim) + " and " + std::to_string(op.value_dim));
  }
  ggml_context* context = b.context;
  const int dim = op.key_dim;
  const int heads = op.value_heads;
  const int64_t width = int64_t{heads} * dim;
  const int64_t key_width = int64_t{op.key_heads} * dim;
  const int64_t rows = qkv->ne[1];

  // ggml maps value heads to key heads round-robin, so each gets a copy of its own key head.
  const auto unit_heads = [&](int64_t first) {
    ggml_tensor* x = b.reshape(b.columns_of(qkv, first, key_width), dim, op.key_heads, rows);
    x = ggml_scale(context, ggml_rms_norm(context, x, 1e-6F / dim), 1 / std::sqrt(static_cast<float>(dim)));
    if (heads != op.key_heads) {
      x = ggml_repeat_4d(context, b.reshape(x, dim, 1, op.key_heads, rows), dim, heads / op.key_heads,
                         op.key_heads, rows);
    }
    return b.reshape(x, width, rows);
  };
  ggml_tensor* queries = unit_heads(0);
  ggml_tensor* keys = unit_heads(key_width);
  ggml_tensor* values = b.columns_of(qkv, 2 * key_width, width);
  ggml_tensor* rates = b.model.weights.floats({b.node, 0}, [&] {
    std::vector<float> negated = op.decay_rate;
    for (float& rate : negated) rate = -rate;
    return negated;
  });
  decay = ggml_mul(context, ggml_softplus(context, ggml_add(context, decay, b.floats(1, op.dt_bias))), rates);
  beta = ggml_sigmoid(context, beta);

  ggml_tensor* state = b.model.cache.state(b.node);
  return b.by_bucket([&](int /*index*/, const Bucket& bucket) {
    const int64_t bucket_rows = int64_t{bucket.sequences} * bucket.rows;
    const auto part = [&](ggml_tensor* x) {
      return b.reshape(b.rows_of(x, bucket.first_row, bucket_rows), x->ne[0] / heads, heads, bucket.rows,
                       bucket.sequences);
    };
    ggml_tensor* before =
        ggml_get_rows(context, state, state_rows(b, bucket.first_chunk, bucket.sequences, 1, true));
    ggml_tensor* result =
        gated_delta_net(context, part(queries), part(keys), part(values), part(decay), part(beta), before);
    ggml_tensor* after = ggml_view_2d(context, result, state->ne[0], bucket.sequences, state->nb[1],
                                      bucket_rows * result->nb[1]);
    b.add(
        ggml_set_rows(context, state, after, state_rows(b, bucket.first_chunk, bucket.sequences, 1, false)));
    return b.rows_of(result, 0, bucket_rows);
  });
}

}  // namespace sluice::ggml
