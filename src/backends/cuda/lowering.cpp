#include "backends/cuda/lowering.h"

#include <algorithm>
#include <set>
#include <utility>

#include "graph/op_info.h"

namespace sluice::cuda {
namespace {

constexpr int kOutside = INT_MAX;

template <typename... Ops>
bool is_one_of(const Op& op) {
  return (std::holds_alternative<Ops>(op) || ...);
}

std::vector<RowSpace> row_spaces(const Graph& graph) {
  const std::vector<Node>& nodes = graph.nodes();
  std::vector<RowSpace> spaces(nodes.size(), kLogitRows);
  // The last layer's queries join its keys and values, as they do when a draft head reads every row.
  // Otherwise the head would change which GEMMs are fused, and so how their sums are split.
  for (size_t index = 0, first = 0; index < nodes.size() && !is_one_of<op::PreviousRow>(nodes[index].op);
       ++index) {
    while (info(nodes[index].op).writes_state() && first < index) spaces[first++] = kTokenRows;
  }
  for (size_t index = nodes.size(); index-- > 0;) {
    if (info(nodes[index].op).writes_state()) spaces[index] = kTokenRows;
    if (spaces[index] != kTokenRows) continue;
    for (const Value& input : nodes[index].inputs) spaces[input.node] = kTokenRows;
  }
  std::fill_n(spaces.begin(), graph.encoder_nodes(), kEncoderRows);
  return spaces;
}

bool is_wide(const RowOp& op) { return RowOp::is_elementwise(op.kind) && op.width > kMaxBlockColumns; }

// The weights of one op's stack must be packed alike, and the default packing suits any.
void unify(const std::vector<WeightSource*>& stack) {
  if (std::ranges::all_of(stack,
                          [&](const WeightSource* one) { return one->packing == stack.front()->packing; }))
    return;
  for (WeightSource* one : stack) one->packing = {};
}

}  // namespace

struct Lowering::RowStage {
  void launch(const Launch& launch) const {
    static const Kernel kernel{"rowwise", "rowwise"};
    const auto operand = [&](const View& view) {
      return Operand{launch.rows_of(view),
                     view.buffer != nullptr ? view.buffer->shared_offset.value_or(0) : 0};
    };
    RowwiseParams params{launch.list<Row>(rows)};
    int width = 0;
    for (const PlannedRowOp& planned : ops) {
      RowOp& op = params.ops[params.count++] = planned.op;
      op.inputs[0] = operand(planned.inputs[0]);
      op.inputs[1] = operand(planned.inputs[1]);
      op.output = operand(planned.output);
      if (planned.bind) planned.bind(launch, op);
      width = std::max({width, op.width, op.kind == RowOp::Kind::kLora ? op.lora.input_width : 0});
    }
    // The order of a norm's sum depends on the threads, so only the model's shape may decide how many there
    // are.
    const int threads = std::clamp(round_up(width / 8, kWarpSize), kWarpSize, kMaxRowThreads);
    const int shares = is_wide(ops.front().op) ? ceil_div(width, 8 * threads) : 1;
    launch.run({kernel, {launch.rows, shares, 1}, threads, shared_bytes, &params});
  }

