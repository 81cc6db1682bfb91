// Llama 4's text model. Three layers with RoPE and chunked attention alternate with one that has neither. A
// router's weight scales its expert's input.
#include <algorithm>
#include <utility>

#include "models/decoder.h"
#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/moe.h"

namespace sluice::models {
namespace {

bool is_chunked(const Builder& b, int layer) {
  return b.config.has("layer_types") ? !b.full_attention_layers("chunked_attention", 1)[layer]
                                     : uses_rope(b.config, layer);
}

Value attend(Builder& b, Value x, int index, const RotaryEmbedding& rotary) {
  const Config& config = b.config;
  const std::string prefix = layer_prefix(index) + "self_attn.";
  SelfAttention attention{.heads = b.heads(),
                          .window = is_chunked(b, index) ? config.count("attention_chunk_size") : 0};
  attention.chunked = attention.window > 0;
  const int head_dim = attention.heads.head_dim;
  // RoPE's pairs are interleaved in every checkpoint, and so in its LoRA adapters.
  const auto project = [&](const char* module, int heads) {
    const LinearWeights stored =
        b.load_linear(prefix + module, heads * head_dim, x.width, b.attention_bias());
    return b.apply(stored.select_outputs(deinterleaved_rows(heads, head_dim)), x);
  };
  Qkv qkv{project("q_proj", attention.heads.num_heads), project("k_proj", attention.heads.num_kv_heads)};
  qkv.values = b.linear(x, prefix + "v_proj", qkv.keys.width, b.attention_bias());
  if (uses_rope(config, index)) {
    for (Value* y : {&qkv.queries, &qkv.keys}) {
      *y = b.rope(*y, rotary);
      if (config.flag("use_qk_norm")) *y = b.graph.add(b.rms(head_dim), {*y});
    }
  } else if (config.flag("attn_temperature_tuning")) {
    const op::PositionScale temperature{.beta = static_cast<float>(config.positive_or_zero("attn_scale")),
                                        .period = config.size("floor_scale"),
                                        .offset = 1};
    qkv.queries = b.graph.add(temperature, {qkv.queries});
  }
  return b.linear(b.attend(qkv, attention), prefix + "o_proj", x.width);
}

bool has_experts(const Config& config, int layer) {
  if (config.has("moe_layers")) return std::ranges::count(config.numbers("moe_layers"), layer) > 0;
  const int step = config.count("interleave_moe_layer_step");
  return step > 0 && (layer + 1) % step == 0;
}

Value feed_forward(Builder& b, Value x, int index) {
  const std::string prefix = layer_prefix(index) + "feed_forward.";
  if (!has_experts(b.config, index))
    return b.mlp(x, prefix, b.config.size("intermediate_size_mlp"), b.activation("hidden_act"));
  Moe moe = sigmoid_moe(b, "num_local_experts", "intermediate_size");
  moe.router.renormalize = false;
  const Value routing = b.graph.add(moe.router, {b.linear(x, prefix + "router", moe.num_experts)});
  op::Experts experts{.experts = load_transposed_experts(b, prefix + "experts.", moe, x.width, true),
                      .gating = moe.gating,
                      .weight_on_input = true};
  const Value routed = b.graph.add(std::move(experts), {x, routing});
  return b.add(routed, b.mlp(x, prefix + "shared_expert.", moe.intermediate_size, moe.gating));
}

void build(Builder& b) {
  const RotaryEmbedding rotary = b.rotary(b.heads().head_dim);
  build_decoder(
      b, [&](Value x, const std::string&, int i) { return attend(b, x, i, rotary); },
      [&](Value x, const std::string&, int i) { return feed_forward(b, x, i); });
}

// GGUF files omit the chunk's size and the temperature's settings, which the defaults supply.
void translate_gguf_config(Config& config, const Weights&) {
  config.copy("intermediate_size_mlp", config, "feed_forward_length");
  config.copy("intermediate_size", config, "expert_feed_forward_length");
  config.copy("num_local_experts", config, "expert_count");
  config.copy("attention_chunk_size", config, "attention.sliding_window");
  config.copy("no_rope_layers", config, "attention.rope_pattern");
  config.set_flag("use_qk_norm", config.count("expert_count") != 128);  // Maverick has none
  if (config.count("expert_count") == 0) config.set_number("interleave_moe_layer_step", 0);
}

// The first configs have the number 4 for true.
void standardize_config(Config& config) {
  constexpr std::string_view kKey = "attn_temperature_tuning";
  if (config.has_number(kKey)) config.set_flag(kKey, config.number(kKey) != 0);
}

}  // namespace

Family llama4_family() {
  return {.types = {"llama4_text"},
          .gguf_architectures = {"llama4"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 500000,
                          "num_key_value_heads": 8, "head_dim": 128, "intermediate_size_mlp": 16384,
                          "num_local_experts": 16, "num_experts_per_tok": 1,
                          "interleave_moe_layer_step": 1, "use_qk_norm": true,
                          "attention_chunk_size": 8192, "attn_temperature_tuning": true,
                          "floor_scale": 8192, "attn_scale": 0.1, "max_position_embeddings": 131072,
                          "vocab_size": 202048})",
          .stop_tokens = {"<|eot|>", "<|eom|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
