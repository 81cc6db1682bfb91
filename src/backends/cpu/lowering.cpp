#include "backends/cpu/lowering.h"

#include <cstring>
#include <map>
#include <tuple>

#include "backends/cpu/stages/all_reduce.h"
#include "backends/cpu/stages/attention.h"
#include "backends/cpu/stages/lora.h"
#include "backends/cpu/stages/matmul.h"
#include "backends/cpu/stages/moe.h"
#include "backends/cpu/stages/previous_row.h"
#include "backends/cpu/stages/recurrent.h"
#include "backends/cpu/stages/rowwise.h"
#include "graph/op_info.h"

namespace sluice::cpu {
namespace {

// A node that feeds no cache runs only on the rows that want logits. That is the lm_head, most of the last
// layer, and all layers that share an earlier layer's KV cache.
std::vector<RowSpace> row_spaces(const std::vector<Node>& nodes) {
  std::vector<RowSpace> spaces(nodes.size(), kLogitRows);
  for (size_t index = nodes.size(); index-- > 0;) {
    if (info(nodes[index].op).writes_state()) spaces[index] = kTokenRows;
    if (spaces[index] != kTokenRows) continue;
    for (const Value& input : nodes[index].inputs) spaces[input.node] = kTokenRows;
  }
  return spaces;
}

// It also picks the logit rows out of a value that has a row for each token.
RowOp conversion(const Buffer* source, const Buffer* copy, InputFormat form, int width,
                 const Kernels& kernels) {
  RowOp op(input_parts(form, width), [=, &kernels](int index, const Row& row, Slice slice, int) {
    const float* x = source->floats(source->space == kTokenRows ? row.token_row : index);
    convert_slice(form, kernels, x, width, slice, copy->bytes(index));
  });
  op.accesses = {{source, width * sizeof(float)}, {copy, form.row_bytes(width), true}};
  return op;
}

class Lowering {
 public:
  Lowering(const Graph& graph, std::array<int, 2> max_rows, const Weights& weights, Workspace& workspace,
           Activations& activations)
      : graph_(graph),
        nodes_(graph.nodes()),
        spaces_(row_spaces(nodes_)),
        encoder_nodes_(graph.encoder_nodes()),
        max_rows_(max_rows),
        weights_(weights),
        workspace_(workspace),
        activations_(activations),
        results_(nodes_.size()) {}

  Schedule run() && {
    const int count = static_cast<int>(nodes_.size());
    for (int index = 0; index < count;) {
      space_ = spaces_[index];
      if (index == encoder_nodes_) end_encoder();
      index =
          std::holds_alternative<op::Linear>(nodes_[index].op) ? lower_projections(index) : lower_node(index);
    }
    space_ = kLogitRows;
    schedule_.logits = buffer_of({count - 1, nodes_.back().width});
    keep_outputs();
    return std::move(schedule_);
  }

 private:
  // Reading them after the last stage keeps their buffers from being reused.
  void keep_outputs() {
    activations_.advance();
    for (const auto& [name, value] : graph_.outputs())
      schedule_.outputs[name] = {activations_.use(results_[value.node]), static_cast<size_t>(value.width)};
  }

  void end_encoder() {
    for (Schedule::Entry& entry : schedule_.entries) entry.encodes = true;
    open_stage_ = nullptr;
  }

  // Both return the next node to lower.
  int lower_projections(int first) {
    std::vector<LinearPart> parts;
    int end = first;
    for (; end < std::ssize(nodes_) && spaces_[end] == space_; ++end) {
      const auto* linear = std::get_if<op::Linear>(&nodes_[end].op);
      if (linear == nullptr || nodes_[end].inputs[0].node >= first) break;
      const PackedProjection& projection = weights_.of(linear->projection);
      parts.push_back({&projection, buffer_of(nodes_[end].inputs[0], projection.input)});
    }
    activations_.advance();
    for (int index = first; index < end; ++index) {
      activations_.use(parts[index - first].input);
      parts[index - first].output = define_result(index);
    }
    append(linear_stage(std::move(parts), workspace_, max_rows_[space_]));
    return end;
  }

