// A cut node needs only some columns of its input. That need is passed back through the graph, and each node
// keeps only the columns, heads and weights that serve it.
#include "distributed/mpi/sharding.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

#include "distributed/mpi/column_slice.h"
#include "graph/op_name.h"

namespace sluice::mpi {
namespace {

// Of columns or heads, in the whole graph's numbering. Ascending.
using Indices = std::vector<int>;

Indices indices_of(Range range) {
  Indices indices(range.count);
  std::iota(indices.begin(), indices.end(), range.first);
  return indices;
}

Indices all(int count) { return indices_of({0, count}); }

Indices joined(const Indices& a, const Indices& b) {
  Indices both;
  std::ranges::set_union(a, b, std::back_inserter(both));
  return both;
}

// The runs of `length` that hold any of them.
Indices runs_touched(Indices indices, int length) {
  for (int& index : indices) index /= length;
  indices.erase(std::unique(indices.begin(), indices.end()), indices.end());
  return indices;
}

Indices members(const Indices& runs, int length, int offset = 0) {
  Indices indices;
  for (const int run : runs) {
    for (int i = 0; i < length; ++i) indices.push_back(offset + run * length + i);
  }
  return indices;
}

std::vector<int> places_in(const Indices& held, std::vector<int> indices) {
  for (int& index : indices) index = static_cast<int>(std::ranges::lower_bound(held, index) - held.begin());
  return indices;
}

std::vector<float> picked(const std::vector<float>& values, const Indices& indices) {
  std::vector<float> result;
  if (values.empty()) return result;
  for (const int index : indices) result.push_back(values[index]);
  return result;
}

// The ops want equally many heads on each key head. If `heads` are not so, this takes all `sharing` of each.
Indices evened(const Indices& heads, const Indices& key_heads, int sharing) {
  const auto is_even = [&](int key) {
    return std::ranges::count(heads, key, [&](int head) { return head / sharing; }) * key_heads.size() ==
           heads.size();
  };
  return std::ranges::all_of(key_heads, is_even) ? heads : members(key_heads, sharing);
}

Projection outputs_of(const Projection& projection, const Indices& rows) {
  if (std::ssize(rows) == projection.weight->rows()) return projection;
  return {select_rows(projection.weight, rows), picked(projection.bias, rows)};
}

// What a node becomes on this rank.
struct Part {
  Op op;
  std::vector<Indices> inputs;  // the columns that it reads of each
  Indices columns;              // that it gives
};

class Sharding {
 public:
  Sharding(const Graph& graph, int rank, int ranks)
      : graph_(graph),
        rank_(rank),
        output_(indices_of(output_share(graph.nodes().back().width, rank, ranks))),
        cuts_(choose_cuts(graph, rank, ranks)),
        parts_(graph.nodes().size()),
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

  Part operator()(const op::Embed& op) const { return whole(op); }
  Part operator()(const op::RopeCosSin& op) const { return whole(op); }
  Part operator()(const op::TopKRouter& op) const { return whole(op); }
  Part operator()(const op::Activate& op) const { return {op, {wanted_}, wanted_}; }
  Part operator()(const op::Scale& op) const { return {op, {wanted_}, wanted_}; }
  Part operator()(const op::Add& op) const { return {op, {wanted_, wanted_}, wanted_}; }

  Part operator()(const op::Glu& op) const {
    return {op, {width(0) == 1 ? all(1) : wanted_, wanted_}, wanted_};
  }

  Part operator()(const op::Linear& op) const {
    if (!cut()) return {op::Linear{outputs_of(op.projection, wanted_)}, {all(width(0))}, wanted_};
    return {op::Linear{cut_inputs(op.projection)}, {indices_of(*cut())}, all(node().width)};
  }

  Part operator()(const op::Experts& op) const {
    if (!cut()) return whole(op);
    const Indices inner = indices_of(*cut());
    op::Experts narrower{.gating = op.gating};
    for (const auto& [gate, up, down] : op.experts)
      narrower.experts.push_back({outputs_of(gate, inner), outputs_of(up, inner), cut_inputs(down)});
    return whole(std::move(narrower));
  }

  Part operator()(const op::Columns& op) const {
    std::vector<int> sources;
    for (const int column : wanted_) sources.push_back(op.indices[column]);
    Indices read = sources;
    std::ranges::sort(read);
    read = runs_touched(read, 1);
    return {op::Columns{places_in(read, sources)}, {read}, wanted_};
  }

  Part operator()(const op::Norm& op) const {
    const Indices columns = members(runs_touched(wanted_, op.width), op.width);
    return {op, {columns}, columns};
  }

  Part operator()(const op::Rope& op) const {
    const Indices columns = members(runs_touched(wanted_, op.head_dim), op.head_dim);
    return {op, {columns, all(width(1))}, columns};
  }

