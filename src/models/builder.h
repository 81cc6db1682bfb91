// The layers that model families are built from. Module names are transformers', as in Weights.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "models/config.h"
#include "models/model.h"
#include "models/weights.h"

namespace sluice::models {

// Far above any model's, and low enough that no product of them overflows.
inline constexpr int kMaxLayers = 1 << 10;
inline constexpr int kMaxHeads = 1 << 12;
inline constexpr int kMaxHeadDim = 1 << 12;

// A linear layer's weights, loaded but not yet added to the graph.
struct LinearWeights {
  Projection projection;
  std::vector<int> column_order;  // as in StoredMatrix
  LoraTarget lora;                // its module is empty if LoRA cannot target the layer

  // Splits a fused layer: output feature `i` of the result is feature `rows[i]` of this one.
  LinearWeights select_outputs(const std::vector<int>& rows) const;
  LinearWeights select_outputs(int first, int count, int step = 1) const;
  // As select_outputs, to undo a GGUF permutation. LoRA weights are in transformers' order already, so the
  // LoRA target's rows do not change.
  LinearWeights unpermuted(const std::vector<int>& rows) const;
};

// A bias is applied whenever the checkpoint has one; this says whether it may be absent.
enum class Bias { kOptional, kRequired };

struct RotaryEmbedding {
  Value cos_sin;
  op::Rope rope;

  bool is_none() const { return cos_sin.node < 0; }
};

struct AttentionHeads {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_dim = 0;
  int value_dim = 0;  // 0 for head_dim
};

struct Qkv {
  Value queries;
  Value keys;
  Value values;
};

// Llama-style grouped-query attention (GQA), with the options that related families add.
struct SelfAttention {
  AttentionHeads heads;
  RotaryEmbedding rotary;  // left out for no RoPE
  int window = 0;          // the sliding window; 0 for full attention
  float scale = 0;         // 0 for 1 / sqrt(head_dim)
  Bias bias = Bias::kOptional;
  bool qk_norm = false;           // q_norm and k_norm
  bool interleaved_rope = false;  // q and k are stored for GPT-J-style RoPE, not NeoX-style
  std::vector<float> sinks;
  float soft_cap = 0;    // on the scores; 0 for none
  bool chunked = false;  // `window` is the size of the chunks that attention stays within
};

class Builder {
 public:
  Builder(const Config& config, const Weights& weights, int max_model_len);

  const Config& config;
  const Weights& weights;
  const int max_model_len;  // as in LoadOptions

  Graph graph;
  int max_context = 0;      // a family leaves 0 for max_position_embeddings
  float norm_offset = 0;    // added to the weights of rms_norm
  bool is_pooling = false;  // no lm_head
  bool is_multimodal = false;
  int image_embeds_width = 0;  // of what the vision tower gives for each image token
  std::vector<std::pair<int, LoraTarget>> lora_targets;  // keyed by the linear layer's node
  // The residual stream before each layer and after the last, if the family offers it to draft heads.
  std::vector<Value> layer_inputs;

  int num_layers() const;
  AttentionHeads heads(const Config& overrides) const;
  AttentionHeads heads() const { return heads(config); }
  Activation activation(std::string_view key) const;
  Bias attention_bias() const { return config.flag("attention_bias") ? Bias::kRequired : Bias::kOptional; }
  // For each layer, whether "layer_types" says "full_attention" rather than `other_type`. Without that list,
  // every `period`th layer does.
  std::vector<bool> full_attention_layers(std::string_view other_type, int period) const;

  Value add(Value a, Value b) { return graph.add(op::Add{}, {a, b}); }
  Value scale(Value x, double factor);
  // cap * tanh(x / cap), or x if `cap` is 0.
  Value soft_cap(Value x, double cap);
  Value glu(Activation activation, Value gate, Value up) {
    return graph.add(op::Glu{{activation}}, {gate, up});
  }

