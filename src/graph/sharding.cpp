// A row-parallel node needs only some columns of its input. That need is propagated backwards, and each node
// keeps only the columns, heads and weights that serve it. This is what makes the projections before it
// column-parallel.
#include "graph/sharding.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "graph/column_slice.h"
#include "graph/extensions.h"
#include "graph/indices.h"
#include "graph/op_info.h"

namespace sluice {
namespace {

using namespace sharding;

// Puts a rank's columns at their place in `width`, so that an all-reduce gathers all ranks'.
Value among_zeros(Graph& graph, Value own, ColumnRange place, int width) {
  op::Columns spread{std::vector<int>(width)};
  op::Affine mask{std::vector<float>(width)};
  std::iota(&spread.indices[place.first], &spread.indices[place.first] + place.count, 0);
  std::fill_n(&mask.weight[place.first], place.count, 1.0F);
  return graph.add(std::move(mask), {graph.add(std::move(spread), {own})});
}

// What a node becomes on this rank.
struct NodeShard {
  Op op;
  std::vector<Indices> inputs;  // the columns that it reads of each
  Indices columns;              // that it gives
};

class Sharding {
 public:
  Sharding(const Graph& graph, int rank, int ranks, const ShardOptions& options)
      : graph_(graph),
        rank_(rank),
        ranks_(ranks),
        options_(options),
        output_(indices_of(output_shard(graph.nodes().back().width, rank, ranks))),
        splits_(choose_split_points(graph, rank, ranks, options)),
        shards_(graph.nodes().size()),
        cache_heads_(graph.caches().size()) {}

  Shard run(const op::AllReduce& all_reduce) && {
    if (graph_.draft_head() != nullptr) return run_with_draft_head(all_reduce);
    settle();
    return build(all_reduce);
  }

  // The rules of the ops whose sharding is kCustom.

  NodeShard operator()(const op::Embed& op) {
    if (!split()) return replicated(op);
    return replicated(op::Embed{column_parallel({op.table}, indices_of(*split())).weight, false,
                                split()->first, op.table->rows()});
  }

  NodeShard operator()(const op::Linear& op) {
    if (!split())
      return {
          op::Linear{column_parallel(op.projection, wanted_), op.keep_precision}, {all(width(0))}, wanted_};
    return {op::Linear{row_parallel(op.projection), op.keep_precision},
            {indices_of(*split())},
            all(node().width)};
  }

  NodeShard operator()(const op::GroupedLinear& op) const {
    const Matrix& weight = *op.groups.front().weight;
    const Indices groups = groups_touched(wanted_, weight.rows());
    op::GroupedLinear sharded;
    for (const int group : groups) sharded.groups.push_back(op.groups[group]);
    return {std::move(sharded), {members(groups, weight.columns())}, members(groups, weight.rows())};
  }

  NodeShard operator()(const op::Concat& op) const {
    if (op.groups > 1) {
      const Indices groups = groups_touched(wanted_, node().width / op.groups);
      NodeShard shard{
          op::Concat{static_cast<int>(groups.size())}, {}, members(groups, node().width / op.groups)};
      for (const Value& input : node().inputs)
        shard.inputs.push_back(members(groups, input.width / op.groups));
      return shard;
    }
    NodeShard shard{op};
    for (int first = 0; const Value& input : node().inputs) {
      Indices read;
      for (const int column : wanted_) {
        if (column >= first && column < first + input.width) read.push_back(column - first);
      }
      if (read.empty()) read = {0};  // a value cannot have no columns
      for (const int column : read) shard.columns.push_back(first + column);
      shard.inputs.push_back(std::move(read));
      first += input.width;
    }
    return shard;
  }