  Part operator()(const op::KvWrite& op) {
    const KvCache& cache = graph_.caches()[op.cache];
    Indices& heads = cache_heads_[op.cache];
    if (heads.empty()) heads = all(cache.heads);
    const Indices columns = members(heads, cache.head_dim);
    return {op, {columns, columns}};
  }

  Part operator()(const op::Attention& op) {
    const KvCache& cache = graph_.caches()[op.cache];
    const int sharing = node().width / cache.head_dim / cache.heads;
    Indices heads = runs_touched(wanted_, cache.head_dim);
    Indices& key_heads = cache_heads_[op.cache];
    key_heads = joined(key_heads, runs_touched(heads, sharing));
    heads = evened(heads, key_heads, sharing);
    op::Attention narrower = op;
    narrower.sinks = picked(op.sinks, heads);
    const Indices columns = members(heads, cache.head_dim);
    return {std::move(narrower), {columns}, columns};
  }

  Part operator()(const op::CausalConv& op) const {
    return {op::CausalConv{op.taps, picked(op.weight, members(wanted_, op.taps))}, {wanted_}, wanted_};
  }

  Part operator()(const op::GatedDelta& op) const {
    const int sharing = op.value_heads / op.key_heads;
    Indices heads = runs_touched(wanted_, op.value_dim);
    const Indices key_heads = runs_touched(heads, sharing);
    heads = evened(heads, key_heads, sharing);
    const int keys_at = op.key_heads * op.key_dim;
    const Indices qkv =
        joined(joined(members(key_heads, op.key_dim), members(key_heads, op.key_dim, keys_at)),
               members(heads, op.value_dim, 2 * keys_at));
    return {op::GatedDelta{static_cast<int>(key_heads.size()), static_cast<int>(heads.size()), op.key_dim,
                           op.value_dim, picked(op.decay_rate, heads), picked(op.dt_bias, heads)},
            {qkv, heads, heads},
            members(heads, op.value_dim)};
  }

  template <typename Unknown>
  Part operator()(const Unknown&) const {
    throw std::runtime_error("this model's " + op_name(node().op) +
                             " op cannot be divided among ranks; serve it without mpirun");
  }

 private:
  const Node& node() const { return graph_.nodes()[index_]; }
  int width(int input) const { return node().inputs[input].width; }
  const std::optional<Range>& cut() const { return cuts_[index_]; }

  Part whole(Op op) const {
    Part part{std::move(op), {}, all(node().width)};
    for (const Value& input : node().inputs) part.inputs.push_back(all(input.width));
    return part;
  }

  // The ranks' results are summed, so only one may add the bias.
  Projection cut_inputs(const Projection& projection) const {
    return {slice_columns(projection.weight, cut()->first, cut()->count),
            rank_ == 0 ? projection.bias : std::vector<float>()};
  }

  void plan() {
    std::vector<Indices> wanted(parts_.size());
    wanted.back() = output_;
    for (index_ = parts_.size(); index_-- > 0;) {
      wanted_ = wanted[index_].empty() ? all(node().width) : std::move(wanted[index_]);
      const Part& part = parts_[index_] = std::visit(*this, node().op);
      for (size_t input = 0; input < part.inputs.size(); ++input) {
        Indices& columns = wanted[node().inputs[input].node];
        columns = joined(columns, part.inputs[input]);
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
      const Indices& held = parts_[source].columns;
      return held == columns ? values[source]
                             : built.add(op::Columns{places_in(held, columns)}, {values[source]});
    };
    for (index_ = 0; index_ < parts_.size(); ++index_) {
      Part& part = parts_[index_];
      std::vector<Value> inputs;
      inputs.reserve(part.inputs.size());
      for (size_t input = 0; input < part.inputs.size(); ++input)
        inputs.push_back(narrowed(node().inputs[input].node, part.inputs[input]));
      const Value value = built.add(std::move(part.op), std::move(inputs));
      values.push_back(cut() ? built.add(all_reduce, {value}) : value);
    }
    narrowed(parts_.size() - 1, output_);
    return built;
  }

  const Graph& graph_;
  int rank_;
  Indices output_;
  std::vector<std::optional<Range>> cuts_;
  std::vector<Part> parts_;
  std::vector<Indices> cache_heads_;
  size_t index_ = 0;  // of the node at hand
  Indices wanted_;    // of it, by the nodes that read it
};

}  // namespace

Graph shard(const Graph& graph, int rank, int ranks, const op::AllReduce& all_reduce) {
  if (const int width = graph.nodes().back().width; width < ranks) {
    throw std::runtime_error("a model with " + std::to_string(width) + " outputs cannot be divided among " +
                             std::to_string(ranks) + " ranks; serve it without mpirun");
  }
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
    } else if (const auto* mixture = std::get_if<op::Experts>(&node.op)) {
      for (const auto& [gate, up, down] : mixture->experts) count += size(gate) + size(up) + size(down);
    }
  }
  return count;
}

}  // namespace sluice::mpi
