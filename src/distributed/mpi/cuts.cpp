#include "distributed/mpi/cuts.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "distributed/mpi/column_slice.h"

namespace sluice::mpi {
namespace {

// The runs of columns in which a value inside a block can be computed apart from the others.
struct Grain {
  int group = 1;  // with nothing computed twice
  int head = 1;   // if ranks may repeat the keys that their heads share
  std::optional<int> cache;
};

Grain common(const Grain& a, const Grain& b) {
  return {std::lcm(a.group, b.group), std::lcm(a.head, b.head), a.cache ? a.cache : b.cache};
}

int units_in(int width, int unit) { return (width + unit - 1) / unit; }

class Cutter {
 public:
  Cutter(const Graph& graph, int rank, int ranks) : graph_(graph), rank_(rank), ranks_(ranks) {}

  std::vector<std::optional<Range>> run() && {
    for (const Node& node : graph_.nodes()) {
      cuts_.push_back(cut_of(node));
      grains_.push_back(cuts_.back() ? std::nullopt : grain_of(node));
    }
    return std::move(cuts_);
  }

 private:
  std::optional<Range> cut_of(const Node& node) {
    if (const auto* mixture = std::get_if<op::Experts>(&node.op))
      return cut(*mixture->experts.front().down.weight, {});
    const auto* linear = std::get_if<op::Linear>(&node.op);
    if (linear == nullptr || !grains_[node.inputs[0].node]) return std::nullopt;
    return cut(*linear->projection.weight, *grains_[node.inputs[0].node]);
  }

  // Ranks take turns at the larger share, but layers that read one cache must agree on its heads.
  std::optional<Range> cut(const Matrix& weight, const Grain& grain) {
    for (const int run : {grain.group, grain.head}) {
      const int unit = std::lcm(run, column_unit(weight));
      if (units_in(weight.columns(), unit) < ranks_) continue;
      return share_of(weight.columns(), unit, rank_, ranks_,
                      grain.cache ? *grain.cache : turns_[weight.columns()]++);
    }
    return std::nullopt;
  }

  // Nothing for a value outside the blocks, which every rank holds whole.
  std::optional<Grain> grain_of(const Node& node) const {
    if (std::holds_alternative<op::Linear>(node.op)) return Grain();
    if (const auto* attend = std::get_if<op::Attention>(&node.op)) {
      const KvCache& cache = graph_.caches()[attend->cache];
      return Grain{node.width / cache.heads, cache.head_dim, attend->cache};
    }
    if (const auto* delta = std::get_if<op::GatedDelta>(&node.op))
      return Grain{node.width / delta->key_heads, delta->value_dim};
    if (node.inputs.empty()) return std::nullopt;
    Grain grain;
    if (const auto* norm = std::get_if<op::Norm>(&node.op)) grain = {norm->width, norm->width};
    for (const Value& input : node.inputs) {
      if (!grains_[input.node]) return std::nullopt;
      grain = common(grain, *grains_[input.node]);
    }
    return grain;
  }

  const Graph& graph_;
  int rank_;
  int ranks_;
  std::vector<std::optional<Range>> cuts_;
  std::vector<std::optional<Grain>> grains_;
  std::map<int, int> turns_;  // by the width that is cut
};

}  // namespace

Range share_of(int width, int unit, int rank, int ranks, int turn) {
  const int units = units_in(width, unit);
  const auto start = [&](int of) {
    int before = 0;
    for (int earlier = 0; earlier < of; ++earlier) before += (units + (earlier + turn) % ranks) / ranks;
    return std::min(width, before * unit);
  };
  return {start(rank), start(rank + 1) - start(rank)};
}

std::vector<std::optional<Range>> choose_cuts(const Graph& graph, int rank, int ranks) {
  return Cutter(graph, rank, ranks).run();
}

}  // namespace sluice::mpi
