// Linear and GroupedLinear.
#include <algorithm>

#include "backends/cuda/stages/gemm.h"

namespace sluice::cuda {
namespace {

const WeightSource& source_of(const Lowering& lowering, int index) {
  return lowering.source(std::get<op::Linear>(lowering.node(index).op).projection);
}

// The op of node `index`, if it is one of these and can share a stage with the present node.
template <typename Wanted>
const Wanted* op_here(const Lowering& lowering, int index) {
  return lowering.runs_here(index) ? std::get_if<Wanted>(&lowering.node(index).op) : nullptr;
}

bool shares_gemm(const Lowering& lowering, int first, int other) {
  return op_here<op::Linear>(lowering, other) != nullptr &&
         lowering.node(other).inputs[0].node == lowering.node(first).inputs[0].node &&
         source_of(lowering, other).packing == source_of(lowering, first).packing;
}

// Two projections that only the Glu after them reads.
bool starts_glu(const Lowering& lowering, int first) {
  return shares_gemm(lowering, first, first + 1) && op_here<op::Glu>(lowering, first + 2) != nullptr &&
         lowering.feeds_only(first, first + 2) && lowering.feeds_only(first + 1, first + 2) &&
         lowering.node(first).width == lowering.node(first + 1).width;
}

}  // namespace

// Projections of one input, such as q, k and v, are one GEMM. An activation or a Glu after them is its
// epilogue.
int lower_linear(Lowering& lowering, int index) {
  const WeightSource& first = source_of(lowering, index);
  Gemm gemm{.input = lowering.input(lowering.node(index).inputs[0], first.packing.input)};
  std::vector<MatrixPart> parts = {{first.projection}};
  int end = index + 1;
  const auto* activate = op_here<op::Activate>(lowering, end);
  if (starts_glu(lowering, index)) {
    const Node& glu = lowering.node(index + 2);
    parts = {{source_of(lowering, glu.inputs[0].node).projection,
              source_of(lowering, glu.inputs[1].node).projection}};
    gemm.epilogue = Epilogue::kGlu;
    gemm.gating = gating_params(std::get<op::Glu>(glu.op).gating);
    end = index + 3;
  } else if (activate != nullptr && lowering.feeds_only(index, end) &&
             lowering.node(index).width <= kMaxBlockColumns) {
    gemm.epilogue = Epilogue::kActivate;
    gemm.gating = gating_params({activate->activation});
    ++end;
  } else {
    for (; shares_gemm(lowering, index, end) && !starts_glu(lowering, end); ++end)
      parts.push_back({source_of(lowering, end).projection});
  }

  gemm.weights = lowering.device().weights.add_matrix(parts, first.packing);
  gemm.output = parts.size() == 1 ? lowering.output(end - 1) : lowering.rows(gemm.weights.rows, Dtype::kF32);
  for (int i = 0, column = 0; parts.size() > 1 && i < std::ssize(parts); column += parts[i++].padded_rows())
    lowering.set_output(index + i, {gemm.output.buffer, column * bytes_of(Dtype::kF32)});
  add_gemm(lowering, gemm);
  return end;
}

// The kernel wants each group's inputs to start on 16 bytes, and pads its outputs to 16 columns.
void lower_grouped_linear(Lowering& lowering, int index) {
  const Node& node = lowering.node(index);
  const std::vector<Projection>& groups = std::get<op::GroupedLinear>(node.op).groups;
  const int count = static_cast<int>(groups.size());
  const int inputs = node.inputs[0].width / count;
  const int outputs = node.width / count;
  const Packing& packing = lowering.source(groups.front()).packing;
  std::vector<MatrixPart> parts;
  parts.reserve(count);
  for (const Projection& group : groups) parts.push_back({lowering.source(group).projection});

  Gemm gemm{.weights = lowering.device().weights.add_matrix(std::move(parts), packing), .groups = count};
  if (inputs % 8 == 0) {
    gemm.input = lowering.input(node.inputs[0], packing.input);
  } else {
    gemm.input = lowering.rows(count * round_up(inputs, 8), packing.input);
    respace(lowering, lowering.input(node.inputs[0]), gemm.input, count, inputs, inputs, round_up(inputs, 8));
  }
  gemm.group_input_bytes = round_up(inputs, 8) * bytes_of(packing.input);
  const bool is_dense = outputs % kRecordRows == 0;
  gemm.output = is_dense ? lowering.output(index) : lowering.rows(gemm.weights.rows, Dtype::kF32);
  add_gemm(lowering, gemm);
  if (!is_dense)
    respace(lowering, gemm.output, lowering.output(index), count, outputs, round_up(outputs, kRecordRows),
            outputs);
}

}  // namespace sluice::cuda
