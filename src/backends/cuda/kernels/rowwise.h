// Row-wise ops. Consecutive ones are fused into one launch, in which a block takes one row through all of
// them.
#pragma once

#include "backends/cuda/kernels/attention.h"
#include "backends/cuda/kernels/step.h"

namespace sluice::cuda {

// A value that no other launch reads stays in shared memory, at `shared_offset`, and has no `rows.data`.
struct Operand {
  Rows rows;
  int shared_offset = 0;
};

// graph/ops.h says what each computes. Only outputs, and the input of kSumRanks, may be other than f32.
struct RowOp {
  enum class Kind : int {
    // A column of these depends on the same column of the inputs alone, so blocks can share a wide row.
    kCopy,
    kGather,  // as kCopy, from the row's token
    kAdd,
    kAffine,
    kPositionScale,
    kClamp,
    kActivate,
    kGlu,
    kKeepTokens,
    kSumRanks,
    kCombineExperts,

    kGluByRuns,
    kColumns,
    kPlace,  // one input of a Concat
    kMix,    // Sum and MixStreams
    kSinkhorn,
    kNorm,
    kCosSin,
    kRope,
    kKvWrite,
    kRouter,
    kEmbedding,
    kLora,
  };

  struct Affine {
    float factor;
    const float* weight;  // these two may be null
    const float* bias;
  };
  struct PositionScale {
    float beta;
    int period;
    int offset;
  };
  struct Clamp {
    float low;
    float high;
  };
  struct Glu {
    GatingParams gating;
    int run;
  };
  // The first input has the results of the row's experts, `expert_stride` floats apart. An expert whose
  // number is not from 0 to below `experts` runs elsewhere, and has no result.
  struct CombineExperts {
    int top_k;
    int expert_stride;
    int experts;
    bool weighted;
  };
  // The rows of other tokens become zeros.
  struct KeepTokens {
    int first;
    int end;
  };
  // The input is `terms` rows of f32 or bf16, `stride` bytes apart, which are added in order.
  struct SumRanks {
    int64_t stride;
    int terms;
    bool rounds;  // the sum, to bf16
  };
  struct Columns {
    const int* indices;  // a negative one gives 0
  };
  struct Place {
    int input_width;
    int run;
    int first;
    int stride;
  };
  // Run j of the result is the weighted sum over i of the runs j * result_step + i. The weights are the
  // second input, as [count, results], or else ones.
  struct Mix {
    int run;
    int count;
    int result_step;
    bool weighted;
  };
  struct Sinkhorn {
    int size;
    int iterations;
    float epsilon;
  };
  struct Norm {
    int run;
    float epsilon;
    bool centre;
    const float* weight;  // these two may be null
    const float* bias;
  };
  struct CosSin {
    const float* frequencies;
    const int* axes;  // null but for MRope
    float scale;
    int position_offset;
  };
  struct Rope {
    int head_dim;
    int pairs;
    int pair_distance;
    int first;
    bool interleaved;
  };
  struct KvWrite {
    char* data;  // KvLayer's, moved to the keys or the values
    int64_t page_bytes;
    int head_bytes;
    int row_bytes;
    int dim;
    int compress_ratio;
    bool fp8;
    const ListHeader* pages;  // of ints, one for each row
  };
  struct Router {
    enum class Scoring : int { kSoftmax, kSigmoid, kSqrtSoftplus };
    Scoring scoring;
    int experts;
    int groups;
    int top_groups;
    bool renormalize;
    bool given;  // the second input names the experts
    float epsilon;
    const float* expert_scales;  // these two may be null
    const float* correction_bias;
  };
  struct Embedding {
    int first;
    const ListHeader* values;  // of floats; a row that has none takes the input
  };
  struct Lora {
    int site;
    int input_width;
  };

  Kind kind = Kind::kCopy;
  int width = 0;
  Operand inputs[2];
  Operand output;
  union {
    Affine affine;
    PositionScale position_scale;
    Clamp clamp;
    Glu glu;
    CombineExperts combine;
    KeepTokens keep_tokens;
    SumRanks sum_ranks;
    Columns columns;
    Place place;
    Mix mix;
    Sinkhorn sinkhorn;
    Norm norm;
    CosSin cos_sin;
    Rope rope;
    KvWrite kv_write;
    Router router;
    Embedding embedding;
    Lora lora;
  };

  SLUICE_SHARED static constexpr bool is_elementwise(Kind kind) { return kind <= Kind::kCombineExperts; }
};

inline constexpr int kMaxRowOps = 12;
inline constexpr int kMaxRowThreads = 512;
inline constexpr int kRowScratchFloats = 2048;  // a router's scores, or a LoRA's inner values
inline constexpr int kMaxRouterExperts = kRowScratchFloats / 2;
inline constexpr int kMaxRowSharedBytes = 44 * 1024;

// The grid is (rows, shares of the columns). There are several shares only if every op is elementwise.
struct RowwiseParams {
  StepList<Row> rows;
  int count = 0;
  RowOp ops[kMaxRowOps];
};

}  // namespace sluice::cuda
