// Sorts a step's assignments by expert, so that a grouped GEMM reads each chosen expert once.
#include "backends/cuda/kernels/device.cuh"
#include "backends/cuda/kernels/gemm.h"

namespace sluice::cuda {
namespace {

// The sum over the lanes before this one.
SLUICE_DEVICE int exclusive_sum(int value) {
  int sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int other = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane_index() >= distance) sum += other;
  }
  return sum - value;
}

}  // namespace

// The order within an expert varies from run to run. No token's result depends on its place in a tile.
extern "C" __global__ void __launch_bounds__(kSortThreads)
    sort_experts(const __grid_constant__ SortExpertsParams p) {
  int* counts = reinterpret_cast<int*>(dynamic_shared);
  int* next = counts + p.experts;
  const int total = p.rows.size() * p.top_k;
  const auto expert_of = [&](int assignment) {
    return static_cast<int>(row_of(p.routing, assignment / p.top_k)[assignment % p.top_k]);
  };
  // The others run on another GPU, or on the CPU.
  const auto is_here = [&](int assignment) {
    return static_cast<unsigned>(expert_of(assignment)) < p.experts;
  };
  for (int i = threadIdx.x; i < p.experts; i += kSortThreads) counts[i] = 0;
  for (int i = threadIdx.x; i < p.tiles; i += kSortThreads) p.expert_tiles[i] = {0, 0, 0};
  __syncthreads();
  for (int i = threadIdx.x; i < total; i += kSortThreads) {
    if (is_here(i)) atomicAdd(counts + expert_of(i), 1);
  }
  __syncthreads();

  if (warp_index() == 0) {
    int assignments_before = 0, tiles_before = 0;
    for (int base = 0; base < p.experts; base += kWarpSize) {
      const int expert = base + lane_index();
      const int count = expert < p.experts ? counts[expert] : 0;
      const int tiles = ceil_div(count, p.tile_tokens);
      const int first = assignments_before + exclusive_sum(count);
      ExpertTile* own = p.expert_tiles + tiles_before + exclusive_sum(tiles);
      for (int i = 0; i < tiles; ++i)
        own[i] = {expert, first + i * p.tile_tokens, min(p.tile_tokens, count - i * p.tile_tokens)};
      if (expert < p.experts) next[expert] = first;
      assignments_before += warp_sum(count);
      tiles_before += warp_sum(tiles);
    }
  }
  __syncthreads();
  for (int i = threadIdx.x; i < total; i += kSortThreads) {
    if (is_here(i)) p.assignments[atomicAdd(next + expert_of(i), 1)] = i;
  }
}

}  // namespace sluice::cuda
