// The operations that models are made of. Each makes one value, [rows, width] of f32 with a row for each
// token. The interpreter in tests/backend is their plain definition.
#pragma once

#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "graph/matrix.h"

namespace sluice {

enum class Activation {
  kSilu,
  kGeluTanh,
  kGeluErf,
  kRelu,
  kSigmoid,
  kTanh,
  kRelu2,  // relu(x) squared
  kSoftplus,
  kIdentity,
  kSignedSqrt,  // sign(x) * sqrt(max(|x|, 1e-6))
};

// activation(gate) * up, as in SwiGLU and GeGLU. With a `limit` it takes one of the forms below, where g is
// `gate` held below the limit and u is `up` held within it.
struct Gating {
  enum class Form {
    kGptOss,       // g * sigmoid(1.702 * g) * (u + 1)
    kClampBefore,  // activation(g) * u
    kClampAfter,   // min(activation(gate), limit) * u
  };
  Activation activation = Activation::kSilu;
  float limit = 0;
  Form form = Form::kGptOss;
};

struct Projection {
  MatrixPtr weight;
  std::vector<float> bias;  // empty for none
};

// The keys and values of one attention layer.
struct KvCache {
  enum class Values {
    kSeparate,
    kInKeys,  // a value is the first `value_dim` columns of its key, as with MLA's latent
    kNone,    // an Indexer's cache
  };
  int heads = 0;
  int head_dim = 0;
  int window = 0;  // sliding window, the token itself included; 0 for full attention
  // Graph::add_cache replaces 0 with head_dim, unless there are no values.
  int value_dim = 0;
  bool chunked = false;  // Llama 4's chunked attention: a window starts at each multiple of `window`
  Values values = Values::kSeparate;
  // It has one entry for this many positions, which the last of them writes. Entry `i` can be read from that
  // position on.
  int compress_ratio = 1;
};

namespace op {

// () -> the table's row for the token, or for its position.
struct Embed {
  MatrixPtr table;
  bool by_position = false;
  // If `vocab_size` is set, the table is one rank's rows of that many, from `first_token`. Other tokens give
  // zeros.
  int first_token = 0;
  int vocab_size = 0;
};

// (x)
struct Linear {
  Projection projection;
  bool keep_precision = false;  // it is small and sensitive, so --quantization leaves it alone
};

// (x) A block-diagonal Linear: each group projects its own run of x's columns.
struct GroupedLinear {
  std::vector<Projection> groups;  // alike in shape and encoding
};

// (a, b, ...) Divides each input into `groups` equal runs, such as heads, and joins the first runs of all
// the inputs, then the second runs, and so on.
struct Concat {
  int groups = 1;
};

// (x) -> these columns of x.
struct Columns {
  std::vector<int> indices;
};

// (x) Normalizes each run of `width` columns, then applies `weight` and `bias`, which are `width` long or
// empty. RMSNorm; LayerNorm when `centre` is set.
struct Norm {
  int width = 0;
  float epsilon = 0;
  std::vector<float> weight;
  std::vector<float> bias;
  bool centre = false;
};

// () -> scale * cos(position * frequency) for each frequency, then the sines likewise.
struct RopeCosSin {
  std::vector<float> frequencies;
  float scale = 1;
  int position_offset = 0;  // is added to the position
};

// (x, angles) In each head, rotates the pair (i, i + pair_distance) by angle i. Other columns pass unchanged.
struct Rope {
  int head_dim = 0;
  int pair_distance = 0;
  int first = 0;             // the column of a head from which pairs are counted
  bool interleaved = false;  // pair i is (2i, 2i + 1) instead, as in GPT-J
};

// (x)
struct Activate {
  Activation activation = Activation::kSilu;
};

// (gate, up) A narrower gate has one column for each run of up's, such as a head.
struct Glu {
  Gating gating;
};

// (a, b)
struct Add {};

// (x)
struct Scale {
  float factor = 1;
};

// (x) -> x * weight + bias, column by column. Either may be empty.
struct Affine {
  std::vector<float> weight;
  std::vector<float> bias;
};

// (x) -> x * (1 + beta * log(1 + floor((position + offset) / period))): Llama 4's attention temperature.
struct PositionScale {
  float beta = 0;
  int period = 0;
  int offset = 0;
};

// (x) Reads a row as [outer, count, inner], and sums over the middle axis.
struct Sum {
  int outer = 1;
  int count = 0;
};

// (weights, x) Mixes the residual streams of hyper-connections. x is `streams` equal runs, `weights` is
// [streams, results], and run j of the result is the sum over i of weights[i][j] * x[i].
struct MixStreams {
  int streams = 0;
};

// (logits of [size, size]) -> a nearly doubly stochastic matrix. It takes each row's softmax and adds
// epsilon. Then it divides by (sum + epsilon) the columns, the rows, the columns and so on, ending when the
// columns have had `iterations` turns.
struct Sinkhorn {
  int size = 0;
  int iterations = 0;
  float epsilon = 0;
};

// (keys, values), or (keys) where the cache has no separate values. Stores them; the result has no columns.
// An encoder's layers, which need theirs for only one step, may share a cache.
struct KvWrite {
  int cache = 0;
};

// (queries) Causal attention over a cache that an earlier KvWrite has filled. Consecutive query heads share a
// KV head (GQA).
struct Attention {
  int cache = 0;
  float scale = 1;
  std::vector<float> sinks;  // for each query head, one more logit in the softmax; or empty
  float soft_cap = 0;        // if set, a scaled score s becomes soft_cap * tanh(s / soft_cap)
};

// (queries, weights) or (queries) -> the numbers of the cache's `top_k` best entries, ascending, and then -1
// where there are fewer. This is DeepSeek's lightning indexer. The cache has one head, and an entry's score
// is the sum over the query heads of weight * relu(query . key). Ties go to the lower number.
struct Indexer {
  int cache = 0;
  int top_k = 0;
  int first_entry = 0;  // those before it are never chosen
};

// (queries, indices) As Attention, over the entries that an Indexer chose. With (queries) alone it is over
// all the entries that can be read.
struct SparseAttention {
  Attention attention;
  // Index i stands for this many entries, from i * block_size. The entries of an incomplete last block are
  // always attended to.
  int block_size = 1;
  std::optional<int> window_cache;  // a second cache of the same shape, whose window joins the same softmax
};

// (x, scores) or (x) Pools each `ratio` consecutive rows into the last of them, and gives zeros in the
// others. Without scores that is their mean. With them, each column is weighted by the softmax over the rows
// of score + position_bias. It keeps the rows that it still needs as state.
struct Compress {
  int ratio = 0;
  int width = 0;  // of the result
  // The inputs are then twice as wide. The second halves of these rows are pooled together with the first
  // halves of the `ratio` rows before them, if there are any.
  bool overlap = false;
  std::vector<float> position_bias;  // [ratio, the inputs' width]; empty if and only if there are no scores
};

// () -> a row of a table for each head, found by hashing the latest tokens. Of the heads, the first
// `heads_per_ngram` hash two tokens, the next three, and so on. The hash is the XOR of token * multiplier,
// going back from this token. Tokens before the sequence, and from the previous `separator` back, count as
// `separator`.
struct NgramEmbed {
  std::vector<MatrixPtr> shards;     // the table's rows, in order
  std::vector<int64_t> multipliers;  // for each token of the longest n-gram
  int heads_per_ngram = 0;
  // A head's row is its offset + hash % its size.
  std::vector<int64_t> head_sizes;
  std::vector<int64_t> head_offsets;
  int separator = 0;
};

// (x) A depthwise convolution over the sequence, then an activation. It keeps the inputs that later tokens
// need as state.
struct CausalConv {
  static constexpr int kMaxTaps = 8;
  int taps = 0;
  std::vector<float> weight;  // [channels, taps]; the last tap multiplies the current token
  std::vector<float> bias;    // for each channel, or empty
  Activation activation = Activation::kSilu;
  int dilation = 1;  // positions from one tap to the next
};

// (qkv, a, b) -> [value_heads * value_dim]. Gated DeltaNet. `qkv` is all queries, then keys, then values. For
// each head, with q and k scaled to unit length (x / sqrt(sum(x * x) + 1e-6)), and q then by 1 /
// sqrt(key_dim):
//
//   S *= exp(-decay_rate * softplus(a + dt_bias));  S += sigmoid(b) * (v - S k) k^T;  y = S q
//
// Consecutive value heads share a key head.
struct GatedDelta {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  std::vector<float> decay_rate;  // exp(A_log), for each value head
  std::vector<float> dt_bias;
  // Kimi Delta Attention: `a` and dt_bias are [value_heads, key_dim], so each column of S has its own decay.
  bool channel_decay = false;
};

// (xbc, dt) -> [heads * head_dim]. Mamba-2's selective scan. `xbc` is x, then B and C, which are each
// [groups, state_dim]. For each head, with d = softplus(dt + dt_bias) held within [dt_min, dt_max]:
//
//   S = S * exp(-decay_rate * d) + d * x B^T;  y = S C + skip * x
//
// Consecutive heads share a group.
struct SelectiveScan {
  int heads = 0;
  int head_dim = 0;
  int groups = 0;
  int state_dim = 0;
  std::vector<float> decay_rate;  // exp(A_log), for each head, like the next two
  std::vector<float> dt_bias;
  std::vector<float> skip;  // D
  float dt_min = 0;
  float dt_max = std::numeric_limits<float>::infinity();
};

// (logits) -> the numbers of the `top_k` experts with the highest scores, then their weights, which are those
// scores. Ties go to the lower number. With (logits, numbers) the experts are given: hash routing.
struct TopKRouter {
  enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };
  int top_k = 0;
  bool renormalize = true;           // the weights are divided by their sum + epsilon
  std::vector<float> expert_scales;  // then multiply the weights; or empty
  Scoring scoring = Scoring::kSoftmax;
  std::vector<float> correction_bias;  // is added to the scores for the choice alone; or empty
  // The experts are in equal groups. Only the `top_groups` whose best two have the highest sum are chosen
  // from.
  int groups = 1;
  int top_groups = 1;
  float epsilon = 1e-20F;  // not with kSoftmax
};

// (x, route) -> a MoE layer, as vLLM's FusedMoE: the weighted sum of down(gating(gate(x), up(x))) over the
// chosen experts.
struct Experts {
  struct Expert {
    Projection gate;  // without a weight, the expert is down(activation(up(x)))
    Projection up;
    Projection down;
  };
  std::vector<Expert> experts;  // alike in shapes and encodings
  Gating gating;
  bool weight_on_input = false;  // an expert's weight multiplies x, not its result. There are no biases then.
  // If `total_experts` is set, the router chooses among that many, and these are those from `first_expert`.
  // The others add nothing.
  int first_expert = 0;
  int total_experts = 0;
};

// (x) -> x at the position before. It keeps nothing: the first row of a chunk takes
// StepSequence::previous_hidden_states.
struct PreviousRow {};

// (x)
struct Clamp {
  float low = 0;
  float high = 0;
};

// The next four read the sequence's inputs_embeds.

// () -> `width` columns, from `first`, of this position's input embedding.
struct InputEmbeds {
  int first = 0;
  int width = 0;
};

// (x) -> this position's input embedding, or x where it has none.
struct MergeEmbeddings {};

// () -> Qwen's multimodal RoPE. As RopeCosSin, but each frequency uses the temporal, row or column position.
// An image has one temporal position, from which its rows and columns count. For text all three are equal,
// and continue from the highest so far.
struct MRope {
  enum Axis { kTime, kRow, kColumn };
  RopeCosSin angles;
  std::vector<Axis> axes;  // for each frequency
};

// (queries) As Attention, with a mask that is not causal. An encoder's rows are the first of inputs_embeds.
struct MaskedAttention {
  enum class AttentionMask {
    kBidirectional,         // the rows of one image or encoder input all attend to each other
    kCrossAttention,        // every row attends to the encoder's rows only
    kDecoderSelfAttention,  // causal, without the encoder's rows
  };
  Attention attention;
  AttentionMask mask = AttentionMask::kBidirectional;
  int radius = 0;  // if set, kBidirectional reaches only this many positions to either side
  // [heads, 2 * D + 1], or empty. Entry D + clamp(key's position - query's, -D, D) is added to the scaled
  // score.
  std::vector<float> position_bias;
};

// (y, x) -> y + up(down(x)), with the sequence's LoRA weights for this site; or y if it has none.
struct Lora {
  int site = 0;
};

// (x) -> the sum of x over all tensor-parallel ranks. `sum` does that in place, for any whole
// rows.
struct AllReduce {
  std::function<void(std::span<float>)> sum;
};

}  // namespace op

using Op =
    std::variant<op::Embed, op::Linear, op::Columns, op::Norm, op::RopeCosSin, op::Rope, op::Activate,
                 op::Glu, op::Add, op::Scale, op::KvWrite, op::Attention, op::CausalConv, op::GatedDelta,
                 op::TopKRouter, op::Experts, op::Clamp, op::InputEmbeds, op::MergeEmbeddings, op::MRope,
                 op::MaskedAttention, op::Lora, op::AllReduce, op::GroupedLinear, op::Concat, op::Affine,
                 op::PositionScale, op::Sum, op::MixStreams, op::Sinkhorn, op::Indexer, op::SparseAttention,
                 op::Compress, op::NgramEmbed, op::SelectiveScan, op::PreviousRow>;

}  // namespace sluice
