// GPT-2: learned position embeddings, LayerNorm, and Conv1D weights stored as [inputs, outputs].
#include <cmath>

#include "models/families/family.h"

namespace sluice::models {
namespace {

LinearWeights conv1d(const Builder& b, const std::string& module, int outputs, int inputs) {
  // llama.cpp's converter and the quantizers transpose it to an ordinary linear layer.
  if (b.weights.is_gguf() || !b.weights.has(module + ".weight"))
    return b.load_linear(module, outputs, inputs, Bias::kRequired);
  return {{transposed_matrix(b.weights.tensor(module + ".weight", {inputs, outputs})),
           b.weights.floats(module + ".bias", {outputs})},
          {},
          {module, inputs, outputs}};
}

Value layer_norm(Builder& b, Value x, const std::string& module) {
  return b.layer_norm(x, module, b.config.positive("layer_norm_epsilon"));
}

Value attention(Builder& b, Value x, const std::string& prefix, int layer) {
  const int width = x.width;
  const int count = b.config.size("n_head");
  if (width % count != 0) b.config.refuse("n_head", "a divisor of n_embd");
  const AttentionHeads heads{count, count, width / count};
  const LinearWeights fused = conv1d(b, prefix + "c_attn", 3 * width, width);
  const Value queries = b.apply(fused.select_outputs(0, width), x);
  const Value keys = b.apply(fused.select_outputs(width, width), x);
  const Value values = b.apply(fused.select_outputs(2 * width, width), x);
  float scale =
      b.config.flag("scale_attn_weights", true) ? 1 / std::sqrt(static_cast<float>(heads.head_dim)) : 1;
  if (b.config.flag("scale_attn_by_inverse_layer_idx")) scale /= static_cast<float>(layer + 1);
  const Value attn_output =
      b.graph.add(op::Attention{b.write_kv_cache(keys, values, heads, 0), scale}, {queries});
  return b.apply(conv1d(b, prefix + "c_proj", width, width), attn_output);
}

Value mlp(Builder& b, Value x, const std::string& prefix) {
  const int intermediate_size = b.config.size("n_inner", 4 * x.width);
  const Value intermediate = b.apply(conv1d(b, prefix + "c_fc", intermediate_size, x.width), x);
  const Value active = b.graph.add(op::Activate{b.activation("activation_function")}, {intermediate});
  return b.apply(conv1d(b, prefix + "c_proj", x.width, intermediate_size), active);
}

void build(Builder& b) {
  for (const char* mask : {"h.*.attn.bias", "h.*.attn.masked_bias"}) b.weights.skip(mask);
  const int width = b.config.size("n_embd");
  b.max_context = b.config.size("n_positions");
  const Value tokens = b.embed("wte", width);
  const MatrixPtr positions = b.weights.unpermuted_matrix("wpe", {b.max_context, width});
  Value x = b.add(tokens, b.graph.add(op::Embed{.table = positions, .by_position = true}));
  for (int i = 0; i < b.config.size("n_layer"); ++i) {
    const std::string layer = "h." + std::to_string(i) + ".";
    x = b.add(x, attention(b, layer_norm(b, x, layer + "ln_1"), layer + "attn.", i));
    x = b.add(x, mlp(b, layer_norm(b, x, layer + "ln_2"), layer + "mlp."));
  }
  b.lm_head(layer_norm(b, x, "ln_f"));
}

void translate_gguf_config(Config& config, const Weights&) {
  config.copy("n_embd", config, "embedding_length");
  config.copy("n_head", config, "attention.head_count");
  config.copy("n_layer", config, "block_count");
  config.copy("n_inner", config, "feed_forward_length");
  config.copy("n_positions", config, "context_length");
  config.copy("layer_norm_epsilon", config, "attention.layer_norm_epsilon");
}

}  // namespace

Family gpt2_family() {
  return {.types = {"gpt2"},
          .gguf_architectures = {"gpt2"},
          .defaults = R"({"activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "n_positions": 1024,
                          "vocab_size": 50257, "tie_word_embeddings": true})",
          .build = build,
          .translate_gguf_config = translate_gguf_config};
}

}  // namespace sluice::models
