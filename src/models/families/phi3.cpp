// Phi-3 and Phi-4: Llama with q, k and v in one matrix, and gate and up in another.
#include "models/decoder.h"
#include "models/families/family.h"

namespace sluice::models {
namespace {

Value attend(Builder& b, Value x, const std::string& prefix, const SelfAttention& attention) {
  const AttentionHeads& heads = attention.heads;
  const int rows = (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim;
  const Qkv qkv = b.split_qkv(b.load_linear(prefix + "qkv_proj", rows, x.width), x, heads);
  return b.linear(b.attend(qkv, attention), prefix + "o_proj", x.width);
}

Value mlp(Builder& b, Value x, const std::string& prefix) {
  const int size = b.config.size("intermediate_size");
  const LinearWeights fused = b.load_linear(prefix + "gate_up_proj", 2 * size, x.width);
  const Value gate = b.apply(fused.select_outputs(0, size), x);
  const Value up = b.apply(fused.select_outputs(size, size), x);
  return b.linear(b.glu(b.activation("hidden_act"), gate, up), prefix + "down_proj", x.width);
}

void build(Builder& b) {
  SelfAttention attention{.heads = b.heads(), .window = b.config.count("sliding_window")};
  attention.rotary = b.rotary(attention.heads.head_dim);
  build_decoder(
      b,
      [&](Value x, const std::string& layer, int) { return attend(b, x, layer + "self_attn.", attention); },
      [&](Value x, const std::string& layer, int) { return mlp(b, x, layer + "mlp."); });
}

// LongRoPE's factors are tensors here.
void translate_gguf_config(Config& config, const Weights& weights) {
  const int rotary_dim = config.size("rope.dimension_count");
  config.set_number("partial_rotary_factor",
                    rotary_dim * config.positive("num_attention_heads") / config.size("hidden_size"));
  config.copy("original_max_position_embeddings", config, "rope.scaling.original_context_length");
  if (!weights.has("rope_factors_long")) return;
  Config scaling(R"({"rope_type": "longrope"})", config.source());
  for (const std::string length : {"long", "short"}) {
    const std::vector<float> factors = weights.floats("rope_factors_" + length + ".weight", {rotary_dim / 2});
    scaling.set_numbers(length + "_factor", {factors.begin(), factors.end()});
  }
  scaling.copy("attention_factor", config, "rope.scaling.attn_factor");
  config.set_child("rope_scaling", scaling);
}

// Early checkpoints called LongRoPE "yarn".
void standardize_config(Config& config) {
  Config scaling = config.child("rope_scaling");
  if (scaling.word("rope_type", scaling.word("type")) != "yarn" || !scaling.has("long_factor")) return;
  scaling.set_word("rope_type", "longrope");
  config.set_child("rope_scaling", scaling);
}

}  // namespace

Family phi3_family() {
  return {.types = {"phi3"},
          .gguf_architectures = {"phi3"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000,
                          "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
                          "vocab_size": 32064})",
          .stop_tokens = {"<|end|>", "<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
