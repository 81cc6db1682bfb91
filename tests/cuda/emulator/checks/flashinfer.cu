// FlashInfer's attention kernels, unchanged, for heads of 128. The host's part only fills in their
// parameters.
#include <cstring>
#include <flashinfer/attention/decode.cuh>
#include <flashinfer/attention/default_decode_params.cuh>
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
#include <flashinfer/attention/variants.cuh>

using namespace flashinfer;

constexpr int kHeadSize = 128;
constexpr int kPageSize = 32;
using Windowed = DefaultAttention<false, true, false, false>;

// The tiles that it chooses on an H100: 128 query rows for long prompts, and 16 for decoding.
template <int kRows, int kMmaRows, int kMmaKeys, int kRowWarps>
using Tile = KernelTraits<MaskMode::kCausal, kRows, kMmaRows, kMmaKeys, kHeadSize / 16, kHeadSize / 16,
                          kRowWarps, 4 / kRowWarps, PosEncodingMode::kNone, nv_bfloat16, nv_bfloat16,
                          nv_bfloat16, float, int32_t, Windowed>;
using LongTile = Tile<128, 2, 4, 4>;
using ShortTile = Tile<16, 1, 2, 1>;
using Prefill = BatchPrefillPagedParams<nv_bfloat16, nv_bfloat16, nv_bfloat16, int32_t>;
template __global__ void flashinfer::BatchPrefillWithPagedKVCacheKernel<true, LongTile, Prefill>(
    const __grid_constant__ Prefill);
template __global__ void flashinfer::BatchPrefillWithPagedKVCacheKernel<true, ShortTile, Prefill>(
    const __grid_constant__ Prefill);

// Four query heads to a KV head, with an fp8 cache.
using Decode = SingleDecodeParams<half, __nv_fp8_e4m3, half>;
template __global__ void flashinfer::SingleDecodeWithKVCacheKernel<
    PosEncodingMode::kNone, 2, 1, 16, 8, 4, 4, Windowed, Decode>(const __grid_constant__ Decode);

extern "C" int prefill_shared_bytes(int rows) {
  return rows == 128 ? sizeof(LongTile::SharedStoragePaged) : sizeof(ShortTile::SharedStoragePaged);
}

extern "C" void prefill_parameters(void* out, nv_bfloat16* q, nv_bfloat16* k, nv_bfloat16* v, nv_bfloat16* o,
                                   int32_t* pages, int32_t* page_offsets, int32_t* last_page_lengths,
                                   int32_t* query_offsets, int32_t* sequence_of_block, int32_t* tile_of_block,
                                   int32_t* split_of_block, int32_t* split_length, int sequences, int heads,
                                   int kv_heads, int window) {
  const paged_kv_t<nv_bfloat16, int32_t> cache(kv_heads, kPageSize, kHeadSize, sequences, QKVLayout::kNHD, k,
                                               v, pages, page_offsets, last_page_lengths);
  Prefill parameters(q, cache, nullptr, query_offsets, nullptr, nullptr, o, nullptr, nullptr, heads,
                     heads * kHeadSize, kHeadSize, window, 0, 1 / std::sqrt(float{kHeadSize}), 1, 1);
  parameters.o_indptr = query_offsets;
  parameters.request_indices = sequence_of_block;
  parameters.qo_tile_indices = tile_of_block;
  parameters.kv_tile_indices = split_of_block;
  parameters.kv_chunk_size_ptr = split_length;
  std::memcpy(out, &parameters, sizeof parameters);
}

extern "C" void decode_parameters(void* out, half* q, __nv_fp8_e4m3* k, __nv_fp8_e4m3* v, half* o, int length,
                                  int heads, int kv_heads, int window) {
  Decode parameters(q, k, v, o, nullptr, length, heads, kv_heads, QKVLayout::kNHD, kHeadSize, window, 0,
                    1 / std::sqrt(float{kHeadSize}), 1, 1);
  parameters.kv_chunk_size = length;
  std::memcpy(out, &parameters, sizeof parameters);
}
