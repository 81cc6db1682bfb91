// A row-parallel node needs only some columns of its input. That need is propagated backwards, and each node
// keeps only the columns, heads and weights that serve it. This is what makes the projections before it
// column-parallel.
#include "graph/sharding.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "graph/column_slice.h"
#include "graph/extensions.h"
#include "graph/op_info.h"

namespace sluice {
namespace {

// Of columns or heads, in the unsharded graph's numbering. Ascending.
using Indices = std::vector<int>;

Indices indices_of(ColumnRange range) {
  Indices indices(range.count);
  std::iota(indices.begin(), indices.end(), range.first);
  return indices;
}

Indices all(int count) { return indices_of({0, count}); }

Indices union_of(const Indices& a, const Indices& b) {
  Indices both;
  std::ranges::set_union(a, b, std::back_inserter(both));
  return both;
}

// The groups of `length` consecutive indices that hold any of them.
Indices groups_touched(Indices indices, int length) {
  for (int& index : indices) index /= length;
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
  return indices;
}

Indices members(const Indices& groups, int length, int offset = 0) {
  Indices indices;
  for (const int group : groups) {
    for (int i = 0; i < length; ++i) indices.push_back(offset + group * length + i);
  }
  return indices;
}

std::vector<int> indices_in(const Indices& held, std::vector<int> indices) {
  for (int& index : indices) index = static_cast<int>(std::ranges::lower_bound(held, index) - held.begin());
  return indices;
}

std::vector<float> picked(const std::vector<float>& values, const Indices& indices) {
  std::vector<float> result;
  if (values.empty()) return result;
  for (const int index : indices) result.push_back(values[index]);
  return result;
}

// GQA needs equally many query heads on each KV head. If `heads` are not so, this takes all the query heads
// of each.
Indices with_equal_gqa_groups(const Indices& heads, const Indices& key_heads, int queries_per_kv) {
  const auto is_even = [&](int key) {
    return std::ranges::count(heads, key, [&](int head) { return head / queries_per_kv; }) *
               key_heads.size() ==
           heads.size();
  };
  return std::ranges::all_of(key_heads, is_even) ? heads : members(key_heads, queries_per_kv);
}

Projection column_parallel(const Projection& projection, const Indices& rows) {
  if (!projection.weight || std::ssize(rows) == projection.weight->rows()) return projection;
  return {select_rows(projection.weight, rows), picked(projection.bias, rows)};
}

// What a node becomes on this rank.
struct NodeShard {
  Op op;
  std::vector<Indices> inputs;  // the columns that it reads of each
  Indices columns;              // that it gives
};

class Sharding {
 public:
  Sharding(const Graph& graph, int rank, int ranks)
      : graph_(graph),
        rank_(rank),
        output_(indices_of(output_shard(graph.nodes().back().width, rank, ranks))),
        splits_(choose_split_points(graph, rank, ranks)),
        shards_(graph.nodes().size()),
        cache_heads_(graph.caches().size()) {}

  Graph run(const op::AllReduce& all_reduce) && {
    // A layer may add a head to a cache whose later readers have been planned without it.
    std::vector<Indices> before;
    do {
      before = cache_heads_;
      plan();
    } while (before != cache_heads_);
    return build(all_reduce);
  }

  // The rules of the ops whose sharding is kCustom.

  NodeShard operator()(const op::Linear& op) const {
    if (!split())
      return {
          op::Linear{column_parallel(op.projection, wanted_), op.keep_precision}, {all(width(0))}, wanted_};
    return {op::Linear{row_parallel(op.projection), op.keep_precision},
            {indices_of(*split())},
            all(node().width)};
  }

  NodeShard operator()(const op::Experts& op) const {
    if (!split()) return replicated(op);
    const Indices inner = indices_of(*split());
    op::Experts sharded{.gating = op.gating, .weight_on_input = op.weight_on_input};
    for (const auto& [gate, up, down] : op.experts)
      sharded.experts.push_back(
          {column_parallel(gate, inner), column_parallel(up, inner), row_parallel(down)});
    return replicated(std::move(sharded));
  }

