// A MoE layer: sort the assignments by expert, two grouped GEMMs, and the weighted sum in the order of the
// ranks. Experts that are offloaded run on the CPU meanwhile, and their sum is added last.
#include <algorithm>

#include "backends/cuda/stages/gemm.h"

namespace sluice::cuda {
namespace {

Routing add_sort(Lowering& lowering, const View& choices, int experts, int total_experts, int top_k) {
  Routing routing{experts, top_k, total_experts};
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

// The router's result, with the experts numbered from this shard's first.
View own_choices(Lowering& lowering, const Value& routed, int first_expert) {
  const View choices = lowering.input(routed);
  if (first_expert == 0) return choices;
  std::vector<float> bias(routed.width);
  std::fill_n(bias.begin(), routed.width / 2, -first_expert);
  const View shifted = lowering.rows(routed.width, Dtype::kF32);
  lowering.add_row_op({{RowOp::Kind::kAffine, routed.width},
                       {choices},
                       shifted,
                       [constant = lowering.device().weights.add(bias)](const Launch& launch, RowOp& op) {
                         op.affine = {1, nullptr, launch.constant(constant)};
                       }});
  return shifted;
}

// Of the layer's first `count` experts.
void add_experts(Lowering& lowering, int index, int count, const View& input, const View& choices,
                 const View& output) {
  const Node& node = lowering.node(index);
  const auto& moe = std::get<op::Experts>(node.op);
  const op::Experts::Expert& first = moe.experts.front();
  const bool is_gated = first.gate.weight != nullptr;
  const int top_k = node.inputs[1].width / 2;

  std::vector<MatrixPart> ups;
  std::vector<MatrixPart> downs;
  for (const auto& [gate, up, down] : std::span(moe.experts).first(count)) {
    const Projection& stored = lowering.source(up).projection;
    ups.push_back(is_gated ? MatrixPart{lowering.source(gate).projection, stored} : MatrixPart{stored});
    downs.push_back({lowering.source(down).projection});
  }
  const Packing& up_packing = lowering.source(first.up).packing;
  const Packing& down_packing = lowering.source(first.down).packing;
  Weights& weights = lowering.device().weights;

  const View inner = lowering.rows(first.up.weight->rows(), down_packing.input, top_k);
  const View results = lowering.rows(node.width, Dtype::kF32, top_k);
  const Routing routing =
      add_sort(lowering, choices, count, std::max<int>(moe.total_experts, moe.experts.size()), top_k);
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
  combine.combine = {top_k, results.buffer->stride / bytes_of(Dtype::kF32), count, !moe.weight_on_input};
  lowering.add_row_op({combine, {results, choices}, output, [top_k](const Launch&, RowOp& op) {
                         op.inputs[0].rows.stride *= top_k;
                       }});
}

View host_rows(Lowering& lowering, int width) {
  const View rows = lowering.rows(width, Dtype::kF32);
  rows.buffer->on_host = true;
  return rows;
}

}  // namespace

void lower_experts(Lowering& lowering, int index) {
  const Node& node = lowering.node(index);
  const auto& moe = std::get<op::Experts>(node.op);
  if (moe.experts.size() > kMaxRouterExperts)
    lowering.refuse("more than " + std::to_string(kMaxRouterExperts) + " experts");
  const int offloaded = lowering.offloaded_experts(index);
  const int kept = static_cast<int>(moe.experts.size()) - offloaded;
  const View input =
      kept == 0 ? View{}
                : lowering.input(node.inputs[0], lowering.source(moe.experts.front().up).packing.input);
  const View choices = own_choices(lowering, node.inputs[1], moe.first_expert);
  if (offloaded == 0) {
    // NCCL wants all ranks' graphs to hold the same collectives, and another rank may offload some of this
    // layer.
    if (lowering.part().ranks > 1 && lowering.part().offload_bytes > 0)
      lowering.start_host_experts(index, {}, {}, {});
    return add_experts(lowering, index, kept, input, choices, lowering.output(index));
  }

  // The router's launch writes the CPU's inputs straight to its memory.
  const int choices_at = HostExpertPlan::choices_column(node.width);
  const View sent = host_rows(lowering, choices_at + node.inputs[1].width);
  lowering.add_row_op({{RowOp::Kind::kCopy, node.width}, {lowering.input(node.inputs[0])}, sent});
  lowering.add_row_op({{RowOp::Kind::kCopy, node.inputs[1].width},
                       {choices},
                       {sent.buffer, choices_at * bytes_of(Dtype::kF32)}});
  const View from_cpu = host_rows(lowering, node.width);
  const View from_gpu = kept == 0 ? View{} : lowering.rows(node.width, Dtype::kF32);
  lowering.start_host_experts(index, sent, from_cpu, [=, &lowering, width = node.width] {
    lowering.add_row_op({{kept == 0 ? RowOp::Kind::kCopy : RowOp::Kind::kAdd, width},
                         {from_cpu, from_gpu},
                         lowering.output(index)});
  });
  if (kept > 0) add_experts(lowering, index, kept, input, choices, from_gpu);
}

}  // namespace sluice::cuda
