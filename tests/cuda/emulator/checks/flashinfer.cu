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

// 128 query rows by 64 keys, in four warps: its tile for long prompts.
using Prefill = BatchPrefillPagedParams<nv_bfloat16, nv_bfloat16, nv_bfloat16, int32_t>;
using Tile =
    KernelTraits<MaskMode::kCausal, 128, 2, 4, kHeadSize / 16, kHeadSize / 16, 4, 1, PosEncodingMode::kNone,
                 nv_bfloat16, nv_bfloat16, nv_bfloat16, float, int32_t, Windowed>;
template __global__ void flashinfer::BatchPrefillWithPagedKVCacheKernel<true, Tile, Prefill>(
    const __grid_constant__ Prefill);

// Four query heads to a KV head, with an fp8 cache.
using Decode = SingleDecodeParams<half, __nv_fp8_e4m3, half>;
template __global__ void flashinfer::SingleDecodeWithKVCacheKernel<
    PosEncodingMode::kNone, 2, 1, 16, 8, 4, 4, Windowed, Decode>(const __grid_constant__ Decode);

// For one sequence. `lists` holds the offsets of its queries (2) and pages (2), the length of its last page,
// its length, a zero for each of its tiles (2), and the tiles' numbers (2). Returns the bytes of shared
// memory.
extern "C" int prefill_parameters(void* out, nv_bfloat16* q, nv_bfloat16* k, nv_bfloat16* v, nv_bfloat16* o,
                                  int32_t* pages, int32_t* lists, int heads, int kv_heads, int window) {
  const paged_kv_t<nv_bfloat16, int32_t> cache(kv_heads, kPageSize, kHeadSize, 1, QKVLayout::kNHD, k, v,
                                               pages, lists + 2, lists + 4);
  Prefill parameters(q, cache, nullptr, lists, nullptr, nullptr, o, nullptr, nullptr, heads,
                     heads * kHeadSize, kHeadSize, window, 0, 1 / std::sqrt(float{kHeadSize}), 1, 1);
  parameters.o_indptr = lists;
  parameters.kv_chunk_size_ptr = lists + 5;
  parameters.request_indices = parameters.kv_tile_indices = lists + 6;
  parameters.qo_tile_indices = lists + 8;
  std::memcpy(out, &parameters, sizeof parameters);
  return sizeof(Tile::SharedStoragePaged);
}

extern "C" void decode_parameters(void* out, half* q, __nv_fp8_e4m3* k, __nv_fp8_e4m3* v, half* o, int length,
                                  int heads, int kv_heads, int window) {
  Decode parameters(q, k, v, o, nullptr, length, heads, kv_heads, QKVLayout::kNHD, kHeadSize, window, 0,
                    1 / std::sqrt(float{kHeadSize}), 1, 1);
  parameters.kv_chunk_size = length;
  std::memcpy(out, &parameters, sizeof parameters);
}