  NodeShard operator()(const op::Columns& op) const {
    std::vector<int> sources;
    for (const int column : wanted_) sources.push_back(op.indices[column]);
    Indices read = sources;
    std::ranges::sort(read);
    read = groups_touched(read, 1);
    return {op::Columns{indices_in(read, sources)}, {read}, wanted_};
  }

  NodeShard operator()(const op::Norm& op) const {
    const Indices columns = members(groups_touched(wanted_, op.width), op.width);
    return {op, {columns}, columns};
  }

  NodeShard operator()(const op::Rope& op) const {
    const Indices columns = members(groups_touched(wanted_, op.head_dim), op.head_dim);
    return {op, {columns, all(width(1))}, columns};
  }

  NodeShard operator()(const op::KvWrite& op) {
    const KvCache& cache = graph_.caches()[op.cache];
    Indices& heads = cache_heads_[op.cache];
    if (heads.empty()) heads = all(cache.heads);
    return {op, {members(heads, cache.head_dim), members(heads, cache.value_dim)}};
  }

  NodeShard operator()(const op::Attention& op) {
    const KvCache& cache = graph_.caches()[op.cache];
    const int queries_per_kv = node().width / cache.value_dim / cache.heads;
    Indices heads = groups_touched(wanted_, cache.value_dim);
    Indices& key_heads = cache_heads_[op.cache];
    key_heads = union_of(key_heads, groups_touched(heads, queries_per_kv));
    heads = with_equal_gqa_groups(heads, key_heads, queries_per_kv);
    op::Attention sharded = op;
    sharded.sinks = picked(op.sinks, heads);
    return {std::move(sharded), {members(heads, cache.head_dim)}, members(heads, cache.value_dim)};
  }

  NodeShard operator()(const op::CausalConv& op) const {
    return {op::CausalConv{op.taps, picked(op.weight, members(wanted_, op.taps)), picked(op.bias, wanted_),
                           op.activation, op.dilation},
            {wanted_},
            wanted_};
  }

  NodeShard operator()(const op::Affine& op) const {
    return {op::Affine{picked(op.weight, wanted_), picked(op.bias, wanted_)}, {wanted_}, wanted_};
  }

  NodeShard operator()(const op::GatedDelta& op) const {
    const int queries_per_kv = op.value_heads / op.key_heads;
    Indices heads = groups_touched(wanted_, op.value_dim);
    const Indices key_heads = groups_touched(heads, queries_per_kv);
    heads = with_equal_gqa_groups(heads, key_heads, queries_per_kv);
    const int keys_at = op.key_heads * op.key_dim;
    const Indices qkv =
        union_of(union_of(members(key_heads, op.key_dim), members(key_heads, op.key_dim, keys_at)),
                 members(heads, op.value_dim, 2 * keys_at));
    return {op::GatedDelta{static_cast<int>(key_heads.size()), static_cast<int>(heads.size()), op.key_dim,
                           op.value_dim, picked(op.decay_rate, heads), picked(op.dt_bias, heads)},
            {qkv, heads, heads},
            members(heads, op.value_dim)};
  }

  template <typename Other>
  NodeShard operator()(const Other&) const {
    throw std::logic_error("the " + std::string(info(node().op).name) + " op has no sharding rule");
  }

 private:
  NodeShard shard_node() {
    const OpInfo about = info(node().op);
    switch (about.sharding) {
      case OpInfo::Sharding::kReplicated:
        return replicated(node().op);
      case OpInfo::Sharding::kElementwise:
        return elementwise();
      case OpInfo::Sharding::kCustom:
        return std::visit(*this, node().op);
      case OpInfo::Sharding::kUnsupported:
        break;
    }
    throw std::runtime_error("this model's " + std::string(about.name) +
                             " op cannot be divided among ranks; serve it without mpirun");
  }

  // An input of width 1 is broadcast over the columns, and a narrow gate over a run of them.
  NodeShard elementwise() const {
    if (width(0) != 1 && width(0) != node().width) {
      const int run = node().width / width(0);
      const Indices gates = groups_touched(wanted_, run);
      return {node().op, {gates, members(gates, run)}, members(gates, run)};
    }
    NodeShard shard{node().op, {}, wanted_};
    for (const Value& input : node().inputs) shard.inputs.push_back(input.width == 1 ? all(1) : wanted_);
    return shard;
  }

