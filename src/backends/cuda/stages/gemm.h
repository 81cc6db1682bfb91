// Plans one launch of the GEMM kernels, for Linear, GroupedLinear and Experts.
#pragma once

#include "backends/cuda/lowering.h"

namespace sluice::cuda {

// How a step's rows are cut into tiles.
struct TokenTiles {
  int tile = 0;  // of kGemmTiles
  int count = 0;
};

struct Routing {
  int experts = 0;
  int top_k = 0;
  int total_experts = 0;  // with those that run elsewhere
  View tiles;
  View assignments;

  // Enough for any choice of experts.
  TokenTiles token_tiles(int rows) const;
};

struct Gemm {
  PlacedMatrix weights;
  View input;
  View output;
  Epilogue epilogue = Epilogue::kNone;
  GatingParams gating{};
  int groups = 1;
  int group_input_bytes = 0;
  std::optional<Routing> routing;
  bool input_is_routed = false;  // it has a row for each assignment, and not for each token
  View input_weights;
};

void add_gemm(Lowering& lowering, const Gemm& gemm);

}  // namespace sluice::cuda
