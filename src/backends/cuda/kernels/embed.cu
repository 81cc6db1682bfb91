// Looks rows up in an embedding table. The table is packed as a GEMM's weights are, so a tied lm_head shares
// it.
#include "backends/cuda/kernels/formats.cuh"

namespace sluice::cuda {
namespace {

// Four lanes take a record, as the four that would hold this row in a GEMM.
template <Format kFormat>
SLUICE_DEVICE void unpack_row(const EmbedParams& p, int row, float* out) {
  using Reader = RecordReader<kFormat>;
  const int k_tiles = ceil_div(p.width, kRecordColumns);
  const int k = (blockIdx.y * kEmbedThreads + threadIdx.x) / 4;
  const int64_t record = static_cast<int64_t>(row / kRecordRows) * k_tiles + min(k, k_tiles - 1);
  const Reader reader(p.table.records + record * p.table.layout.bytes, row % 8 * 4 + threadIdx.x % 4);
  const float scale = p.table.row_scales[row];
  const auto widen = [&](uint32_t bits) {
    return scale * (Reader::kType == Dtype::kF16 ? f16_to_float(bits) : bf16_to_float(bits));
  };
#pragma unroll
  for (int step = 0; step < kRecordSteps; ++step) {
    const uint4 pairs = reader.fragment(step, p.table.layout);
    const bool is_upper = row % kRecordRows >= 8;
    const uint32_t left = is_upper ? pairs.y : pairs.x, right = is_upper ? pairs.w : pairs.z;
    const int column = k * kRecordColumns + step * kMmaColumns;
    if (column >= p.width) continue;
    auto* target = reinterpret_cast<float2*>(out + column) + threadIdx.x % 4;
    target[0] = {widen(left), widen(left >> 16)};
    target[4] = {widen(right), widen(right >> 16)};
  }
}

template <Format... kFormats>
SLUICE_DEVICE void unpack_row_in_any(const EmbedParams& p, int row, float* out) {
  ((p.table.layout.format == kFormats ? unpack_row<kFormats>(p, row, out) : void()), ...);
}

}  // namespace

extern "C" __global__ void __launch_bounds__(kEmbedThreads) embed(const __grid_constant__ EmbedParams p) {
  if (blockIdx.x >= p.rows.size()) return;
  const Row& token = p.rows[blockIdx.x];
  const int row = p.table_rows != nullptr ? p.table_rows[blockIdx.x * gridDim.z + blockIdx.z]
                  : p.by_position         ? token.position
                                          : token.token;
  float* out = row_of(p.output, blockIdx.x) + blockIdx.z * round_up(p.width, kMmaColumns);
  if (p.plain_table == nullptr) {
    using enum Format;
    unpack_row_in_any<kBF16, kF16, kE4M3, kUint8, kUint6, kUint5, kUint4, kFp4, kIq4>(p, row, out);
    return;
  }
  const int end = min(p.width, static_cast<int>(blockIdx.y + 1) * kEmbedBlockColumns);
  for (int i = blockIdx.y * kEmbedBlockColumns + threadIdx.x; i < end; i += kEmbedThreads)
    out[i] = p.plain_table[static_cast<int64_t>(row) * p.width + i];
}

}  // namespace sluice::cuda