  const Node& node() const { return graph_.nodes()[index_]; }
  int width(int input) const { return node().inputs[input].width; }
  const std::optional<ColumnRange>& split() const { return splits_[index_]; }

  NodeShard replicated(Op op) const {
    NodeShard shard{std::move(op), {}, all(node().width)};
    for (const Value& input : node().inputs) shard.inputs.push_back(all(input.width));
    return shard;
  }

  // The ranks' results are summed, so only one may add the bias.
  Projection row_parallel(const Projection& projection) const {
    return {slice_columns(projection.weight, split()->first, split()->count),
            rank_ == 0 ? projection.bias : std::vector<float>()};
  }

  void plan() {
    std::vector<Indices> wanted(shards_.size());
    wanted.back() = output_;
    for (const auto& [name, value] : graph_.outputs()) wanted[value.node] = all(value.width);
    for (index_ = shards_.size(); index_-- > 0;) {
      wanted_ = wanted[index_].empty() ? all(node().width) : std::move(wanted[index_]);
      const NodeShard& shard = shards_[index_] = shard_node();
      for (size_t input = 0; input < shard.inputs.size(); ++input) {
        Indices& columns = wanted[node().inputs[input].node];
        columns = union_of(columns, shard.inputs[input]);
      }
    }
  }

  Graph build(const op::AllReduce& all_reduce) {
    Graph built;
    for (size_t index = 0; index < cache_heads_.size(); ++index) {
      KvCache cache = graph_.caches()[index];
      if (!cache_heads_[index].empty()) cache.heads = static_cast<int>(cache_heads_[index].size());
      built.add_cache(cache);
    }
    std::vector<Value> values;
    const auto narrowed = [&](size_t source, const Indices& columns) {
      const Indices& held = shards_[source].columns;
      return held == columns ? values[source]
                             : built.add(op::Columns{indices_in(held, columns)}, {values[source]});
    };
    for (index_ = 0; index_ < shards_.size(); ++index_) {
      NodeShard& shard = shards_[index_];
      std::vector<Value> inputs;
      inputs.reserve(shard.inputs.size());
      for (size_t input = 0; input < shard.inputs.size(); ++input)
        inputs.push_back(narrowed(node().inputs[input].node, shard.inputs[input]));
      const Value value = built.add(std::move(shard.op), std::move(inputs));
      values.push_back(split() ? built.add(all_reduce, {value}) : value);
    }
    for (const auto& [name, value] : graph_.outputs()) built.add_output(name, values[value.node]);
    narrowed(shards_.size() - 1, output_);
    return built;
  }

  const Graph& graph_;
  int rank_;
  Indices output_;
  std::vector<std::optional<ColumnRange>> splits_;
  std::vector<NodeShard> shards_;
  std::vector<Indices> cache_heads_;
  size_t index_ = 0;  // of the current node
  Indices wanted_;    // its columns that later nodes read
};

}  // namespace

Graph shard_graph(const Graph& graph, int rank, int ranks, const op::AllReduce& all_reduce) {
  if (const int width = graph.nodes().back().width; width < ranks) {
    throw std::runtime_error("a model with " + std::to_string(width) + " outputs cannot be divided among " +
                             std::to_string(ranks) + " ranks; serve it without mpirun");
  }
  using enum Extension;
  if (const auto refusal = require_extensions(
          graph,
          {kActivation, kClampedGating, kGateRuns, kRopeLayout, kValueDim, kChunkedAttention, kSoftCap,
           kConvOptions, kRouterScoring, kHashRouting, kUngatedExperts, kWeightOnInput},
          "tensor parallelism"))
    throw std::runtime_error(*refusal + "; serve it without mpirun");
  return Sharding(graph, rank, ranks).run(all_reduce);
}

int64_t layer_weight_count(const Graph& graph) {
  const auto size = [](const Projection& projection) {
    return int64_t{projection.weight->rows()} * projection.weight->columns();
  };
  int64_t count = 0;
  int64_t last = 0;
  for (const Node& node : graph.nodes()) {
    if (const auto* linear = std::get_if<op::Linear>(&node.op)) {
      count += std::exchange(last, size(linear->projection));
    } else {
      for (const Projection* projection : projections_of(node.op)) count += size(*projection);
    }
  }
  return count;
}

}  // namespace sluice
