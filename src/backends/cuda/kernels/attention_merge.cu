// Merges the splits that attention.cu has computed in separate blocks.
#include "backends/cuda/kernels/softmax.cuh"

namespace sluice::cuda {

extern "C" __global__ void __launch_bounds__(kAttentionThreads)
    attention_merge(const __grid_constant__ AttentionParams p) {
  const int heads = p.cache.heads;
  const int parts = ceil_div(p.cache.value_dim, kAttentionThreads);
  for (int item = blockIdx.x; item < p.merges.size() * heads * parts; item += gridDim.x) {
    const AttentionMerge merge = p.merges[item / parts / heads];
    const int kv_head = item / parts % heads;
    const int head = kv_head * p.group + merge.query % p.group;
    const int column = item % parts * kAttentionThreads + threadIdx.x;
    if (column >= p.cache.value_dim) continue;

    const float* partial =
        p.partials + static_cast<int64_t>(merge.first_partial * heads + kv_head) * p.partial_floats;
    SoftmaxTotal total = SoftmaxTotal::of_head(p, head);
    float value = 0;
#pragma unroll 8
    for (int split = 0; split < merge.splits; ++split) {
      const float2 softmax = *reinterpret_cast<const float2*>(partial + p.partial_floats - kSoftmaxFloats);
      value = total.add(softmax.x, softmax.y).merged(value, partial[column]);
      partial += merge.partial_stride * heads * p.partial_floats;
    }
    store(row_of(p.output, merge.query / p.group), p.output.dtype, head * p.cache.value_dim + column,
          value * total.normalizer(p.cache));
  }
}

}  // namespace sluice::cuda