  NodeShard operator()(const op::Experts& op) {
    if (!split()) return replicated(op);
    op::Experts sharded{.gating = op.gating, .weight_on_input = op.weight_on_input};
    if (options_.has_whole_experts(op, ranks_)) {
      sharded.first_expert = split()->first;
      sharded.total_experts = static_cast<int>(op.experts.size());
      std::copy_n(op.experts.begin() + split()->first, split()->count, std::back_inserter(sharded.experts));
      return replicated(std::move(sharded));
    }
    const Indices inner = indices_of(*split());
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
    if (split()) return {op, {indices_of(*split())}, all(node().width)};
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
    NodeShard shard{op, {members(heads, cache.head_dim), members(heads, cache.value_dim)}};
    shard.inputs.resize(node().inputs.size());
    return shard;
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

  NodeShard operator()(op::MaskedAttention op) {
    NodeShard shard = (*this)(op.attention);
    const int value_dim = graph_.caches()[op.attention.cache].value_dim;
    const int biases = static_cast<int>(op.position_bias.size()) / (node().width / value_dim);
    op.position_bias = picked(op.position_bias, members(groups_touched(shard.columns, value_dim), biases));
    op.attention = std::get<op::Attention>(shard.op);
    shard.op = std::move(op);
    return shard;
  }

  // Its two caches must have the same heads.
  NodeShard operator()(op::SparseAttention op) {
    Indices& own = cache_heads_[op.attention.cache];
    Indices& window = cache_heads_[op.window_cache.value_or(op.attention.cache)];
    own = union_of(own, window);
    NodeShard shard = (*this)(op.attention);
    window = own;
    if (node().inputs.size() > 1) shard.inputs.push_back(all(width(1)));
    op.attention = std::get<op::Attention>(shard.op);
    shard.op = std::move(op);
    return shard;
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
    const Indices decays = members(heads, op.channel_decay ? op.key_dim : 1);
    return {op::GatedDelta{static_cast<int>(key_heads.size()), static_cast<int>(heads.size()), op.key_dim,
                           op.value_dim, picked(op.decay_rate, heads), picked(op.dt_bias, decays),
                           op.channel_decay},
            {qkv, decays, heads},
            members(heads, op.value_dim)};
  }

  NodeShard operator()(const op::SelectiveScan& op) const {
    Indices heads = groups_touched(wanted_, op.head_dim);
    const Indices groups = groups_touched(heads, op.heads / op.groups);
    heads = with_equal_gqa_groups(heads, groups, op.heads / op.groups);
    const Indices x = members(heads, op.head_dim);
    const Indices bc = union_of(members(groups, op.state_dim, node().width),
                                members(groups, op.state_dim, node().width + op.groups * op.state_dim));
    return {op::SelectiveScan{static_cast<int>(heads.size()), op.head_dim, static_cast<int>(groups.size()),
                              op.state_dim, picked(op.decay_rate, heads), picked(op.dt_bias, heads),
                              picked(op.skip, heads), op.dt_min, op.dt_max},
            {union_of(x, bc), heads},
            x};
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
    throw CannotShard("this model's " + std::string(about.name) + " op cannot be divided among ranks");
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

  // A table and the lm_head that is tied to it get one matrix, so that a backend can store it once.
  Projection column_parallel(const Projection& projection, const Indices& rows) {
    if (!projection.weight || std::ssize(rows) == projection.weight->rows()) return projection;
    if (rows != output_) return {select_rows(projection.weight, rows), picked(projection.bias, rows)};
    MatrixPtr& shard = vocabulary_shards_[projection.weight.get()];
    if (!shard) shard = select_rows(projection.weight, rows);
    return {shard, picked(projection.bias, rows)};
  }

  // The ranks' results are summed, so only one may add the bias.
  Projection row_parallel(const Projection& projection) const {
    return {slice_columns(projection.weight, split()->first, split()->count),
            rank_ == 0 ? projection.bias : std::vector<float>()};
  }

  // A layer may add a head to a cache whose later readers have been planned without it.
  void settle() {
    std::vector<Indices> before;
    do {
      before = cache_heads_;
      plan();
    } while (before != cache_heads_);
  }

  // The two graphs must hold the same heads of each cache. The draft head chooses those of its own, and is
  // left out if it needs more of the target's.
  Shard run_with_draft_head(const op::AllReduce& all_reduce) {
    Sharding head(*graph_.draft_head(), rank_, ranks_, options_);
    head.settle();
    for (const Node& node : head.graph_.nodes()) {
      if (const auto* write = std::get_if<op::KvWrite>(&node.op))
        cache_heads_[write->cache] = head.cache_heads_[write->cache];
    }
    settle();
    head.cache_heads_ = cache_heads_;
    head.vocabulary_shards_ = vocabulary_shards_;
    head.settle();
    Shard shard = build(all_reduce);
    if (head.cache_heads_ == cache_heads_) shard.graph.set_draft_head(head.build(all_reduce).graph);
    return shard;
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

  Shard build(const op::AllReduce& all_reduce) {
    Graph built;
    std::vector<int> origins;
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
      const bool gathers = split() && std::holds_alternative<op::Norm>(shard.op);
      if (gathers) inputs = {built.add(all_reduce, {among_zeros(built, inputs[0], *split(), node().width)})};
      const Value value = built.add(std::move(shard.op), std::move(inputs));
      values.push_back(split() && !gathers ? built.add(all_reduce, {value}) : value);
      origins.resize(built.nodes().size(), static_cast<int>(index_));
    }
    for (const auto& [name, value] : graph_.outputs()) built.add_output(name, values[value.node]);
    narrowed(shards_.size() - 1, output_);
    origins.resize(built.nodes().size(), origins.back());
    return {std::move(built), std::move(origins)};
  }

  const Graph& graph_;
  int rank_;
  int ranks_;
  ShardOptions options_;
  Indices output_;
  std::vector<std::optional<ColumnRange>> splits_;
  std::vector<NodeShard> shards_;
  std::vector<Indices> cache_heads_;
  std::map<const Matrix*, MatrixPtr> vocabulary_shards_;
  size_t index_ = 0;  // of the current node
  Indices wanted_;    // its columns that later nodes read
};

}  // namespace

Shard shard_graph(const Graph& graph, int rank, int ranks, const op::AllReduce& all_reduce,
                  const ShardOptions& options) {
  if (const int width = graph.nodes().back().width; width < ranks) {
    throw CannotShard("a model with " + std::to_string(width) + " outputs cannot be divided among " +
                      std::to_string(ranks) + " ranks");
  }
  if (graph.encoder_nodes() > 0) throw CannotShard("an encoder-decoder model cannot be divided among ranks");
  using enum Extension;
  if (const auto refusal = require_extensions(
          graph,
          {kActivation, kClampedGating, kGateRuns, kRopeLayout, kValueDim, kChunkedAttention, kLatentCache,
           kSoftCap, kAttentionRadius, kPositionBias, kConvOptions, kChannelDecay, kRouterScoring,
           kHashRouting, kUngatedExperts, kWeightOnInput},
          "tensor parallelism"))
    throw CannotShard(*refusal);
  return Sharding(graph, rank, ranks, options).run(all_reduce);
}

std::vector<int64_t> layer_weight_counts(const Graph& graph) {
  std::vector<int64_t> counts(graph.nodes().size());
  std::optional<size_t> lm_head;
  for (size_t index = 0; index < counts.size(); ++index) {
    const Op& op = graph.nodes()[index].op;
    if (std::holds_alternative<op::Linear>(op)) lm_head = index;
    for (const Projection* projection : projections_of(op))
      counts[index] += int64_t{projection->weight->rows()} * projection->weight->columns();
  }
  if (lm_head) counts[*lm_head] = 0;
  return counts;
}

int64_t layer_weight_count(const Graph& graph) {
  const std::vector<int64_t> counts = layer_weight_counts(graph);
  return std::accumulate(counts.begin(), counts.end(), int64_t{0});
}

}  // namespace sluice
