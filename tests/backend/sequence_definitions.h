// The interpreter's definitions of the ops that read earlier rows.
#pragma once

#include <map>

#include "backend/row_definitions.h"

namespace sluice::test::definitions {

struct CacheEntry {
  Vector keys;
  Vector values;
};

using Cache = std::map<int, CacheEntry>;

// `bias(head, i)` is added to the score of entries[i].
template <typename Bias>
Vector attend(const op::Attention& op, const KvCache& shape, const Vector& queries,
              const std::vector<const CacheEntry*>& entries, Bias bias) {
  const int heads = static_cast<int>(queries.size()) / shape.head_dim;
  Vector out(size_t{1} * heads * shape.value_dim);
  for (int head = 0; head < heads; ++head) {
    const int kv_head = head / (heads / shape.heads);
    Vector scores = generate(static_cast<int>(entries.size()), [&](int i) {
      const double score = op.scale * dot(&queries[head * shape.head_dim],
                                          &entries[i]->keys[kv_head * shape.head_dim], shape.head_dim);
      return (op.soft_cap == 0 ? score : op.soft_cap * std::tanh(score / op.soft_cap)) + bias(head, i);
    });
    if (!op.sinks.empty()) scores.push_back(op.sinks[head]);
    scores = softmax(scores);
    for (size_t i = 0; i < entries.size(); ++i) {
      const double* value = shape.values == KvCache::Values::kInKeys
                                ? &entries[i]->keys[kv_head * shape.head_dim]
                                : &entries[i]->values[kv_head * shape.value_dim];
      for (int d = 0; d < shape.value_dim; ++d) out[head * shape.value_dim + d] += scores[i] * value[d];
    }
  }
  return out;
}

// `weights` may be null.
inline Vector choose_entries(const op::Indexer& op, const Cache& cache, int readable, const Vector& queries,
                             const Vector* weights) {
  const Vector scores = generate(std::max(0, readable - op.first_entry), [&](int entry) {
    const Vector& key = cache.at(op.first_entry + entry).keys;
    double total = 0;
    for (size_t head = 0; head * key.size() < queries.size(); ++head)
      total += (weights != nullptr ? (*weights)[head] : 1) *
               std::max(0.0, dot(&queries[head * key.size()], key.data(), static_cast<int>(key.size())));
    return total;
  });
  std::vector<int> chosen = best_of(scores, op.top_k);
  for (int& entry : chosen) entry += op.first_entry;
  std::ranges::sort(chosen);
  chosen.resize(op.top_k, -1);
  return {chosen.begin(), chosen.end()};
}

// `scores` may be null.
inline Vector compress(const op::Compress& op, const Table& x, const Table* scores, int row) {
  if ((row + 1) % op.ratio != 0) return Vector(op.width);
  const int own = row + 1 - op.ratio;
  const int first = op.overlap ? std::max(0, own - op.ratio) : own;
  return generate(op.width, [&](int i) {
    Vector values;
    Vector logits;
    for (int at = first; at <= row; ++at) {
      const int column = op.overlap && at >= own ? op.width + i : i;
      values.push_back(x[at][column]);
      logits.push_back(scores == nullptr
                           ? 0
                           : (*scores)[at][column] + op.position_bias[at % op.ratio * x[at].size() + column]);
    }
    return dot(softmax(logits).data(), values.data(), row + 1 - first);
  });
}

inline Vector ngram_embed(const op::NgramEmbed& op, const std::vector<Token>& tokens, int row) {
  int start = row;
  while (start > 0 && tokens[start - 1] != op.separator) --start;
  Vector out;
  for (int head = 0; head < std::ssize(op.head_sizes); ++head) {
    int64_t hash = 0;
    for (int back = 0; back < 2 + head / op.heads_per_ngram; ++back)
      hash ^= (row - back < start ? op.separator : tokens[row - back]) * op.multipliers[back];
    int64_t index = op.head_offsets[head] + hash % op.head_sizes[head];
    auto shard = op.shards.begin();
    for (; index >= (*shard)->rows(); ++shard) index -= (*shard)->rows();
    for (const double value : matrix_row(**shard, static_cast<int>(index))) out.push_back(value);
  }
  return out;
}

// `state` has a row of state_dim for each column of the result.
inline Vector scan_step(const op::SelectiveScan& op, const Vector& xbc, const Vector& dt, Table& state) {
  const int width = op.heads * op.head_dim;
  return generate(width, [&](int column) {
    const int head = column / op.head_dim;
    const double* b = &xbc[width + head / (op.heads / op.groups) * op.state_dim];
    const double step = std::clamp<double>(activate(Activation::kSoftplus, dt[head] + op.dt_bias[head]),
                                           op.dt_min, op.dt_max);
    for (int i = 0; i < op.state_dim; ++i)
      state[column][i] = state[column][i] * std::exp(-op.decay_rate[head] * step) + step * xbc[column] * b[i];
    return dot(state[column].data(), b + op.groups * op.state_dim, op.state_dim) +
           op.skip[head] * xbc[column];
  });
}

}  // namespace sluice::test::definitions
