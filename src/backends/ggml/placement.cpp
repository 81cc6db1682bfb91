#include "backends/ggml/placement.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice::ggml {
namespace {

double weight_count(const Node& node) {
  const auto count = [](const Projection& part) {
    return 1.0 * part.weight->rows() * part.weight->columns();
  };
  if (const auto* linear = std::get_if<op::Linear>(&node.op)) return count(linear->projection);
  const auto* moe = std::get_if<op::Experts>(&node.op);
  return moe == nullptr ? 0 : 3 * count(moe->experts.front().gate) * moe->experts.size();
}

// The fraction of the weights at which each device's part ends. Total memory is used rather than free, so
// that planning and loading agree. ggml's CPU device has all the machine's, and counts as the smallest.
std::vector<double> borders(const std::vector<Device>& devices) {
  std::vector<double> sizes;
  sizes.reserve(devices.size());
  for (const Device& device : devices) sizes.push_back(std::max<double>(1, device.info.total_bytes));
  const double smallest = std::ranges::min(sizes);
  for (size_t i = 0; i < devices.size(); ++i) {
    if (devices[i].info.kind == DeviceInfo::Kind::kCpu) sizes[i] = smallest;
  }
  std::partial_sum(sizes.begin(), sizes.end(), sizes.begin());
  for (double& size : sizes) size /= sizes.back();
  return sizes;
}

}  // namespace

Placement::Placement(const Graph& graph, const std::vector<std::string>& names)
    : of_cache(graph.caches().size()) {
  for (const std::string& name : names) devices.push_back(named_device(name));
  const std::vector<Node>& nodes = graph.nodes();
  const std::vector<double> ends = borders(devices);
  double total = 1;
  for (const Node& node : nodes) total += weight_count(node);

  // A sublayer ends where it is added to the residual stream, and goes whole to the device of its middle.
  double before = 0;
  double inside = 0;
  for (size_t index = 0; index < nodes.size(); ++index) {
    inside += weight_count(nodes[index]);
    if (!std::holds_alternative<op::Add>(nodes[index].op) && index + 1 < nodes.size()) continue;
    const auto device = std::ranges::upper_bound(ends, (before + inside / 2) / total) - ends.begin();
    of_node.resize(index + 1, static_cast<int>(device));
    before += std::exchange(inside, 0);
  }
  for (size_t index = 0; index < nodes.size(); ++index) {
    if (const auto* write = std::get_if<op::KvWrite>(&nodes[index].op))
      of_cache[write->cache] = of_node[index];
    if (const auto* op = std::get_if<op::Attention>(&nodes[index].op)) of_node[index] = of_cache[op->cache];
  }
}

}  // namespace sluice::ggml
