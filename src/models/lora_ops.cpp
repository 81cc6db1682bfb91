#include "models/lora_ops.h"

#include <algorithm>
#include <map>

namespace sluice::models {

void insert_lora_ops(Model& model, const std::vector<std::pair<int, LoraTarget>>& targets,
                     std::span<Value> kept) {
  const std::vector<Node>& nodes = model.graph.nodes();
  std::map<int, LoraTarget> by_node(targets.begin(), targets.end());
  // MoE routers take no LoRA: a backend recognises a router's linear layer as the direct input of a
  // TopKRouter.
  for (const Node& node : nodes) {
    if (std::holds_alternative<op::TopKRouter>(node.op)) by_node.erase(node.inputs[0].node);
  }

  Graph graph;
  for (const KvCache& cache : model.graph.caches()) graph.add_cache(cache);
  std::vector<Value> new_values;
  // LoRA ops are deferred past a run of linear layers, such as q, k and v, so that a backend can fuse the
  // run.
  std::vector<int> pending;
  const auto add_pending = [&] {
    for (const int index : std::exchange(pending, {})) {
      const op::Lora lora{static_cast<int>(model.adapter_sites.size())};
      model.adapter_sites.push_back(by_node.at(index));
      new_values[index] = graph.add(lora, {new_values[index], new_values[nodes[index].inputs[0].node]});
    }
  };
  for (int index = 0; index < std::ssize(nodes); ++index) {
    const Node& node = nodes[index];
    const bool continues_run =
        std::holds_alternative<op::Linear>(node.op) && std::ranges::count(pending, node.inputs[0].node) == 0;
    if (!continues_run) add_pending();
    std::vector<Value> inputs = node.inputs;
    for (Value& input : inputs) input = new_values[input.node];
    new_values.push_back(graph.add(node.op, std::move(inputs)));
    if (by_node.contains(index)) pending.push_back(index);
  }
  add_pending();
  for (const auto& [name, value] : model.graph.outputs()) graph.add_output(name, new_values[value.node]);
  for (Value& value : kept) value = new_values[value.node];
  model.graph = std::move(graph);
}

}  // namespace sluice::models
