// What each instruction set provides, and the memory layouts that its kernels read.
//
// This header is compiled with every instruction set's flags, so it holds data only: the linker may keep any
// one copy of an inline function, and that copy might use instructions that the CPU lacks.
#pragma once

#include <cstddef>
#include <cstdint>

#include "executor/step_input.h"
#include "graph/ops.h"

namespace sluice::cpu {

inline constexpr int kQuantBlock = 32;  // activations that share an int8 scale
inline constexpr int kMaxLanes = 16;    // floats in the widest vector

// How a panel holds its codes, as a list of lines. A panel is the weights of Kernels::panel_width outputs,
// interleaved so that each vector lane owns one output and no sum ever crosses lanes.
enum class Packing {
  kF32,  // a line is one column of every output, like the next two
  kF16,
  kE4M3,
  kBF16,       // likewise, but two vectors' outputs alternate, so that one load and two bit ops give both
  kBF16Pairs,  // a line is two columns of every output, for the bf16 dot product
  // In the rest, a line is a 32-bit word of every output, and each quantization block has a word for each bit
  // of a code. Step `s` of a block is its columns 4s to 4s + 3.
  kBits8,         // word s is step s
  kChannelBits8,  // likewise, with one scale for each output
  kBits4,         // word s has step s in its low nibbles and step s + 4 in its high ones
  kFp4,           // as kBits4, like the next
  kIq4,
  kBits5,  // as kBits4; then bit s of each byte of word 4 is step s's fifth bit
  kBits6,  // as kBits4; then bits 2(s % 4) and up of each byte of word 4 + s / 4 are step s's top two
  kBits2,  // bits 2(s % 4) and up of each byte of word s / 4 are step s
  kBits3,  // as kBits2; then bit s of each byte of word 2 is step s's third bit
  // In one stream, a block has a line for every four low bytes of its entries' indices; then, if there are
  // signs, a line with step s's in bit s of each byte; then the indices' remaining bits, in 0 to 2 bytes for
  // each output.
  kCodebook,
};

// The codes of kFp4 are looked up as kDoubledFp4 plus this, which makes them unsigned.
inline constexpr int kFp4Zero = 12;

// The values of kCodebook are looked up plus this, which makes them unsigned.
inline constexpr int kCodebookZero = 64;

// An Encoding's codebook, as the kernels read it.
struct PackedCodebook {
  // An entry's values as indices into `levels`: the first four in the low nibbles of its bytes, and any
  // others in the high ones.
  const uint32_t* entries = nullptr;
  uint8_t levels[16] = {};  // the second half negates the first
  int width = 0;
  bool has_signs = false;
  int high_bits = 0;    // of an index, beyond its low byte
  int block_bytes = 0;  // for each output
  float unit = 1;       // multiplies every scale
};

// Weights are interleaved over this many sequential streams, for the hardware prefetcher: one core reads four
// a third faster than one. Line k of a panel is in stream k % kStreams, and each stream continues through all
// the panels. Codes of two, three, five or six bits use that many streams.
inline constexpr int kStreams = 4;

// First comes a header for each panel, with its scales, offsets, sub-block scales and sub-block offsets, all
// [index][output]. The streams follow.
struct PackedMatrix {
  Packing packing = Packing::kF32;
  int rows = 0;
  int columns = 0;
  int blocks = 0;
  int panels = 0;
  int group_size = 0;      // columns to a scale
  int sub_block_size = 0;  // columns whose products are summed as integers: 16 or 32
  Encoding::SubBlockScales sub_block_scales = Encoding::SubBlockScales::kNone;
  bool f16_scales = false;
  bool offsets = false;
  size_t offsets_at = 0;
  size_t sub_block_scales_at = 0;
  size_t sub_block_offsets_at = 0;
  size_t header_bytes = 0;
  int streams = 0;
  size_t streams_at = 0;
  size_t stream_bytes = 0;
  size_t panel_bytes = 0;  // of one panel in one stream
  uint8_t* data = nullptr;
  const float* bias = nullptr;
  const PackedCodebook* codebook = nullptr;
};

// Activations as integer kernels take them. Entries 0 and 1 of each array are for the halves of the block,
// and entry 2 for the whole.
struct alignas(64) InputBlock {
  int8_t values[kQuantBlock];
  int32_t starts[3];  // initial accumulators, which cancel the weights' zero point
  float sums[3];      // of the rounded activations, for the weights' offsets
  float scale;
};

// Activations as kChannelBits8 takes them: this, and then kTokenBytesPerBlock for each block, which
// kernels/token_inputs.h describes.
struct TokenHeader {
  float scale = 0;
  int32_t sum = 0;  // of the rounded activations, but for the outliers' second bytes
  int32_t outliers = 0;
  int32_t outliers_sum = 0;
};
inline constexpr size_t kTokenBytesPerBlock = kQuantBlock + 8;
// The sum of a longer row might not fit in 32 bits.
inline constexpr int kMaxChannelColumns = 1 << 16;

// A byte for each code, and a scale and an offset for each half.
inline constexpr size_t kScratchPerBlock = kQuantBlock + 4 * sizeof(float);

// output = inputs x matrix^T + bias. The same kernels serve as GEMV for decode and as GEMM for prefill.
struct MatMul {
  const PackedMatrix* matrix = nullptr;
  const uint8_t* const* inputs =
      nullptr;  // a pointer for each row, in the InputFormat that the packing takes
  int rows = 0;
  float* output = nullptr;
  size_t output_stride = 0;
};

// In a KV block, a head's keys are [padded_dim][kBlockTokens] and its values, which follow, are
// [kBlockTokens][padded_value_dim]. kInt16 interleaves each two neighbouring lines of either, and has a scale
// for each key and then one for each value. kInt8 is the same with bytes, and is never gathered.
enum class KvFormat { kF16, kE4M3, kInt16, kF32, kInt8 };
inline constexpr size_t kBlockScaleBytes = sizeof(float) * 2 * kBlockTokens;

// What limits a vector of int16s: its length as well, only its largest element, or the range of an int8.
enum class Bound { kLength, kLargestElement, kByte };

// A latent or sparse cache stores whole entries instead: a key, then any separate value, then kInt16's two
// scales. Attention gathers kBlockTokens of them at a time into the form above, for all of a tile's queries.
struct GatheredEntries {
  const uint8_t* const* entries = nullptr;  // for each slot of the blocks that a kernel is to read
  size_t element_bytes = 0;
  size_t value_at = 0;  // within an entry, like the next
  size_t scales_at = 0;
  uint8_t* block = nullptr;  // room for one block's keys and values, and kBlockScaleBytes after them
};

// Queries of one sequence that share a KV head: a GQA group, over some rows.
struct AttentionTile {
  const uint8_t* head = nullptr;    // in block 0
  const uint8_t* scales = nullptr;  // likewise
  size_t head_bytes = 0;
  size_t block_bytes = 0;
  const BlockId* block_table = nullptr;
  KvFormat format = KvFormat::kF16;
  GatheredEntries gathered;  // if it has entries, they replace the paged blocks above
  int padded_dim = 0;        // a multiple of kMaxLanes, like the next
  int padded_value_dim = 0;
  // The blocks that this thread will go through, before it goes through the same of the next head.
  int first_block = 0;
  int end_block = 0;
  int count = 0;
  // [count][padded_dim], scaled so that a softmax weight is exp2(score). For integers, a query's first half
  // holds it as integers, and the next float is their scale.
  const float* queries = nullptr;
  // Each query attends to the positions from its first to its last. Neither ever descends.
  const int* firsts = nullptr;
  const int* lasts = nullptr;
  float soft_cap = 0;  // scaled as the queries are, like the biases
  // If set, query `i` adds position_bias[bias_rows[i] + d] to a score, where d is the key's position less
  // positions[i], held within bias_distance.
  const float* position_bias = nullptr;
  const int* bias_rows = nullptr;
  const int* positions = nullptr;
  int bias_distance = 0;
};

// A query's online softmax is `padded_value_dim` weighted values, then kMaxLanes partial sums of the weights,
// then the running maximum that the weights are relative to, then padding.
inline constexpr int kSoftmaxExtra = 2 * kMaxLanes;
inline constexpr float kNoScore = -1e30F;

// E4M3 codes are widened by moving their bits into an f16, which reads this many times too small.
inline constexpr float kE4M3Correction = 256;

// One token's step of the gated delta rule, for one head.
struct DeltaStep {
  float* state = nullptr;  // [key_dim][padded_dim]
  int key_dim = 0;
  int value_dim = 0;
  int padded_dim = 0;
  const float* query = nullptr;  // normalized, like the key
  const float* key = nullptr;
  const float* value = nullptr;
  float decay = 0;
  float beta = 0;
  float* output = nullptr;
  const float* channel_decays = nullptr;  // if set, one for each line of the state, in place of `decay`
};

// One token's step of Mamba-2's scan, for one head.
struct ScanStep {
  float* state = nullptr;  // [state_dim][padded_dim]
  int state_dim = 0;
  int head_dim = 0;
  int padded_dim = 0;
  const float* x = nullptr;
  const float* b = nullptr;
  const float* c = nullptr;
  float dt = 0;
  float decay = 0;
  float skip = 0;
  float* output = nullptr;
};

// Unless noted, an output may be one of the inputs.
struct Kernels {
  int lanes;
  int panel_width;

