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

// activation(gate) * up, as in SwiGLU and GeGLU. With a `limit`, it is gpt-oss's form instead: g *
// sigmoid(1.702 * g) * (u + 1), where g is `gate` held below the limit and u is `up` held within it.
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
  int window = 0;  // sliding window, the token itself included; 0 for full attention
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
};

// (x, angles) In each head, rotates the pair (i, i + pair_distance) by angle i. Other columns pass unchanged.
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

// (keys, values) Stores them; the result has no columns. An encoder's layers, which need theirs for only one
// step, may share a cache.
struct KvWrite {
  int cache = 0;
};

// (queries) Causal attention over a cache that an earlier KvWrite has filled. Consecutive query heads share a
// KV head (GQA).
struct Attention {
  int cache = 0;
  float scale = 1;
  std::vector<float> sinks;  // for each query head, one more logit in the softmax; or empty
};

// (x) A depthwise convolution over the sequence, then SiLU. It keeps the last `taps - 1` inputs as state.
struct CausalConv {
  static constexpr int kMaxTaps = 8;
  int taps = 0;
  std::vector<float> weight;  // [channels, taps]; the last tap multiplies the current token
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
};

// (logits) -> the `top_k` likeliest experts' numbers, then their weights. Ties go to the lower number.
struct TopKRouter {
  int top_k = 0;
  bool renormalize = true;           // the softmax is over the chosen experts, not over all
  std::vector<float> expert_scales;  // multiply the weights; or empty
};

// (x, route) -> a MoE layer, as vLLM's FusedMoE: the weighted sum of down(gating(gate(x), up(x))) over the
// chosen experts.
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

using Op = std::variant<op::Embed, op::Linear, op::Columns, op::Norm, op::RopeCosSin, op::Rope, op::Activate,
                        op::Glu, op::Add, op::Scale, op::KvWrite, op::Attention, op::CausalConv,
                        op::GatedDelta, op::TopKRouter, op::Experts, op::Clamp, op::InputEmbeds,
                        op::MergeEmbeddings, op::MRope, op::MaskedAttention, op::Lora, op::AllReduce>;

}  // namespace sluice
