#include "backends/ggml/lowering.h"

#include <algorithm>
#include <string>
#include <tuple>

#include "backends/ggml/ops/ops.h"
#include "graph/op_info.h"

namespace sluice::ggml {
namespace {

// A mask of 128 MiB, which is 512 rows at a depth of 128k.
constexpr int64_t kMaxCells = int64_t{1} << 26;
constexpr size_t kTensorsPerNode = 16;
constexpr size_t kTensorsPerBucket = 48;
constexpr size_t kTensorsPerMoe = 48;

template <typename... Ops>
bool is_one_of(const Node& node) {
  return (std::holds_alternative<Ops>(node.op) || ...);
}

bool writes_cache(const Node& node) { return info(node.op).writes_state(); }

// Embed and Rope are given the tokens and positions of the whole micro-batch.
bool needs_all_rows(const Node& node) {
  return info(node.op).state != OpInfo::State::kNone || is_one_of<op::Embed, op::Rope>(node);
}

// The nodes that `is_root` picks, and all that feed them.
std::vector<bool> with_sources(const std::vector<Node>& nodes, bool (*is_root)(const Node&)) {
  std::vector<bool> picked(nodes.size());
  for (size_t index = nodes.size(); index-- > 0;) {
    if (is_root(nodes[index])) picked[index] = true;
    if (!picked[index]) continue;
    for (const Value& input : nodes[index].inputs) picked[input.node] = true;
  }
  return picked;
}

class Lowering {
 public:
  Lowering(Model& model, ggml_context* context, Step& step)
      : b_(model, context, step),
        step_(step),
        nodes_(model.graph.nodes()),
        has_all_rows_(with_sources(nodes_, needs_all_rows)),
        results_(nodes_.size()) {}

  void run() {
    const bool wants_logits = step_.shape.logit_rows > 0;
    const std::vector<bool> feeds_cache = with_sources(nodes_, writes_cache);
    for (int index = 0; index < std::ssize(nodes_); ++index) {
      if (!wants_logits && !feeds_cache[index]) continue;
      b_.node = index;
      ggml_tensor* result = results_[index] = std::visit(*this, nodes_[index].op);
      if (result != nullptr) b_.add(result);
      if (wants_logits) add_outputs(index);
      step_.parts.push_back({index, ggml_graph_n_nodes(step_.graph)});
    }
  }

  ggml_tensor* operator()(const op::Embed& op) { return embed(b_, op); }
  ggml_tensor* operator()(const op::Linear& op) { return linear(b_, op, input(0)); }
  ggml_tensor* operator()(const op::Columns& op) { return columns(b_, op, input(0)); }
  ggml_tensor* operator()(const op::Norm& op) { return norm(b_, op, input(0)); }
  ggml_tensor* operator()(const op::Activate& op) { return activate(b_, op.activation, input(0)); }
  ggml_tensor* operator()(const op::Glu& op) { return glu(b_, op.gating, input(0), input(1)); }
  ggml_tensor* operator()(const op::Add&) { return ggml_add(b_.context, input(0), input(1)); }
  ggml_tensor* operator()(const op::Scale& op) { return ggml_scale(b_.context, input(0), op.factor); }
  ggml_tensor* operator()(const op::Attention& op) { return paged_attention(b_, op, input(0)); }
  ggml_tensor* operator()(const op::CausalConv& op) { return causal_conv(b_, op, input(0)); }
  ggml_tensor* operator()(const op::GatedDelta& op) {
    return gated_delta(b_, op, input(0), input(1), input(2));
  }

  ggml_tensor* operator()(const op::KvWrite& op) {
    kv_write(b_, op, input(0), input(1));
    return nullptr;
  }

  // These two have no value in ggml. Each is part of the op that uses it.
  ggml_tensor* operator()(const op::RopeCosSin&) { return nullptr; }
  ggml_tensor* operator()(const op::TopKRouter&) { return nullptr; }

  ggml_tensor* operator()(const op::Rope& op) {
    return rope(b_, op, second_source<op::RopeCosSin>(), input(0));
  }

  ggml_tensor* operator()(const op::Experts& op) {
    const op::TopKRouter& route = second_source<op::TopKRouter>();
    const Value logits = nodes_[nodes_[b_.node].inputs[1].node].inputs[0];
    return fused_moe(b_, op, route, input(0), value_of(logits.node, has_all_rows_[b_.node]));
  }

  template <typename Unknown>
  ggml_tensor* operator()(const Unknown&) {
    refuse(b_.node);
  }

