#include "models/adapter_sites.h"

#include <algorithm>
#include <map>

namespace sluice::models {

void add_adapter_sites(Model& model, const std::vector<std::pair<int, AdapterSite>>& sites) {
  const std::vector<Node>& nodes = model.graph.nodes();
  std::map<int, AdapterSite> by_node(sites.begin(), sites.end());
  // A backend knows a router by its being the input of a TopKRouter.
  for (const Node& node : nodes) {
    if (std::holds_alternative<op::TopKRouter>(node.op)) by_node.erase(node.inputs[0].node);
  }

  Graph graph;
  for (const KvCache& cache : model.graph.caches()) graph.add_cache(cache);
  std::vector<Value> moved;
  std::vector<int> waiting;  // so that projections of one input stay next to each other
  const auto adapt_waiting = [&] {
    for (const int index : std::exchange(waiting, {})) {
      const op::Lora adapt{static_cast<int>(model.adapter_sites.size())};
      model.adapter_sites.push_back(by_node.at(index));
      moved[index] = graph.add(adapt, {moved[index], moved[nodes[index].inputs[0].node]});
    }
  };
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const Node& node = nodes[index];
    const bool joins =
        std::holds_alternative<op::Linear>(node.op) && std::ranges::count(waiting, node.inputs[0].node) == 0;
    if (!joins) adapt_waiting();
    std::vector<Value> inputs = node.inputs;
    for (Value& input : inputs) input = moved[input.node];
    moved.push_back(graph.add(node.op, std::move(inputs)));
    if (by_node.contains(index)) waiting.push_back(index);
  }
  adapt_waiting();
  for (const auto& [name, value] : model.graph.outputs()) graph.add_output(name, moved[value.node]);
  model.graph = std::move(graph);
}

}  // namespace sluice::models