  LinearWeights load_linear(const std::string& module, int outputs, int inputs,
                            Bias bias = Bias::kOptional) const;
  Value apply(LinearWeights layer, Value x);
  Value linear(Value x, const std::string& module, int outputs, Bias bias = Bias::kOptional);

  op::Norm rms(int width, std::vector<float> weight = {}) const;
  op::Norm load_rms_norm(const std::string& module, int width) const;
  Value rms_norm(Value x, const std::string& module) { return rms_norm(x, module, x.width); }
  Value rms_norm(Value x, const std::string& module, int width);

  Value layer_norm(Value x, const std::string& module, double epsilon, Bias bias = Bias::kRequired);
  Value activate(Activation activation, Value x) { return graph.add(op::Activate{activation}, {x}); }
  // Bidirectional attention within one InputEmbeds. Its keys and values are needed only during the step, so
  // all such layers share one KV cache. `radius` and `position_bias` are as in op::MaskedAttention.
  Value encoder_attention(Value queries, Value keys, Value values, const AttentionHeads& heads, float scale,
                          int radius = 0, std::vector<float> position_bias = {});
  // Plain multi-head attention: the config's `key` gives the number of heads, which must divide `width`.
  AttentionHeads mha_heads(std::string_view key, int width) const;

  RotaryEmbedding rotary(const Config& settings, int head_dim, std::string_view layer_type);
  RotaryEmbedding rotary(int head_dim, std::string_view layer_type = "") {
    return rotary(config, head_dim, layer_type);
  }
  // Interleaved M-RoPE: a head's rotary pairs cycle through the temporal, height and width positions.
  RotaryEmbedding mrope(int head_dim, const std::vector<double>& default_sections);
  Value rope(Value x, const RotaryEmbedding& rotary) { return graph.add(rotary.rope, {x, rotary.cos_sin}); }
  // Adds a KV cache for the layer, and returns its index.
  int write_kv_cache(Value keys, Value values, const AttentionHeads& heads, int window, bool chunked = false);
  // project_qkv, qk_norm, attend and o_proj. A family that does something between them calls them itself.
  Value self_attention(Value x, const std::string& prefix, const SelfAttention& attention);
  Qkv project_qkv(Value x, const std::string& prefix, const SelfAttention& attention);
  Qkv split_qkv(const LinearWeights& fused, Value x,
                const AttentionHeads& heads);  // project_qkv, of one matrix
  Qkv qk_norm(Qkv qkv, const std::string& prefix, int head_dim);
  // RoPE, the KV cache and attention.
  Value attend(Qkv qkv, const SelfAttention& attention);

  Value mlp(Value x, const std::string& prefix, int intermediate_size, const Gating& gating);
  Value mlp(Value x, const std::string& prefix, int intermediate_size, Activation activation) {
    return mlp(x, prefix, intermediate_size, Gating{activation});
  }
  // Loads MoE experts, stored as one module each or as stacked 3-D tensors.
  std::vector<op::Experts::Expert> load_experts(const std::string& prefix, int count, int intermediate_size,
                                                int hidden_size, Bias bias = Bias::kOptional) const;
  // Loads a [count, outputs, inputs] tensor as one linear layer. `bias` names its bias tensor, or is empty.
  LinearWeights load_stacked(const std::string& module, const std::string& bias, int count, int outputs,
                             int inputs) const;

  Value embed() { return embed("embed_tokens", config.size("hidden_size")); }
  Value embed(const std::string& module, int width);
  // Ends the graph with lm_head, or the embeddings where they are tied, then the scale and any soft cap.
  void lm_head(Value x, double logit_scale = 1);

 private:
  MatrixPtr embeddings_;
  std::optional<int> shared_cache_;
  struct {
    int source = -1;
    std::vector<int> order;
    Value result;
  } last_permutation_;
};

// "layers.3."
std::string layer_prefix(int layer);

std::vector<int> index_range(int first, int count, int step = 1);

// The order that takes a projection's rows from interleaved (GPT-J-style) RoPE pairs to NeoX-style halves.
std::vector<int> deinterleaved_rows(int heads, int head_dim);

}  // namespace sluice::models
