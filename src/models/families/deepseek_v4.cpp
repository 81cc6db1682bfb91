// DeepSeek-V4: compressed attention and experts, between manifold-constrained hyper-connections (mHC).
#include <utility>

#include "models/compressed_attention.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/mla.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

constexpr int kMaxStreams = 64;

// The residual stream is hc_mult streams side by side. A block reads a mix of them, and its result is added
// to each of their mixes.
class HyperConnections {
 public:
  explicit HyperConnections(Builder& b)
      : b_(b),
        streams_(b.config.integer("hc_mult", 1, kMaxStreams)),
        epsilon_(static_cast<float>(b.config.positive_or_zero("hc_eps"))) {}

  Value expand(Value x) const { return b_.graph.add(op::Concat{}, std::vector(streams_, x)); }
  Value collapse(Value x, const std::string& prefix) const {
    return mix_input(mixing_logits(x, prefix, {streams_}), x);
  }

  template <typename Block>
  Value around(Value x, const std::string& prefix, const Block& block) const {
    const int cells = streams_ * streams_;
    const Value logits = mixing_logits(x, prefix, {streams_, streams_, cells});
    const auto part = [&](int first, int count) {
      return b_.graph.add(op::Columns{index_range(first, count)}, {logits});
    };
    const Value y = block(mix_input(part(0, streams_), x));
    const Value gains = b_.scale(b_.activate(Activation::kSigmoid, part(streams_, streams_)), 2);
    const op::Sinkhorn sinkhorn{streams_, b_.config.integer("hc_sinkhorn_iters", 1, 1000), epsilon_};
    const Value mixed =
        b_.graph.add(op::MixStreams{streams_}, {b_.graph.add(sinkhorn, {part(2 * streams_, cells)}), x});
    return b_.add(mixed, b_.graph.add(op::MixStreams{1}, {gains, y}));
  }

 private:
  // Each of the parts has one scale.
  Value mixing_logits(Value x, const std::string& prefix, const std::vector<int>& parts) const {
    const std::vector<float> scales = b_.weights.floats(prefix + "scale", {std::ssize(parts)});
    op::Affine affine;
    for (size_t part = 0; part < parts.size(); ++part)
      affine.weight.insert(affine.weight.end(), parts[part], scales[part]);
    const int count = static_cast<int>(affine.weight.size());
    affine.bias = b_.weights.floats(prefix + "base", {count});
    return b_.graph.add(std::move(affine),
                        {sensitive_linear(b_, b_.graph.add(b_.rms(x.width), {x}), prefix + "fn", count)});
  }

  Value mix_input(Value logits, Value x) const {
    const Value weights = b_.graph.add(op::Affine{.bias = std::vector(streams_, epsilon_)},
                                       {b_.activate(Activation::kSigmoid, logits)});
    return b_.graph.add(op::MixStreams{streams_}, {weights, x});
  }

  Builder& b_;
  int streams_;
  float epsilon_;
};

bool routes_by_token(const Config& config, int layer) {
  if (!config.has("mlp_layer_types")) return layer < config.count("num_hash_layers");
  const std::vector<std::string> types = config.words("mlp_layer_types");
  if (layer >= std::ssize(types) || (types[layer] != "moe" && types[layer] != "hash_moe"))
    config.refuse("mlp_layer_types", "moe or hash_moe for each layer");
  return types[layer] == "hash_moe";
}

// A table gives each token its experts, and the router only their weights.
Value hash_moe_block(Builder& b, Value x, const std::string& prefix, Moe moe) {
  b.weights.skip(prefix + "gate.e_score_correction_bias");
  const int tokens = b.config.size("vocab_size");
  const std::vector<int> table =
      b.weights.integers(prefix + "gate.tid2eid", {tokens, moe.router.top_k}, moe.num_experts);
  const Value chosen =
      b.graph.add(op::Embed{float_matrix(tokens, moe.router.top_k, {table.begin(), table.end()})});
  moe.router.expert_scales.assign(moe.num_experts, static_cast<float>(moe.routed_scaling_factor));
  const Value routing = b.graph.add(moe.router, {b.linear(x, prefix + "gate", moe.num_experts), chosen});
  auto experts = b.load_experts(prefix + "experts.", moe.num_experts, moe.intermediate_size, x.width);
  const Value routed = b.graph.add(op::Experts{std::move(experts), moe.gating}, {x, routing});
  return b.add(routed, b.mlp(x, prefix + "shared_experts.", moe.shared_intermediate_size, moe.gating));
}

