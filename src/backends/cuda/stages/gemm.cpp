#include "backends/cuda/stages/gemm.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

// An H100's. It is a constant so that a model has the same splits, and so the same sums, on every card.
constexpr int kMultiprocessors = 132;
constexpr int kMaxSplits = 9;  // which gives 1,024 outputs a block on every SM
constexpr int kLeastRecordsInSplit = 3;

TokenTiles token_tiles(const Gemm& gemm, int rows) {
  if (gemm.routing) return gemm.routing->token_tiles(rows);
  const int tile = rows <= kGemmTiles[0].tokens ? 0 : rows <= kGemmTiles[1].tokens ? 1 : 2;
  return {tile, gemm.groups * ceil_div(rows, kGemmTiles[tile].tokens)};
}

int stacked(const Gemm& gemm) { return gemm.routing ? gemm.routing->experts : gemm.groups; }

std::array<int, 3> grid_of(const Gemm& gemm, TokenTiles tokens, int splits) {
  const int outputs = ceil_div(gemm.weights.rows / stacked(gemm), kGemmTiles[tokens.tile].outputs);
  return {tokens.count, outputs, tokens.count * outputs <= kMultiprocessors ? splits : 1};
}

// As many as give each SM two blocks when one row is decoded.
int choose_splits(const Gemm& gemm) {
  const std::array<int, 3> grid = grid_of(gemm, {0, gemm.routing ? gemm.routing->top_k : gemm.groups}, 1);
  const int records = ceil_div(gemm.weights.packing.packed_columns(gemm.weights.columns), kRecordColumns);
  return std::clamp(std::min(2 * kMultiprocessors / (grid[0] * grid[1]), records / kLeastRecordsInSplit), 1,
                    kMaxSplits);
}

size_t partial_sum_bytes(const Gemm& gemm, int splits, int max_rows) {
  size_t most = 0;
  for (int rows = 1; splits > 1 && rows <= max_rows; ++rows) {
    const TokenTiles tokens = token_tiles(gemm, rows);
    const auto [x, y, z] = grid_of(gemm, tokens, splits);
    most = std::max(
        most, sizeof(float) * x * y * z * kGemmTiles[tokens.tile].outputs * kGemmTiles[tokens.tile].tokens);
  }
  return most;
}

}  // namespace

// The tile suits an expert's average share of the tokens, with some room for the popular ones.
TokenTiles Routing::token_tiles(int rows) const {
  const int total = rows * top_k;
  const int share = std::min(rows, 4 * total / (3 * total_experts));
  const int tile = share <= kGemmTiles[0].tokens ? 0 : share <= kGemmTiles[1].tokens ? 1 : 2;
  return {tile, std::min(total, experts + total / kGemmTiles[tile].tokens)};
}

void add_gemm(Lowering& lowering, const Gemm& gemm) {
  const int splits = choose_splits(gemm);
  const View partial_sums = lowering.scratch(partial_sum_bytes(gemm, splits, lowering.max_rows()));
  const Constant arrivals =
      lowering.device().weights.add(std::vector<unsigned>(splits > 1 ? kMultiprocessors : 0));
  const Format format = gemm.weights.packing.layout.format;
  std::vector<Kernel> kernels;
  for (const GemmTile& tile : kGemmTiles) {
    const std::string module = "gemm_" + std::string(format_name(format));
    kernels.push_back({module, module + "_" + std::to_string(tile.tokens)});
  }

  const Routing routing = gemm.routing.value_or(Routing{.top_k = 1});
  lowering.add_stage(
      {gemm.input, gemm.output, gemm.input_weights, partial_sums, routing.tiles, routing.assignments},
      [=, rows = lowering.row_list()](const Launch& launch) {
        const GemmParams params{.weights = gemm.weights.at(launch.memory.weights, stacked(gemm)),
                                .input = launch.rows_of(gemm.input),
                                .output = launch.rows_of(gemm.output),
                                .rows = launch.list<Row>(rows),
                                .epilogue = gemm.epilogue,
                                .gating = gemm.gating,
                                .splits = splits,
                                .partial_sums = launch.scratch<float>(partial_sums),
                                .arrivals = launch.constant<unsigned>(arrivals),
                                .expert_tiles = launch.scratch<ExpertTile>(routing.tiles),
                                .assignments = launch.scratch<int>(routing.assignments),
                                .assignments_per_input = gemm.input_is_routed ? 1 : routing.top_k,
                                .input_weights = launch.rows_of(gemm.input_weights),
                                .groups = gemm.groups,
                                .group_input_bytes = gemm.group_input_bytes};
        const TokenTiles tokens = token_tiles(gemm, launch.rows);
        launch.run({kernels[tokens.tile], grid_of(gemm, tokens, splits), kGemmThreads,
                    gemm_shared_bytes(format, kGemmTiles[tokens.tile]), &params});
      });
}

}  // namespace sluice::cuda
