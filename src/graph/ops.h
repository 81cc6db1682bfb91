// The operations that models are made of. Each makes one value, [rows, width] of f32 with a row for each
// token. tests/backend/interpreter.cpp is their plain definition.
#pragma once

#include <functional>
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
};

// activation(gate) * up. With a `limit`, it is gpt-oss's form instead: g * sigmoid(1.702 * g) * (u + 1),
// where g is `gate` held below the limit and u is `up` held within it.
struct Gating {
  Activation activation = Activation::kSilu;
  float limit = 0;
};

struct Projection {
  MatrixPtr weight;
  std::vector<float> bias;  // empty for none
};

// The keys and values of one attention layer.
struct KvCache {
  int heads = 0;
  int head_dim = 0;
  int window = 0;  // positions a token sees, itself included; 0 for all
};

namespace op {

// () -> the table's row for the token, or for its position.
struct Embed {
  MatrixPtr table;
  bool by_position = false;
};

// (x)
struct Linear {
  Projection projection;
};

// (x) -> these columns of x.
struct Columns {
  std::vector<int> indices;
};

// (x) Normalises each run of `width` columns, then applies `weight` and `bias`, which are `width` long or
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
};

// (x, angles) In each head, turns the pair (i, i + pair_distance) by angle i. Other columns pass unchanged.
struct Rope {
  int head_dim = 0;
  int pair_distance = 0;
};

// (x)
struct Activate {
  Activation activation = Activation::kSilu;
};

// (gate, up) A gate of width 1 applies to every column.
struct Glu {
  Gating gating;
};

// (a, b)
struct Add {};

// (x)
struct Scale {
  float factor = 1;
};

// (keys, values) Stores them; the result has no columns. Layers that need theirs for one step may share a
// cache.
struct KvWrite {
  int cache = 0;
};

// (queries) Causal attention over a cache that an earlier KvWrite has filled. Consecutive query heads share
// a KV head.
struct Attention {
  int cache = 0;
  float scale = 1;
  std::vector<float> sinks;  // for each query head, one more logit in the softmax; or empty
};

// (x) A depthwise convolution over the sequence, then SiLU. It keeps the last `taps - 1` inputs as state.
struct CausalConv {
  static constexpr int kMaxTaps = 8;
  int taps = 0;
  std::vector<float> weight;  // [channels, taps]; the last tap meets the current token
};

// (qkv, a, b) -> [value_heads * value_dim]. `qkv` is all queries, then keys, then values. For each head, with
// q and k scaled to unit length (x / sqrt(sum(x * x) + 1e-6)), and q then by 1 / sqrt(key_dim):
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
};

// (logits) -> the `top_k` likeliest experts' numbers, then their weights. Ties go to the lower number.
struct TopKRouter {
  int top_k = 0;
  bool renormalise = true;           // the softmax is over the chosen experts, not over all
  std::vector<float> expert_scales;  // multiply the weights; or empty
};

// (x, route) -> the weighted sum of down(gating(gate(x), up(x))) over the chosen experts.
struct Experts {
  struct Expert {
    Projection gate;
    Projection up;
    Projection down;
  };
  std::vector<Expert> experts;  // alike in shapes and encodings
  Gating gating;
};

// (x)
struct Clamp {
  float low = 0;
  float high = 0;
};

// The next four read the sequence's InputEmbeds.

// () -> `width` columns, from `first`, of the row that is given for this position.
struct InputEmbeds {
  int first = 0;
  int width = 0;
};

// (x) -> the row that is given for this position, or x where none is.
struct MergeEmbeddings {};

// () -> as RopeCosSin, but each frequency follows one of three positions. A span that is a grid has one time,
// and its rows and columns count up from that. Elsewhere all three are alike, and go on from the highest so
// far.
struct MRope {
  enum Axis { kTime, kRow, kColumn };
  RopeCosSin angles;
  std::vector<Axis> axes;  // for each frequency
};

// (queries) As Attention, over other positions.
struct MaskedAttention {
  enum class AttentionMask {
    kOwnSpan,         // a row in a span sees on to that span's end
    kFirstSpan,       // every row sees the first span and nothing else
    kAfterFirstSpan,  // no row sees the first span
  };
  Attention attend;
  AttentionMask sight = AttentionMask::kOwnSpan;
};

// (y, x) -> y + up(down(x)), by what the sequence's adapter has for this site; or y where it has nothing.
struct Lora {
  int site = 0;
};

// (x) -> the sum of x over all the processes that share a model. `sum` does that in place, for any whole
// rows.
struct AllReduce {
  std::function<void(std::span<float>)> sum;
};

}  // namespace op

using Op = std::variant<op::Embed, op::Linear, op::Columns, op::Norm, op::RopeCosSin, op::Rope, op::Activate,
                        op::Glu, op::Add, op::Scale, op::KvWrite, op::Attention, op::CausalConv,
                        op::GatedDelta, op::TopKRouter, op::Experts, op::Clamp, op::InputEmbeds,
                        op::MergeEmbeddings, op::MRope, op::MaskedAttention, op::Lora, op::AllReduce>;

}  // namespace sluice