void build(Builder& b) {
  const Config& config = b.config;
  if (config.count("n_shared_experts") != 1) config.refuse("n_shared_experts", "1", "use another model");
  if (!config.flag("norm_topk_prob", true)) config.refuse("norm_topk_prob", "true", "use another model");
  Moe moe = deepseek_moe(b);
  moe.gating.form = Gating::Form::kClampBefore;
  CompressedAttention attention(b);
  const HyperConnections connections(b);
  Value x = connections.expand(b.embed());
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    x = connections.around(x, layer + "attn_hc.", [&](Value input) {
      return attention(b.rms_norm(input, layer + "input_layernorm"), layer + "self_attn.", i);
    });
    moe.gating.limit = static_cast<float>(layer_number(config, "swiglu_limit", i));
    if (moe.gating.limit <= 0) config.refuse("swiglu_limit", "above 0");
    x = connections.around(x, layer + "ffn_hc.", [&](Value input) {
      input = b.rms_norm(input, layer + "post_attention_layernorm");
      return routes_by_token(config, i) ? hash_moe_block(b, input, layer + "mlp.", moe)
                                        : moe_block(b, input, layer + "mlp.", moe);
    });
  }
  b.lm_head(b.rms_norm(connections.collapse(x, "hc_head."), "norm"));
}

void translate_gguf_config(Config& config, const Weights&) {
  translate_gguf_moe_config(config);
  for (const auto& [key, gguf_key] : {std::pair{"qk_rope_head_dim", "rope.dimension_count"},
                                      {"q_lora_rank", "attention.q_lora_rank"},
                                      {"o_groups", "attention.output_group_count"},
                                      {"o_lora_rank", "attention.output_lora_rank"},
                                      {"index_n_heads", "attention.indexer.head_count"},
                                      {"index_head_dim", "attention.indexer.key_length"},
                                      {"index_topk", "attention.indexer.top_k"},
                                      {"compress_ratios", "attention.compress_ratios"},
                                      {"compress_rope_theta", "attention.compress_rope_freq_base"},
                                      {"hc_mult", "hyper_connection.count"},
                                      {"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"},
                                      {"hc_eps", "hyper_connection.epsilon"},
                                      {"num_hash_layers", "hash_layer_count"},
                                      {"swiglu_limit", "swiglu_clamp_exp"}})
    config.copy(key, config, gguf_key);
  constexpr int kSigmoid = 2;
  constexpr int kSqrtSoftplus = 4;
  const int gating = config.size("expert_gating_func", kSqrtSoftplus);
  config.set_word("scoring_func", gating == kSqrtSoftplus ? "sqrtsoftplus"
                                  : gating == kSigmoid    ? "sigmoid"
                                                          : "softmax");
}

void standardize_config(Config& config) {
  accept_aliases(config, "n_routed_experts", {"num_local_experts"});
  accept_aliases(config, "moe_intermediate_size", {"intermediate_size"});
}

// DeepSeek's names, and those that transformers has in memory.
const Renames kRenames = {{"^embed.", "embed_tokens."},
                          {"^head.", "lm_head."},
                          {"hc_head_", "hc_head."},
                          {"hc_head.hc_", "hc_head."},
                          {".hc_attn_", ".attn_hc."},
                          {".hc_ffn_", ".ffn_hc."},
                          {".attn_norm.", ".input_layernorm."},
                          {".ffn_norm.", ".post_attention_layernorm."},
                          {".attn.", ".self_attn."},
                          {".ffn.", ".mlp."},
                          {".indexer.compressor.", ".indexer."},
                          {".compressor.indexer.", ".indexer."},
                          {".scorer.", "."},
                          {"compressor.norm.", "compressor.kv_norm."},
                          {"indexer.norm.", "indexer.kv_norm."},
                          {"self_attn.norm.", "self_attn.kv_a_layernorm."},
                          {"self_attn.kv_norm.", "self_attn.kv_a_layernorm."},
                          {".q_norm.", ".q_a_layernorm."},
                          {".q_a_norm.", ".q_a_layernorm."},
                          {".attn_sink", ".sinks"},
                          {".ape", ".position_bias"},
                          {".wq_a.", ".q_a_proj."},
                          {".wq_b.", ".q_b_proj."},
                          {".wkv.", ".kv_proj."},
                          {".wgate.", ".gate_proj."},
                          {".wo_a.", ".o_a_proj."},
                          {".wo_b.", ".o_b_proj."},
                          {".gate.bias", ".gate.e_score_correction_bias"},
                          {".w1.", ".gate_proj."},
                          {".w3.", ".up_proj."},
                          {".w2.", ".down_proj."}};

}  // namespace

Family deepseek_v4_family() {
  return {.types = {"deepseek_v4"},
          .gguf_architectures = {"deepseek4"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "compress_rope_theta": 160000, "head_dim": 512, "q_lora_rank": 1024,
                          "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128, "index_n_heads": 64,
                          "index_head_dim": 128, "index_topk": 512, "hc_mult": 4, "hc_sinkhorn_iters": 20,
                          "hc_eps": 1e-6, "n_routed_experts": 256, "num_experts_per_tok": 6,
                          "n_shared_experts": 1, "moe_intermediate_size": 2048, "num_hash_layers": 3,
                          "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10,
                          "max_position_embeddings": 1048576, "vocab_size": 129280})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = kRenames,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
