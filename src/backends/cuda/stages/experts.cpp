// A MoE layer: sort the assignments by expert, two grouped GEMMs, and the weighted sum in the order of the
// ranks.
#include <algorithm>

#include "backends/cuda/stages/gemm.h"

namespace sluice::cuda {
namespace {

Routing add_sort(Lowering& lowering, const View& choices, int experts, int top_k) {
  Routing routing{experts, top_k};
  int most_tiles = 1;
  for (int rows = 1; rows <= lowering.max_rows(); ++rows)
    most_tiles = std::max(most_tiles, routing.token_tiles(rows).count);
  routing.tiles = lowering.scratch(most_tiles * sizeof(ExpertTile));
  routing.assignments = lowering.scratch(sizeof(int) * lowering.max_rows() * top_k);
  lowering.add_stage(
      {choices, routing.tiles, routing.assignments}, [=, rows = lowering.row_list()](const Launch& launch) {
        static const Kernel kernel{"moe", "sort_experts"};
        const TokenTiles tokens = routing.token_tiles(launch.rows);
        const SortExpertsParams params{launch.list<Row>(rows),
                                       launch.rows_of(choices),
                                       top_k,
                                       experts,
                                       kGemmTiles[tokens.tile].tokens,
                                       tokens.count,
                                       launch.scratch<ExpertTile>(routing.tiles),
                                       launch.scratch<int>(routing.assignments)};
        launch.run({kernel, {1, 1, 1}, kSortThreads, 2 * experts * static_cast<int>(sizeof(int)), &params});
      });
  return routing;
}

}  // namespace

void lower_experts(Lowering& lowering, int index) {
  const Node& node = lowering.node(index);
  const auto& moe = std::get<op::Experts>(node.op);
  const op::Experts::Expert& first = moe.experts.front();
  const bool is_gated = first.gate.weight != nullptr;
  const int top_k = node.inputs[1].width / 2;
  if (moe.experts.size() > kMaxRouterExperts)
    lowering.refuse("more than " + std::to_string(kMaxRouterExperts) + " experts");

  std::vector<MatrixPart> ups;
  std::vector<MatrixPart> downs;
  for (const auto& [gate, up, down] : moe.experts) {
    const Projection& stored = lowering.source(up).projection;
    ups.push_back(is_gated ? MatrixPart{lowering.source(gate).projection, stored} : MatrixPart{stored});
    downs.push_back({lowering.source(down).projection});
  }
  const Packing& up_packing = lowering.source(first.up).packing;
  const Packing& down_packing = lowering.source(first.down).packing;
  Weights& weights = lowering.device().weights;

  const View input = lowering.input(node.inputs[0], up_packing.input);
  const View choices = lowering.input(node.inputs[1]);
  const View inner = lowering.rows(first.up.weight->rows(), down_packing.input, top_k);
  const View results = lowering.rows(node.width, Dtype::kF32, top_k);
  const Routing routing = add_sort(lowering, choices, static_cast<int>(moe.experts.size()), top_k);
  add_gemm(lowering,
           {.weights = weights.add_matrix(std::move(ups), up_packing),
            .input = input,
            .output = inner,
            .epilogue = is_gated ? Epilogue::kGlu : Epilogue::kActivate,
            .gating = gating_params(is_gated ? moe.gating : Gating{moe.gating.activation}),
            .routing = routing,
            .input_weights = moe.weight_on_input
                                 ? View{choices.buffer, choices.offset + top_k * bytes_of(Dtype::kF32)}
                                 : View{}});
  add_gemm(lowering, {.weights = weights.add_matrix(std::move(downs), down_packing),
                      .input = inner,
                      .output = results,
                      .routing = routing,
                      .input_is_routed = true});

  RowOp combine{RowOp::Kind::kCombineExperts, node.width};
  combine.combine = {top_k, results.buffer->stride / bytes_of(Dtype::kF32), !moe.weight_on_input};
  lowering.add_row_op(
      {combine, {results, choices}, lowering.output(index), [top_k](const Launch&, RowOp& op) {
         op.inputs[0].rows.stride *= top_k;
       }});
}

}  // namespace sluice::cuda
