#include "graph/split_points.h"

#include <algorithm>
#include <climits>
#include <map>
#include <numeric>

#include "graph/column_slice.h"
#include "graph/op_info.h"

namespace sluice {
namespace {

// The multiples of columns at which a value inside an attention block or an MLP can be split.
struct Granularity {
  int group = 1;  // a whole GQA group, so that nothing is computed twice
  int head = 1;   // one query head, if KV heads may be replicated
  std::optional<int> cache;
};

Granularity common(const Granularity& a, const Granularity& b) {
  return {std::lcm(a.group, b.group), std::lcm(a.head, b.head), a.cache ? a.cache : b.cache};
}

int units_in(int width, int unit) { return (width + unit - 1) / unit; }

const op::Attention* attention_of(const Op& op) {
  if (const auto* masked = std::get_if<op::MaskedAttention>(&op)) return &masked->attention;
  if (const auto* sparse = std::get_if<op::SparseAttention>(&op)) return &sparse->attention;
  return std::get_if<op::Attention>(&op);
}

class SplitPlanner {
 public:
  SplitPlanner(const Graph& graph, int rank, int ranks, const ShardOptions& options)
      : graph_(graph), rank_(rank), ranks_(ranks), options_(options) {}

  std::vector<std::optional<ColumnRange>> run() && {
    for (const Node& node : graph_.nodes()) {
      splits_.push_back(split_of(node));
      if (std::holds_alternative<op::Embed>(node.op) && hidden_size_ == INT_MAX) hidden_size_ = node.width;
      granularities_.push_back(!splits_.back()                             ? granularity_of(node)
                               : std::holds_alternative<op::Norm>(node.op) ? std::optional(Granularity())
                                                                           : std::nullopt);
    }
    return std::move(splits_);
  }

 private:
  std::optional<ColumnRange> split_of(const Node& node) {
    if (const auto* moe = std::get_if<op::Experts>(&node.op)) {
      if (!options_.has_whole_experts(*moe, ranks_)) return split(*moe->experts.front().down.weight, {});
      const int count = static_cast<int>(moe->experts.size());
      return shard_range(count, 1, rank_, ranks_, turns_[count]++);
    }
    if (const auto* embed = std::get_if<op::Embed>(&node.op)) {
      if (!options_.vocab_parallel || embed->by_position || embed->table->rows() < ranks_)
        return std::nullopt;
      return output_shard(embed->table->rows(), rank_, ranks_);
    }
    if (const auto* norm = std::get_if<op::Norm>(&node.op)) return gathered_columns(*norm, node.inputs[0]);
    const auto* linear = std::get_if<op::Linear>(&node.op);
    if (linear == nullptr || !granularities_[node.inputs[0].node]) return std::nullopt;
    // The second half of a low-rank projection is column-parallel, which needs no all-reduce.
    if (std::holds_alternative<op::Linear>(graph_.nodes()[node.inputs[0].node].op) &&
        node.width > node.inputs[0].width)
      return std::nullopt;
    return split(*linear->projection.weight, *granularities_[node.inputs[0].node]);
  }

  // A norm over all heads, as OLMo's of its queries or Mamba-2's with one group, would have every rank
  // compute all of its input. That is cheaper than gathering it only for a narrow latent.
  std::optional<ColumnRange> gathered_columns(const op::Norm& norm, const Value& input) const {
    constexpr int kUnit = 16;
    const std::optional<Granularity>& granularity = granularities_[input.node];
    if (!granularity || norm.width != input.width || input.width < hidden_size_ / 2) return std::nullopt;
    for (const int run : {granularity->group, granularity->head}) {
      const int unit = std::lcm(run, kUnit);
      if (units_in(input.width, unit) >= ranks_)
        return shard_range(input.width, unit, rank_, ranks_, granularity->cache.value_or(0));
    }
    return std::nullopt;
  }

  // Ranks take turns at the larger shard, but layers that read one cache must agree on its heads.
  std::optional<ColumnRange> split(const Matrix& weight, const Granularity& granularity) {
    for (const int run : {granularity.group, granularity.head}) {
      const int unit = std::lcm(run, column_alignment(weight));
      if (units_in(weight.columns(), unit) < ranks_) continue;
      return shard_range(weight.columns(), unit, rank_, ranks_,
                         granularity.cache ? *granularity.cache : turns_[weight.columns()]++);
    }
    return std::nullopt;
  }

  // Nothing for a value on the residual stream, which is replicated.
  std::optional<Granularity> granularity_of(const Node& node) const {
    if (std::holds_alternative<op::Linear>(node.op)) return Granularity();
    if (const op::Attention* op = attention_of(node.op)) {
      const KvCache& cache = graph_.caches()[op->cache];
      return Granularity{node.width / cache.heads, cache.value_dim, op->cache};
    }
    if (const auto* delta = std::get_if<op::GatedDelta>(&node.op))
      return Granularity{node.width / delta->key_heads, delta->value_dim};
    if (const auto* scan = std::get_if<op::SelectiveScan>(&node.op))
      return Granularity{node.width / scan->groups, scan->head_dim};
    if (node.inputs.empty() || info(node.op).sharding == OpInfo::Sharding::kReplicated) return std::nullopt;
    Granularity granularity;
    if (const auto* norm = std::get_if<op::Norm>(&node.op)) granularity = {norm->width, norm->width};
    for (const Value& input : node.inputs) {
      if (!granularities_[input.node]) return std::nullopt;
      granularity = common(granularity, *granularities_[input.node]);
    }
    if (const auto* grouped = std::get_if<op::GroupedLinear>(&node.op)) {
      const Matrix& weight = *grouped->groups.front().weight;
      for (int* run : {&granularity.group, &granularity.head})
        *run = std::lcm(*run, weight.columns()) / weight.columns() * weight.rows();
    }
    return granularity;
  }

  const Graph& graph_;
  int rank_;
  int ranks_;
  ShardOptions options_;
  int hidden_size_ = INT_MAX;  // until the first embedding
  std::vector<std::optional<ColumnRange>> splits_;
  std::vector<std::optional<Granularity>> granularities_;
  std::map<int, int> turns_;  // by the width that is split
};

}  // namespace

bool ShardOptions::has_whole_experts(const op::Experts& moe, int ranks) const {
  const Matrix& down = *moe.experts.front().down.weight;
  return std::ssize(moe.experts) >= ranks &&
         (expert_parallel || units_in(down.columns(), column_alignment(down)) < ranks);
}

ColumnRange shard_range(int width, int unit, int rank, int ranks, int turn) {
  const int units = units_in(width, unit);
  const auto start = [&](int of) {
    int before = 0;
    for (int earlier = 0; earlier < of; ++earlier) before += (units + (earlier + turn) % ranks) / ranks;
    return std::min(width, before * unit);
  };
  return {start(rank), start(rank + 1) - start(rank)};
}

ColumnRange output_shard(int width, int rank, int ranks) {
  return shard_range(width, width >= kOutputShardUnit * ranks ? kOutputShardUnit : 1, rank, ranks);
}

std::vector<std::optional<ColumnRange>> choose_split_points(const Graph& graph, int rank, int ranks,
                                                            const ShardOptions& options) {
  return SplitPlanner(graph, rank, ranks, options).run();
}

}  // namespace sluice
