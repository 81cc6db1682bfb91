// Kimi Linear: three layers of Kimi Delta Attention (KDA) for each of MLA without RoPE, and DeepSeek's MoE
// block.
#include <algorithm>
#include <utility>

#include "models/families/family.h"
#include "models/layer_settings.h"
#include "models/mamba2.h"
#include "models/mla.h"

namespace sluice::models {
namespace {

constexpr int kMaxSize = 1 << 12;

op::CausalConv load_qkv_conv(const Builder& b, const std::string& prefix, int width) {
  const auto load = [&](const char* module, int channels) {
    return load_causal_conv(b, prefix + module, channels, "linear_conv_kernel_dim",
                            b.activation("hidden_act"));
  };
  if (b.weights.has(prefix + "conv1d")) return load("conv1d", 3 * width);
  op::CausalConv conv = load("q_conv1d", width);
  for (const char* module : {"k_conv1d", "v_conv1d"})
    std::ranges::copy(load(module, width).weight, std::back_inserter(conv.weight));
  return conv;
}

Value delta_attention(Builder& b, Value x, const std::string& prefix) {
  const int heads = b.config.integer("linear_num_heads", 1, kMaxSize);
  const int dim = b.config.integer("linear_head_dim", 1, kMaxSize);
  const int width = heads * dim;
  const Value queries = b.linear(x, prefix + "q_proj", width);
  const Value keys = b.linear(x, prefix + "k_proj", width);
  const Value values = b.linear(x, prefix + "v_proj", width);
  const Value beta = b.linear(x, prefix + "b_proj", heads);
  Value decay = b.linear(x, prefix + "f_a_proj", dim);
  Value gate = b.linear(x, prefix + "g_a_proj", dim);
  decay = b.linear(decay, prefix + "f_b_proj", width);
  gate = b.linear(gate, prefix + "g_b_proj", width);
  const Value qkv =
      b.graph.add(load_qkv_conv(b, prefix, width), {b.graph.add(op::Concat{}, {queries, keys, values})});
  op::GatedDelta delta{heads,
                       heads,
                       dim,
                       dim,
                       load_decay_rates(b, prefix + "A_log", heads),
                       b.weights.floats(prefix + "dt_bias", {width}),
                       true};
  const Value y = b.rms_norm(b.graph.add(std::move(delta), {qkv, decay, beta}), prefix + "o_norm", dim);
  return b.linear(b.glu(Activation::kSigmoid, gate, y), prefix + "o_proj", x.width);
}

// Kimi K3's text model has this model_type too.
void refuse_later_features(const Config& config) {
  constexpr std::string_view kRemedy = "use another model";
  for (const char* key : {"attn_res_block_size", "routed_expert_hidden_size"}) {
    if (config.has(key)) config.refuse(key, "absent", kRemedy);
  }
  if (config.flag("mla_use_output_gate")) config.refuse("mla_use_output_gate", "false", kRemedy);
  if (!config.flag("mla_use_nope", true)) config.refuse("mla_use_nope", "true", kRemedy);
  const Config linear = config.child("linear_attn_config");
  if (linear.has("gate_lower_bound")) linear.refuse("gate_lower_bound", "absent", kRemedy);
  if (linear.flag("use_full_rank_gate")) linear.refuse("use_full_rank_gate", "false", kRemedy);
}

void build(Builder& b) {
  refuse_later_features(b.config);
  std::vector<bool> is_full = b.full_attention_layers("linear_attention", 1);
  if (!b.config.has("layer_types")) {
    const Config linear = b.config.child("linear_attn_config");
    for (int i = 0; i < b.num_layers(); ++i)  // the list counts from 1
      is_full[i] = linear.has("full_attn_layers")
                       ? std::ranges::count(linear.numbers("full_attn_layers"), i + 1) > 0
                       : i > 0 && i % 4 == 0;
  }
  const Mla mla = read_mla(b, false);
  build_mla_decoder(b, [&](Value x, const std::string& layer, int i) {
    return is_full[i] ? mla_attention(b, x, layer + "self_attn.", mla)
                      : delta_attention(b, x, layer + "self_attn.");
  });
}

void translate_gguf_config(Config& config, const Weights& weights) {
  translate_gguf_mla_config(config, weights);
  translate_gguf_layer_types(config, "linear_attention");
  config.set_flag("norm_topk_prob", config.flag("expert_weights_norm", true));
  config.copy("linear_num_heads", config, "num_attention_heads");
  config.copy("linear_head_dim", config, "kda.head_dim");
  config.copy("linear_conv_kernel_dim", config, "ssm.conv_kernel");
}

void standardize_config(Config& config) {
  for (const auto& [key, published] : {std::pair{"max_position_embeddings", "model_max_length"},
                                       {"norm_topk_prob", "moe_renormalize"},
                                       {"n_group", "num_expert_group"},
                                       {"n_routed_experts", "num_local_experts"},
                                       {"n_routed_experts", "num_experts"},
                                       {"num_experts_per_tok", "num_experts_per_token"},
                                       {"n_shared_experts", "num_shared_experts"},
                                       {"scoring_func", "moe_router_activation_func"}})
    config.copy(key, config, published);
  const Config linear = config.child("linear_attn_config");
  config.copy("linear_num_heads", linear, "num_heads");
  config.copy("linear_head_dim", linear, "head_dim");
  config.copy("linear_conv_kernel_dim", linear, "short_conv_kernel_size");
}

}  // namespace

Family kimi_linear_family() {
  return {.types = {"kimi_linear"},
          .gguf_architectures = {"kimi-linear"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "kv_lora_rank": 512,
                          "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
                          "linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4,
                          "first_k_dense_replace": 1, "n_routed_experts": 256, "num_experts_per_tok": 8,
                          "n_shared_experts": 1, "moe_intermediate_size": 1024,
                          "routed_scaling_factor": 2.446, "max_position_embeddings": 1048576,
                          "vocab_size": 163840})",
          .stop_tokens = {"<|im_end|>"},
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .renames = {{".block_sparse_moe.", ".mlp."},
                      {".w1.", ".gate_proj."},
                      {".w3.", ".up_proj."},
                      {".w2.", ".down_proj."},
                      {".forget_gate.", "."}},
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
