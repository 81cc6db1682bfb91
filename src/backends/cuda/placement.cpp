#include "backends/cuda/placement.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/packing.h"
#include "graph/op_info.h"

namespace sluice::cuda {
namespace {

std::vector<int> caches_of(const Op& op) {
  if (const auto* write = std::get_if<op::KvWrite>(&op)) return {write->cache};
  if (const auto* attention = std::get_if<op::Attention>(&op)) return {attention->cache};
  if (const auto* masked = std::get_if<op::MaskedAttention>(&op)) return {masked->attention.cache};
  if (const auto* indexer = std::get_if<op::Indexer>(&op)) return {indexer->cache};
  if (const auto* sparse = std::get_if<op::SparseAttention>(&op))
    return {sparse->attention.cache, sparse->window_cache.value_or(sparse->attention.cache)};
  return {};
}

KvLayer layer_of(const KvCache& cache, bool fp8) {
  const auto row_bytes = [&](int dim) { return round_up(dim, 16) * (fp8 ? 1 : 2); };
  return {.heads = cache.heads,
          .key_dim = cache.head_dim,
          .value_dim = cache.value_dim,
          .key_row_bytes = row_bytes(cache.head_dim),
          .value_row_bytes = cache.values == KvCache::Values::kSeparate ? row_bytes(cache.value_dim) : 0,
          .fp8 = fp8,
          .compress_ratio = cache.compress_ratio,
          .page_entries = ceil_div(kPageTokens, cache.compress_ratio)};
}

size_t state_bytes(const Op& op, const Precision& precision) {
  const auto scan_floats = [](size_t rows, int key_dim) { return rows * round_up(key_dim, 4); };
  size_t floats = info(op).state_rows * info(op).state_width;
  if (const auto* delta = std::get_if<op::GatedDelta>(&op)) {
    floats = is_chunked(*delta, precision)
                 ? delta->value_heads * DeltaLayout(delta->key_dim, delta->value_dim).floats()
                 : scan_floats(delta->value_heads * delta->value_dim, delta->key_dim);
  }
  if (const auto* scan = std::get_if<op::SelectiveScan>(&op))
    floats = scan_floats(scan->heads * scan->head_dim, scan->state_dim);
  return round_up(floats * sizeof(float), 256);
}

double matrix_bytes(const Matrix& matrix, const Precision& precision, bool may_quantize) {
  if (may_quantize && precision.quantization_bits != 0 && matrix.encoding().is_plain())
    return 1.0 * matrix.rows() * matrix.columns() * (precision.quantization_bits + 0.5) / 8;
  return 1.0 * matrix.rows() / kRecordRows *
         choose_packing(matrix, precision.float32).band_bytes(matrix.columns());
}

// Its weights, and the cache of one sequence of the longest context.
double node_bytes(const Graph& graph, const Op& op, const Precision& precision, int max_context) {
  double bytes = 0;
  for (const Projection* projection : projections_of(op))
    bytes += matrix_bytes(*projection->weight, precision, true);
  if (const auto* embed = std::get_if<op::Embed>(&op)) bytes += matrix_bytes(*embed->table, precision, false);
  if (const auto* ngrams = std::get_if<op::NgramEmbed>(&op)) {
    for (const MatrixPtr& shard : ngrams->shards) bytes += matrix_bytes(*shard, precision, false);
  }
  if (const auto* write = std::get_if<op::KvWrite>(&op)) {
    const KvCache& cache = graph.caches()[write->cache];
    const int positions = cache.window == 0 ? max_context : std::min(cache.window, max_context);
    bytes += 1.0 * positions / kPageTokens * cache.heads * layer_of(cache, precision.fp8_cache).head_bytes();
  }
  return bytes;
}

// The range of the nodes that fill a draft head's cache. They lie between the hidden states and the lm_head,
// and must not move the cuts: which experts are offloaded, and so the model's bits, depends on those.
std::pair<size_t, size_t> draft_head_nodes(const Graph& graph) {
  if (graph.draft_head() == nullptr) return {};
  size_t lm_head = graph.nodes().size() - 1;
  while (!std::holds_alternative<op::Linear>(graph.nodes()[lm_head].op)) --lm_head;
  return {graph.outputs().find(kHiddenStates)->second.node + 1, lm_head};
}

// A device may begin at a norm of a whole row, which starts a layer or its second half, unless that would
// part a cache from a node that uses it.
std::vector<bool> possible_cuts(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<size_t> last_use(graph.caches().size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (const int cache : caches_of(nodes[index].op)) last_use[cache] = index;
  }
  std::vector<bool> possible(nodes.size());
  for (size_t index = 0, bound_until = 0; index < nodes.size(); ++index) {
    const auto* norm = std::get_if<op::Norm>(&nodes[index].op);
    possible[index] = index > bound_until && norm != nullptr && norm->width == nodes[index].width;
    for (const int cache : caches_of(nodes[index].op)) bound_until = std::max(bound_until, last_use[cache]);
  }
  return possible;
}

}  // namespace

bool is_chunked(const op::GatedDelta& delta, const Precision& precision) {
  return !precision.float32 && !delta.channel_decay &&
         std::max(delta.key_dim, delta.value_dim) <= kDeltaMaxDim;
}

std::vector<int> place_nodes(const Graph& graph, const Precision& precision, int max_context,
                             std::span<const DeviceInfo> devices, bool shares_table) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<int> placed(nodes.size());
  if (devices.size() == 1) return placed;

