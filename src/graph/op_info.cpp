#include "graph/op_info.h"

#include <algorithm>

namespace sluice {
namespace {

using enum OpInfo::State;
using enum OpInfo::Sharding;

OpInfo in_place(OpInfo info) {
  info.in_place = true;
  return info;
}

OpInfo with_state(OpInfo info, int64_t rows, int64_t width) {
  info.state_rows = rows;
  info.state_width = width;
  return info;
}

// An op with no overload below lands here, and so does not compile.
template <typename UnlistedOp>
OpInfo describe(const UnlistedOp&) = delete;

OpInfo describe(const op::Embed&) { return {"Embed", kNone, kCustom}; }
OpInfo describe(const op::Linear&) { return {"Linear", kNone, kCustom}; }
OpInfo describe(const op::Columns&) { return {"Columns", kNone, kCustom}; }
OpInfo describe(const op::Norm&) { return in_place({"Norm", kNone, kCustom}); }
OpInfo describe(const op::RopeCosSin&) { return {"RopeCosSin", kNone, kReplicated}; }
OpInfo describe(const op::Rope&) { return {"Rope", kNone, kCustom}; }
OpInfo describe(const op::Activate&) { return in_place({"Activate", kNone, kElementwise}); }
OpInfo describe(const op::Glu&) { return in_place({"Glu", kNone, kElementwise}); }
OpInfo describe(const op::Add&) { return in_place({"Add", kNone, kElementwise}); }
OpInfo describe(const op::Scale&) { return in_place({"Scale", kNone, kElementwise}); }
OpInfo describe(const op::Clamp&) { return in_place({"Clamp", kNone, kElementwise}); }
OpInfo describe(const op::KvWrite&) { return {"KvWrite", kKvWrite, kCustom}; }
OpInfo describe(const op::Attention&) { return {"Attention", kKvRead, kCustom}; }
OpInfo describe(const op::TopKRouter&) { return {"TopKRouter", kNone, kReplicated}; }
OpInfo describe(const op::Experts&) { return {"Experts", kNone, kCustom}; }
OpInfo describe(const op::PositionScale&) { return in_place({"PositionScale", kNone, kElementwise}); }
OpInfo describe(const op::GroupedLinear&) { return {"GroupedLinear", kNone, kCustom}; }
OpInfo describe(const op::Concat&) { return {"Concat", kNone, kCustom}; }
OpInfo describe(const op::Affine&) { return in_place({"Affine", kNone, kCustom}); }
OpInfo describe(const op::Sum&) { return {"Sum", kNone, kReplicated}; }
OpInfo describe(const op::MixStreams&) { return {"MixStreams", kNone, kReplicated}; }
OpInfo describe(const op::Sinkhorn&) { return {"Sinkhorn", kNone, kReplicated}; }
OpInfo describe(const op::Indexer&) { return {"Indexer", kKvRead, kReplicated}; }
OpInfo describe(const op::SparseAttention&) { return {"SparseAttention", kKvRead, kCustom}; }
OpInfo describe(const op::PreviousRow&) { return {"PreviousRow", kCarried, kReplicated}; }
OpInfo describe(const op::AllReduce&) { return {"AllReduce", kNone, kUnsupported}; }
OpInfo describe(const op::InputEmbeds&) { return {"InputEmbeds", kNone, kReplicated}; }
OpInfo describe(const op::MergeEmbeddings&) { return in_place({"MergeEmbeddings", kNone, kReplicated}); }
OpInfo describe(const op::MRope&) { return {"MRope", kNone, kReplicated}; }
OpInfo describe(const op::MaskedAttention&) { return {"MaskedAttention", kKvRead, kCustom}; }

// An adapter is packed without the graph, so its matrices cannot be sliced to suit a shard.
OpInfo describe(const op::Lora&) { return in_place({"Lora", kNone, kUnsupported}); }

OpInfo describe(const op::CausalConv& op) {
  return with_state({"CausalConv", kConv, kCustom}, int64_t{op.taps - 1} * op.dilation,
                    std::ssize(op.weight) / std::max(op.taps, 1));
}

OpInfo describe(const op::GatedDelta& op) {
  return with_state({"GatedDelta", kRecurrent, kCustom}, int64_t{op.value_heads} * op.key_dim, op.value_dim);
}

OpInfo describe(const op::SelectiveScan& op) {
  return with_state({"SelectiveScan", kRecurrent, kCustom}, int64_t{op.heads} * op.state_dim, op.head_dim);
}

OpInfo describe(const op::Compress& op) {
  const int64_t groups = op.overlap ? 2 : 1;
  return with_state({"Compress", kConv, kReplicated}, groups * op.ratio,
                    (op.position_bias.empty() ? 1 : 2) * groups * op.width);
}

OpInfo describe(const op::NgramEmbed& op) {
  return with_state({"NgramEmbed", kConv, kReplicated}, std::ssize(op.multipliers) - 1, 1);
}

}  // namespace

std::vector<const Projection*> projections_of(const Op& op) {
  std::vector<const Projection*> all;
  if (const auto* linear = std::get_if<op::Linear>(&op)) {
    all.push_back(&linear->projection);
  } else if (const auto* grouped = std::get_if<op::GroupedLinear>(&op)) {
    for (const Projection& group : grouped->groups) all.push_back(&group);
  } else if (const auto* moe = std::get_if<op::Experts>(&op)) {
    for (const auto& [gate, up, down] : moe->experts) {
      if (gate.weight) all.push_back(&gate);
      all.insert(all.end(), {&up, &down});
    }
  }
  return all;
}

OpInfo info(const Op& op) {
  return std::visit([](const auto& known) { return describe(known); }, op);
}

}  // namespace sluice