  int lower_node(int index) {
    const Node& node = nodes_[index];
    const Operands operands = operands_of(index);
    const OpInfo about = info(node.op);
    if (std::holds_alternative<op::Indexer>(node.op)) {
      append(indexer_stage(node, operands, workspace_, max_rows_[space_]));
    } else if (about.state == OpInfo::State::kKvRead) {
      append(attention_stage(node, operands, workspace_, max_rows_[space_]));
    } else if (about.has_state_slot()) {
      append(recurrent_stage(node, workspace_.cache.state_offset(index), operands, workspace_));
    } else if (std::holds_alternative<op::PreviousRow>(node.op)) {
      append(previous_row_stage(node.width, operands, workspace_));
    } else if (const auto* lora = std::get_if<op::Lora>(&node.op)) {
      append(lora_stage(*lora, node.width, operands, node.inputs[1].width, workspace_, max_rows_[space_]));
    } else if (const auto* grouped = std::get_if<op::GroupedLinear>(&node.op)) {
      append(grouped_linear_stage(*grouped, operands, weights_, workspace_, max_rows_[space_]));
    } else if (const auto* experts = std::get_if<op::Experts>(&node.op)) {
      append(
          moe_stage(*experts, node.inputs[1].width / 2, operands, weights_, workspace_, max_rows_[space_]));
    } else if (const auto* reduce = std::get_if<op::AllReduce>(&node.op)) {
      append(all_reduce_stage(*reduce, node.width, operands, workspace_, max_rows_[space_]));
    } else {
      append(row_op(node, operands, workspace_));
    }
    return index + 1;
  }

  Operands operands_of(int index) {
    const Node& node = nodes_[index];
    Operands operands;
    if (const auto* moe = std::get_if<op::Experts>(&node.op)) {
      const auto& expert = moe->experts.front();
      operands.inputs = {
          buffer_of(node.inputs[0], weights_.of(expert.gate.weight ? expert.gate : expert.up).input),
          buffer_of(node.inputs[0], weights_.of(expert.up).input), buffer_of(node.inputs[1])};
    } else {
      for (const Value& input : node.inputs) operands.inputs.push_back(buffer_of(input));
    }
    activations_.advance();
    for (const Buffer* input : operands.inputs) activations_.use(input);
    if (node.width > 0) operands.output = define_result(index);
    return operands;
  }

  size_t stride_for(int width) const {
    return width == nodes_.back().width ? width * sizeof(float) : padded_stride(width * sizeof(float));
  }

  const Buffer* define_result(int index) {
    const Node& node = nodes_[index];
    return results_[index] = activations_.define(space_, stride_for(node.width), info(node.op).in_place);
  }

  // A value's rows of the current space, in the given format. A copy is made once, where one is needed.
  const Buffer* buffer_of(Value value, InputFormat form = {}) {
    const Buffer* source = results_[value.node];
    const bool is_plain = form == InputFormat{};
    if (source->space == space_ && is_plain) return source;
    const Buffer*& copy = copies_[{value.node, space_, form}];
    if (copy != nullptr) return copy;

    activations_.advance();
    activations_.use(source);
    copy = activations_.define(
        space_, is_plain ? stride_for(value.width) : padded_stride(form.row_bytes(value.width)));
    append(conversion(source, copy, form, value.width, workspace_.kernels));
    return copy;
  }

  void append(std::unique_ptr<Stage> stage) {
    schedule_.entries.push_back({space_, std::move(stage)});
    open_stage_ = nullptr;
  }

  void append(RowOp op) {
    if (open_stage_ == nullptr || schedule_.entries.back().space != space_) {
      auto stage = std::make_unique<RowwiseStage>(workspace_);
      open_stage_ = stage.get();
      schedule_.entries.push_back({space_, std::move(stage)});
    }
    open_stage_->append(std::move(op));
  }

  const Graph& graph_;
  const std::vector<Node>& nodes_;
  std::vector<RowSpace> spaces_;
  int encoder_nodes_;
  std::array<int, 2> max_rows_;
  const Weights& weights_;
  Workspace& workspace_;
  Activations& activations_;
  std::vector<const Buffer*> results_;
  std::map<std::tuple<int, RowSpace, InputFormat>, const Buffer*> copies_;
  RowSpace space_ = kTokenRows;  // of the node being lowered
  RowwiseStage* open_stage_ = nullptr;
  Schedule schedule_;
};

}  // namespace

Schedule lower(const Graph& graph, std::array<int, 2> max_rows, const Weights& weights, Workspace& workspace,
               Activations& activations) {
  return Lowering(graph, max_rows, weights, workspace, activations).run();
}

}  // namespace sluice::cpu