  ListId rows = 0;
  std::vector<PlannedRowOp> ops;
  int shared_bytes = 0;
};

Lowering::Lowering(const Graph& source, const Limits& step_limits, const Precision& number_types,
                   std::span<const DeviceInfo> targets, Program& program)
    : graph(source),
      limits(step_limits),
      precision(number_types),
      targets_(targets),
      program_(program),
      spaces_(row_spaces(source)),
      users_(source.nodes().size()),
      results_(source.nodes().size()) {
  for (int index = 0; index < std::ssize(graph.nodes()); ++index) {
    for (const Value& input : node(index).inputs) users_[input.node].push_back(index);
  }
  users_.back().push_back(kOutside);
  for (const auto& [name, value] : graph.outputs()) users_[value.node].push_back(kOutside);
  choose_sources();
}

// As on the CPU, --quantization leaves routers alone and gives the lm_head 8 bits.
void Lowering::choose_sources() {
  const Node* lm_head = nullptr;
  for (const Node& each : graph.nodes()) lm_head = is_one_of<op::Linear>(each.op) ? &each : lm_head;
  for (int index = 0; index < std::ssize(graph.nodes()); ++index) {
    const Op& op = node(index).op;
    const auto* linear = std::get_if<op::Linear>(&op);
    const bool is_sensitive =
        linear != nullptr && (linear->keep_precision || std::ranges::any_of(users_[index], [&](int user) {
                                return user != kOutside && is_one_of<op::TopKRouter>(node(user).op);
                              }));
    const int bits = precision.quantization_bits == 0 || is_sensitive ? 0
                     : &node(index) == lm_head                        ? 8
                                                                      : precision.quantization_bits;
    std::vector<WeightSource*> stack;
    std::vector<WeightSource*> downs;
    const auto* moe = std::get_if<op::Experts>(&op);
    for (const Projection* projection : projections_of(op)) {
      Projection stored = *projection;
      const Encoding& encoding = projection->weight->encoding();
      if (bits != 0 && encoding.is_plain()) stored.weight = quantized(stored.weight, bits);
      const Packing packing = choose_packing(
          *stored.weight, precision.float32 || (is_sensitive && encoding.codes == Encoding::Codes::kF32));
      const bool is_down = moe != nullptr && projection == &moe->experts[downs.size()].down;
      (is_down ? downs : stack).push_back(&(sources_[projection] = {std::move(stored), packing}));
    }
    unify(stack);
    unify(downs);
  }
}

void Lowering::run() {
  for (index_ = 0; index_ < std::ssize(graph.nodes());) {
    if (!runs_here(index_) || is_one_of<op::Experts>(node(index_).op) ||
        std::ranges::count(node(index_).inputs, host_node_, &Value::node) > 0)
      finish_host_experts();
    enter_device(part().node_devices[index_]);
    space_ = spaces_[index_];
    index_ = lower(index_);
  }
  finish_host_experts();
  space_ = kLogitRows;
  auto outputs = graph.outputs();
  outputs.emplace(kMainOutput, Value{index_ - 1, graph.nodes().back().width});
  for (const auto& [name, value] : outputs) {
    device_ = results_[value.node].buffer->device;
    Program::Output output{input(value), value.width};
    if (name == kMainOutput && part().ranks > 1) output = gather_logits(*this, output);
    Buffer& buffer = *output.view.buffer;
    buffer.is_output = true;
    buffer.last_stage = INT_MAX;
    if (program_.is_pipelined) buffer.first_stage = 0;
    program_.outputs[name] = output;
  }
  keep_rows_in_shared_memory();
}

// In a pipeline, all that later nodes read is copied at once. That frees the device before for the next
// microbatch.
void Lowering::enter_device(int device) {
  if (std::exchange(device_, device) == device || !program_.is_pipelined) return;
  for (int earlier = 0; earlier < index_; ++earlier) {
    if (!users_[earlier].empty() && users_[earlier].back() >= index_)
      results_[earlier] = brought_here({earlier, node(earlier).width});
  }
}

void Lowering::start_host_experts(int index, const View& input, const View& output,
                                  std::function<void()> finish) {
  begin_stage({device_, space_, Stage::Kind::kMark});
  if (offloaded_experts(index) == 0) return;
  const int layer = program_.host_experts.add(std::get<op::Experts>(node(index).op), offloaded_experts(index),
                                              node(index).inputs[1].width / 2);
  host_node_ = index;
  finish_host_experts_ = [=, this, finish = std::move(finish)] {
    begin_stage({device_, space_, Stage::Kind::kHostExperts, nullptr, input.buffer, output.buffer, layer});
    use(input);
    use(output);
    finish();
  };
}

void Lowering::finish_host_experts() {
  if (finish_host_experts_) std::exchange(finish_host_experts_, nullptr)();
}

int Lowering::lower(int index) {
  const Op& op = node(index).op;
  if (is_one_of<op::Linear>(op)) return lower_linear(*this, index);
  (is_one_of<op::GroupedLinear>(op)                                   ? lower_grouped_linear
   : is_one_of<op::AllReduce>(op)                                     ? lower_all_reduce
   : is_one_of<op::Experts>(op)                                       ? lower_experts
   : is_one_of<op::Embed, op::NgramEmbed>(op)                         ? lower_embed
   : is_one_of<op::Indexer, op::SparseAttention, op::Compress>(op)    ? lower_sparse
   : is_one_of<op::PreviousRow>(op)                                   ? lower_previous_row
   : is_one_of<op::KvWrite>(op)                                       ? lower_kv_write
   : is_one_of<op::Attention, op::MaskedAttention>(op)                ? lower_attention
   : is_one_of<op::CausalConv, op::GatedDelta, op::SelectiveScan>(op) ? lower_recurrent
                                                                      : lower_rowwise)(*this, index);
  return index + 1;
}

void Lowering::refuse(const std::string& detail) const {
  throw Unsupported("the CUDA backend cannot run this model's " + std::string(info(node(index_).op).name) +
                    " op" + (detail.empty() ? "" : " with " + detail));
}

CachePlan::Layer Lowering::cache_layer(int cache) const {
  CachePlan::Layer layer = program_.cache.layers[cache];
  layer.shape.page_bytes = static_cast<int64_t>(cache_part().groups[layer.group].block_bytes);
  return layer;
}

ListId Lowering::row_list() const {
  const RowNeeds& needs = device().row_needs[space_];
  return device().row_lists[space_].emplace(device().lists.add(
      "rows " + std::to_string(space_), 2,
      [&needs, space = space_, device = device_](const StepRows& rows, ListId first, StepLists& lists) {
        write_rows(rows.of[space], needs, device, first, lists);
      }));
}

bool Lowering::runs_here(int index) const {
  return index < std::ssize(spaces_) && spaces_[index] == space_ && part().node_devices[index] == device_;
}

bool Lowering::feeds_only(int index, int user) const { return users_[index] == std::vector{user}; }

// As in vLLM it is bf16, which halves the traffic. A table's rows go exactly, since some hold experts'
// numbers.
Dtype Lowering::term_dtype(int index) const {
  const auto* embed = std::get_if<op::Embed>(&node(node(index).inputs[0].node).op);
  const bool is_inexact = embed != nullptr && embed->table->encoding().codes != Encoding::Codes::kBF16;
  return precision.float32 || is_inexact ? Dtype::kF32 : Dtype::kBF16;
}

std::optional<Dtype> Lowering::gemm_input(int user, int index) const {
  if (!runs_here(user) || node(user).inputs[0].node != index) return std::nullopt;
  if (const auto* linear = std::get_if<op::Linear>(&node(user).op))
    return source(linear->projection).packing.input;
  if (is_one_of<op::AllReduce>(node(user).op)) return term_dtype(user);
  const auto* moe = std::get_if<op::Experts>(&node(user).op);
  if (moe == nullptr || offloaded_experts(user) > 0 || node(user).inputs[1].node == index)
    return std::nullopt;
  return source(moe->experts.front().up).packing.input;
}

View Lowering::output(int index) {
  const Node& own = node(index);
  std::set<Dtype> read_as;
  for (const int user : users_[index]) read_as.insert(gemm_input(user, index).value_or(Dtype::kF32));
  // These read back what they write, or write a number at a time.
  const bool needs_floats =
      is_one_of<op::Embed, op::TopKRouter, op::Indexer>(own.op) || info(own.op).has_state_slot();
  const Dtype dtype = read_as.size() == 1 && !needs_floats ? *read_as.begin() : Dtype::kF32;

  // A soft cap on the logits is three such ops, and each buffer would take hundreds of megabytes.
  if (own.width > kMaxBlockColumns && dtype == Dtype::kF32 && is_one_of<op::Scale, op::Activate>(own.op) &&
      feeds_only(own.inputs[0].node, index))
    return results_[index] = input(own.inputs[0]);
  return results_[index] = rows(own.width, dtype);
}

View Lowering::rows(int width, Dtype dtype, int copies) {
  const int stride = round_up(round_up(width, 16) * bytes_of(dtype), 128);
  return {&program_.buffers.emplace_back(Buffer{
              device_, space_, stride, static_cast<size_t>(stride) * std::max(1, max_rows()) * copies}),
          0, dtype};
}

View Lowering::scratch(size_t bytes) {
  return {bytes == 0 ? nullptr : &program_.buffers.emplace_back(Buffer{device_, space_, 0, bytes})};
}

View Lowering::draft_rows(int width) {
  const View view = rows(width, Dtype::kF32);
  view.buffer->bytes = static_cast<size_t>(view.buffer->stride) * std::max(1, program_.max_draft_rows);
  view.buffer->first_stage = 0;
  view.buffer->last_stage = INT_MAX;
  return view;
}

View Lowering::discarded_draft_rows(int width) {
  View& view = discarded_[{device_, width}];
  if (view.buffer == nullptr) view = draft_rows(width);
  return view;
}

// In the space in which it was computed.
View Lowering::brought_here(Value value) {
  const View source = results_[value.node];
  if (source.buffer->device == device_) return source;
  View& copy = copies_[{value.node, device_, source.buffer->space, Dtype::kF32}];
  if (copy.buffer != nullptr) return copy;
  const Buffer& far = *source.buffer;
  copy = {&program_.buffers.emplace_back(Buffer{device_, far.space, far.stride, far.bytes}), source.offset};
  begin_stage({device_, far.space, Stage::Kind::kTransfer, nullptr, source.buffer, copy.buffer});
  use(source);
  use(copy);
  return copy;
}

View Lowering::input(Value value, Dtype dtype) {
  const View source = brought_here(value);
  const bool is_gathered = source.buffer->space != space_;
  if (!is_gathered && source.dtype == dtype) return source;
  View& copy = copies_[{value.node, device_, space_, dtype}];
  if (copy.buffer == nullptr) {
    copy = rows(value.width, dtype);
    add_row_op({{is_gathered ? RowOp::Kind::kGather : RowOp::Kind::kCopy, value.width}, {source}, copy});
  }
  return copy;
}

void Lowering::begin_stage(Stage stage) { program_.stages.push_back(std::move(stage)); }

void Lowering::use(const View& view) {
  if (view.buffer == nullptr) return;
  view.buffer->last_stage = std::max(view.buffer->last_stage, static_cast<int>(program_.stages.size()) - 1);
  view.buffer->first_stage = std::min(view.buffer->first_stage, view.buffer->last_stage);
}

void Lowering::add_stage(std::initializer_list<View> used, std::function<void(const Launch&)> launch) {
  begin_stage({device_, space_, Stage::Kind::kLaunch, std::move(launch)});
  for (const View& view : used) use(view);
}

void Lowering::add_accept_stage(std::function<void(const Launch&)> launch) {
  program_.accept_stages.push_back({device_, space_, Stage::Kind::kLaunch, std::move(launch)});
}

void Lowering::add_row_op(PlannedRowOp planned) {
  const auto open = row_stages_.find(static_cast<int>(program_.stages.size()) - 1);
  const bool joins = open != row_stages_.end() && program_.stages.back().device == device_ &&
                     program_.stages.back().space == space_ && open->second->ops.size() < kMaxRowOps &&
                     is_wide(open->second->ops.front().op) == is_wide(planned.op);
  if (!joins) {
    const auto stage = std::make_shared<RowStage>(RowStage{row_list()});
    row_stages_[static_cast<int>(program_.stages.size())] = stage;
    add_stage({}, [stage](const Launch& launch) { stage->launch(launch); });
  }
  for (const View& view : {planned.inputs[0], planned.inputs[1], planned.output}) use(view);
  row_stages_.rbegin()->second->ops.push_back(std::move(planned));
}

void Lowering::keep_rows_in_shared_memory() {
  for (Buffer& buffer : program_.buffers) {
    if (buffer.first_stage != buffer.last_stage || !row_stages_.contains(buffer.first_stage)) continue;
    RowStage& stage = *row_stages_[buffer.first_stage];
    if (stage.shared_bytes + buffer.stride > kMaxRowSharedBytes) continue;
    buffer.shared_offset = std::exchange(stage.shared_bytes, stage.shared_bytes + buffer.stride);
  }
}

}  // namespace sluice::cuda
