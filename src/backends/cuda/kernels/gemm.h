// The layout of packed weights, and the parameters of the kernels that read them.
#pragma once

#include "backends/cuda/kernels/step.h"

namespace sluice::cuda {

// A matrix is cut into records of 16 rows and 64 columns, and the records of the same rows follow each other.
// A record holds its codes in the order in which a warp's lanes give them to `mma` as the A operand, then any
// fifth and sixth bits, then the scales, then the offsets. formats.cuh reads it, and ../packing.cpp writes
// it.
inline constexpr int kRecordRows = 16;
inline constexpr int kRecordColumns = 64;
inline constexpr int kMmaColumns = 16;
inline constexpr int kRecordSteps = kRecordColumns / kMmaColumns;
inline constexpr int kMaxScaleBytes = 256;

enum class Format : int { kBF16, kF16, kE4M3, kUint8, kUint6, kUint5, kUint4, kFp4, kIq4 };

SLUICE_SHARED constexpr int code_bits(Format format) {
  if (format == Format::kBF16 || format == Format::kF16) return 16;
  if (format == Format::kE4M3 || format == Format::kUint8) return 8;
  return format == Format::kUint6 ? 6 : format == Format::kUint5 ? 5 : 4;
}

SLUICE_SHARED constexpr int code_bytes(Format format) {
  return kRecordRows * kRecordColumns * code_bits(format) / 8;
}

struct RecordLayout {
  Format format = Format::kBF16;
  int bytes = 0;
  // 16 << scale_shift columns share a scale. It is a bf16, or with kFp4 a byte. Without `has_scales`, the
  // row's f32 scale is all that there is.
  int scale_shift = 0;
  bool has_scales = false;
  bool has_offsets = false;
  bool e8m0_scales = false;  // or else E4M3, with kFp4
  int zero = 0;              // of kUint4, kUint5 and kUint6

  bool operator==(const RecordLayout&) const = default;
};

struct PackedMatrix {
  const char* records = nullptr;
  const float* row_scales = nullptr;  // these two are padded like the rows
  const float* bias = nullptr;
  RecordLayout layout;
  int rows = 0;     // a multiple of 16; of one expert, where several follow each other
  int columns = 0;  // before padding, and counting all three parts of Dtype::kSplit
};

// A block's share of the product. Its four warps each take their own outputs, for all of its tokens.
struct GemmTile {
  int outputs;
  int tokens;
};
inline constexpr int kGemmThreads = 128;
inline constexpr GemmTile kGemmTiles[] = {{64, 16}, {128, 64}, {128, 128}};

// The least that sm_86, sm_89 and sm_120 let a block have.
inline constexpr int kMaxSharedBytes = 99 * 1024;

SLUICE_SHARED constexpr int record_slot_bytes(Format format) {
  return code_bytes(format) + (code_bits(format) == 16 ? 0 : kMaxScaleBytes);
}

SLUICE_SHARED constexpr int gemm_stage_bytes(Format format, GemmTile tile) {
  return tile.outputs / kRecordRows * record_slot_bytes(format) + tile.tokens * kRecordColumns * 2;
}

// A decode step is bound by how many bytes are in flight, so the smallest tile has as many stages as leave
// room for two blocks on an SM.
SLUICE_SHARED constexpr int gemm_stages(Format format, GemmTile tile) {
  const int fitting = (tile.tokens <= 16 ? 48 * 1024 : kMaxSharedBytes) / gemm_stage_bytes(format, tile);
  const int most = tile.tokens <= 16 ? 8 : 4;
  return fitting < most ? fitting : most;
}

// The results pass through shared memory too, in rows padded against bank conflicts.
SLUICE_SHARED constexpr int gemm_result_stride(GemmTile tile) { return tile.outputs + 4; }

SLUICE_SHARED constexpr int gemm_shared_bytes(Format format, GemmTile tile) {
  const int stages = gemm_stages(format, tile) * gemm_stage_bytes(format, tile);
  const int results = tile.tokens * gemm_result_stride(tile) * 4;
  return stages > results ? stages : results;
}

// Up to one GEMM tile's worth of the tokens that chose an expert.
struct ExpertTile {
  int expert;
  int first;  // in the sorted assignments
  int count;  // 0 for a tile that this step does not need
};

enum class Epilogue : int {
  kNone,
  kActivate,
  kGlu,  // even rows are gates and odd rows are ups, so the output is half as wide
};

// The grid is (tiles of tokens, tiles of outputs, 1 or `splits`).
struct GemmParams {
  PackedMatrix weights;
  Rows input;
  Rows output;
  StepList<Row> rows;
  Epilogue epilogue = Epilogue::kNone;
  GatingParams gating{};

  // Split-K. The weight's shape alone decides `splits`, and their sums are added in order. So a row gets the
  // same bits whether one block takes them in turn or each has its own, and in every tile.
  int splits = 1;
  float* partial_sums = nullptr;
  unsigned* arrivals = nullptr;  // a zero for each tile, which the kernel restores

  // For a grouped GEMM. An assignment is token * top_k + rank, and is also the row of the output.
  const ExpertTile* expert_tiles = nullptr;
  const int* assignments = nullptr;
  int assignments_per_input = 1;
  Rows input_weights;  // if set, a row of weights for each input, by which its assignments are scaled first

  // For a block-diagonal matrix: each of the stacked ones has its own columns of the input and the output,
  // and its own run of the grid's first axis.
  int groups = 1;
  int group_input_bytes = 0;
};

// The grid is (rows, shares of the columns, heads).
struct EmbedParams {
  PackedMatrix table;
  const float* plain_table = nullptr;  // f32 rows of `width`, in place of `table`
  int width = 0;
  bool by_position = false;
  const int* table_rows = nullptr;  // if set, [row, head]; a head's columns are padded to a multiple of 16
  StepList<Row> rows;
  Rows output;
};
inline constexpr int kEmbedThreads = 128;
inline constexpr int kEmbedBlockColumns = kEmbedThreads / 4 * kRecordColumns;

// Sorts a step's assignments by expert. One block, with two ints of shared memory for each expert.
struct SortExpertsParams {
  StepList<Row> rows;
  Rows routing;  // the experts' numbers, as floats
  int top_k = 0;
  int experts = 0;
  int tile_tokens = 0;
  int tiles = 0;
  ExpertTile* expert_tiles = nullptr;
  int* assignments = nullptr;
};
inline constexpr int kSortThreads = 256;

}  // namespace sluice::cuda