  std::map<const Matrix*, size_t> linears;
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (const auto* linear = std::get_if<op::Linear>(&nodes[index].op))
      linears[linear->projection.weight.get()] = index;
  }
  std::map<size_t, size_t> tied;
  std::vector<double> before(nodes.size() + 1);
  const auto [head_first, head_end] = draft_head_nodes(graph);
  for (size_t index = 0; index < nodes.size(); ++index) {
    const auto* embed = std::get_if<op::Embed>(&nodes[index].op);
    if (shares_table && embed != nullptr && linears.contains(embed->table.get()))
      tied[index] = linears[embed->table.get()];
    const bool is_free = tied.contains(index) || (index >= head_first && index < head_end);
    before[index + 1] =
        before[index] + (is_free ? 0 : node_bytes(graph, nodes[index].op, precision, max_context));
  }

  std::vector<bool> possible = possible_cuts(graph);
  for (size_t index = head_first; index < head_end; ++index) possible[index] = false;
  double memory = 0;
  for (const DeviceInfo& device : devices) memory += device.total_bytes;
  double target = 0;
  for (size_t device = 1, cut = 0; device < devices.size(); ++device) {
    target += before.back() * devices[device - 1].total_bytes / memory;
    size_t best = nodes.size();
    for (size_t index = cut + 1; index < nodes.size(); ++index) {
      if (possible[index] && std::abs(before[index] - target) < std::abs(before[best] - target)) best = index;
    }
    cut = best;
    std::fill(placed.begin() + cut, placed.end(), device);
  }
  for (const auto [embed, linear] : tied) placed[embed] = placed[linear];
  return placed;
}

std::vector<int> choose_offloaded_experts(const Graph& graph, const Precision& precision,
                                          std::span<const int> node_devices, size_t bytes) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<int> counts(nodes.size());
  if (bytes == 0) return counts;
  std::map<size_t, double> layers;
  std::map<int, double> held;  // by device, like `owed`
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (std::holds_alternative<op::Experts>(nodes[index].op))
      held[node_devices[index]] += layers[index] = node_bytes(graph, nodes[index].op, precision, 0);
  }
  constexpr double kRoundingError = 1e-6;
  std::map<int, double> owed;
  for (const auto [index, layer_bytes] : layers) {
    const int device = node_devices[index];
    const int experts = static_cast<int>(std::get<op::Experts>(nodes[index].op).experts.size());
    const double expert_bytes = layer_bytes / experts;
    owed[device] += layer_bytes * std::min(1.0, bytes / held[device]);
    counts[index] =
        std::clamp(static_cast<int>(std::ceil(owed[device] / expert_bytes - kRoundingError)), 0, experts);
    owed[device] -= counts[index] * expert_bytes;
  }
  return counts;
}

int place_draft_head(const Graph& graph, std::span<const int> node_devices) {
  std::vector<int> holders(graph.caches().size());
  for (size_t index = 0; index < graph.nodes().size(); ++index) {
    for (const int cache : caches_of(graph.nodes()[index].op)) holders[cache] = node_devices[index];
  }
  std::set<int> devices;
  for (const Node& node : graph.draft_head()->nodes()) {
    for (const int cache : caches_of(node.op)) devices.insert(holders[cache]);
  }
  if (devices.size() != 1) throw Unsupported("the draft head's KV caches are not on one GPU");
  return *devices.begin();
}

CachePlan::CachePlan(const Graph& graph, const Precision& precision, std::span<const int> node_devices,
                     int devices) {
  // The devices' parts are in different proportions, so their pools could not overlay each other alike.
  whole.can_share = devices == 1;
  for (const KvCache& cache : graph.caches()) {
    auto group = std::ranges::find(whole.groups, cache.window, &CacheLayout::KvGroup::window);
    if (group == whole.groups.end()) group = whole.groups.insert(group, {.window = cache.window});
    layers.push_back(
        {static_cast<int>(group - whole.groups.begin()), 0, layer_of(cache, precision.fp8_cache)});
  }
  parts.assign(devices, whole);

  std::set<int> seen;
  for (int index = 0; index < std::ssize(graph.nodes()); ++index) {
    const Op& op = graph.nodes()[index].op;
    CacheLayout& part = parts[node_devices[index]];
    for (const int cache : caches_of(op)) {
      if (!seen.insert(cache).second) continue;
      Layer& layer = layers[cache];
      layer.offset = part.groups[layer.group].block_bytes;
      for (CacheLayout* layout : {&part, &whole})
        layout->groups[layer.group].block_bytes +=
            static_cast<size_t>(layer.shape.heads) * layer.shape.head_bytes();
    }
    if (info(op).has_state_slot()) {
      state_offsets[index] = part.state_bytes;
      for (CacheLayout* layout : {&part, &whole}) layout->state_bytes += state_bytes(op, precision);
    }
  }
}

}  // namespace sluice::cuda