  // Panels [first, end) of a matmul. `scratch` holds kScratchPerBlock bytes for each output and block of
  // one panel.
  void (*matmul)(const MatMul& args, int first, int end, uint8_t* scratch);
  // `zero` is the zero point of the weights that will multiply these inputs.
  void (*quantize_int8)(const float* x, int count, int zero, InputBlock* out);
  void (*quantize_token)(const float* x, int count, uint8_t* out);
  // Null where there is no bf16 dot product.
  void (*to_bf16)(const float* x, int count, uint16_t* out);
  // Saturates, so that the KV cache holds only finite values.
  void (*to_f16)(const float* x, int count, uint16_t* out);
  // Saturates likewise, and returns the scale. Null where there is no int16 dot product.
  float (*to_int16)(const float* x, int count, Bound bound, void* out);

  // Starts each query's online softmax afresh, and takes it over blocks [first, end).
  void (*paged_attention)(const AttentionTile& tile, int first, int end, float* softmaxes);
  // The queries' scores for the first kBlockTokens gathered keys, as [count][kBlockTokens].
  void (*score_keys)(const AttentionTile& tile, float* scores);
  void (*merge_softmax)(const float* part, int padded_dim, float* total);

  // `weight` and `bias` may be null.
  void (*norm)(const float* x, int count, float epsilon, bool centre, const float* weight, const float* bias,
               float* out);
  void (*rope)(float* first, float* second, const float* angles, int pairs);
  void (*activate)(Activation activation, const float* x, int count, float* out);
  void (*glu)(Gating gating, const float* gate, const float* up, int count, float* out);
  void (*add)(const float* a, const float* b, int count, float* out);
  void (*scale)(const float* x, float factor, int count, float* out);
  void (*add_scaled)(const float* x, float factor, int count, float* total);
  void (*exp)(const float* x, int count, float* out);  // of numbers up to 0
  float (*sum)(const float* x, int count);

  // activation(bias + sum of inputs[t] * weights[t]) over `taps` rows. `bias` may be null. The output is none
  // of the inputs.
  void (*causal_conv)(const float* const* inputs, const float* const* weights, int taps, const float* bias,
                      Activation activation, int count, float* out);
  void (*delta_step)(const DeltaStep& step);
  void (*scan_step)(const ScanStep& step);
  // The sum of `rows` rows of values, with each column weighted by the softmax of its scores.
  void (*softmax_pool)(const float* const* values, const float* const* scores, int rows, int count,
                       float* out);
};

}  // namespace sluice::cpu