 private:
  void add_outputs(int node) {
    const auto keep = [&] {
      ggml_tensor* tensor = value_of(node, false);
      // The flag would not keep the memory behind a view.
      if (tensor->view_src != nullptr) tensor = ggml_cont(b_.context, tensor);
      ggml_set_output(tensor);
      b_.add(tensor);
      return tensor;
    };
    if (node + 1 == std::ssize(nodes_)) step_.logits = keep();
    for (const auto& [name, value] : b_.model.graph.outputs()) {
      if (value.node == node) step_.outputs[name] = keep();
    }
  }

  [[noreturn]] void refuse(int node) const {
    throw Unsupported("the ggml backend cannot run this model's " + std::string(info(nodes_[node].op).name) +
                      " op");
  }

  template <typename Source>
  const Source& second_source() const {
    const int node = nodes_[b_.node].inputs[1].node;
    if (!is_one_of<Source>(nodes_[node])) refuse(node);
    return std::get<Source>(nodes_[node].op);
  }

  ggml_tensor* input(int index) {
    return value_of(nodes_[b_.node].inputs[index].node, has_all_rows_[b_.node]);
  }

  // On the present node's device, with every row or with only those that want logits.
  ggml_tensor* value_of(int node, bool all_rows) {
    if (results_[node] == nullptr) refuse(node);
    const std::vector<int>& devices = b_.model.placement.of_node;
    ggml_tensor*& value = copies_[{node, devices[b_.node], all_rows}];
    if (value != nullptr) return value;
    // The scheduler moves the source of an op, but a view of it would stay behind.
    value = devices[node] == devices[b_.node] ? results_[node] : ggml_cont(b_.context, results_[node]);
    if (has_all_rows_[node] && !all_rows) {
      ggml_tensor* rows =
          b_.indices({"logit rows"}, step_.shape.logit_rows,
                     [](const MicroBatch& micro_batch, auto& out) { out = micro_batch.logit_rows; });
      value = ggml_get_rows(b_.context, value, rows);
    }
    return value;
  }

  StepBuilder b_;
  Step& step_;
  const std::vector<Node>& nodes_;
  std::vector<bool> has_all_rows_;
  std::vector<ggml_tensor*> results_;
  std::map<std::tuple<int, int, bool>, ggml_tensor*> copies_;
};

std::string operand_text(const ggml_tensor* tensor) {
  return std::string(ggml_type_name(tensor->type)) + " " +
         shape_text({tensor->ne, tensor->ne + GGML_MAX_DIMS});
}

}  // namespace

MicroBatchLimits micro_batch_limits(const Model& model) {
  MicroBatchLimits limits{.pool_blocks = model.cache.pool_blocks(), .max_cells = kMaxCells};
  for (const CacheLayout::KvGroup& group : model.cache.layout().groups)
    limits.windows.push_back(group.window);
  for (int index = 0; index < std::ssize(model.graph.nodes()); ++index) {
    const Node& node = model.graph.nodes()[index];
    const auto* attention = std::get_if<op::Attention>(&node.op);
    if (attention == nullptr || has_flash_attention(model, index)) continue;
    // Each cell then has a score for each head, of twice its size.
    const int heads = node.width / model.graph.caches()[attention->cache].head_dim;
    limits.max_cells = std::min(limits.max_cells, kMaxCells / (2 * heads));
  }
  return limits;
}

size_t most_tensors(const Graph& graph) {
  size_t count = kTensorsPerNode * graph.outputs().size();
  for (const Node& node : graph.nodes()) {
    count += kTensorsPerNode;
    if (!info(node.op).is_row_wise()) count += kTensorsPerBucket * kMaxBuckets;
    if (is_one_of<op::Experts>(node)) count += kTensorsPerMoe + node.inputs[1].width;
  }
  return count;
}

Step lower(Model& model, const Shape& shape, ggml_context* context) {
  ggml_reset(context);
  Step step{shape, ggml_new_graph_custom(context, most_tensors(model.graph), false)};
  Lowering(model, context, step).run();
  return step;
}

void require_support(const Model& model, const Step& step) {
  int index = 0;
  for (const auto [node, end] : step.parts) {
    const Device& device = model.placement.devices[model.placement.of_node[node]];
    for (; index < end; ++index) {
      const ggml_tensor* op = ggml_graph_node(step.graph, index);
      if (device.supports(op)) continue;
      throw Unsupported(device.info.name + " cannot run this model's " +
                        std::string(info(model.graph.nodes()[node].op).name) + " op: it has no " +
                        ggml_op_desc(op) + " from " + operand_text(op->src[0]) + " to " + operand_text(op));
    }
  }
}

}  // namespace sluice::ggml
