// Llama-Nemotron Super and Ultra (DeciLM): Llama after a search that resized or removed each layer's
// attention and MLP.
#include <cmath>

#include "models/families/family.h"

namespace sluice::models {
namespace {

struct Block {
  int num_kv_heads = 0;       // 0 for no attention
  int intermediate_size = 0;  // 0 for no MLP
};

int intermediate_size(const Config& ffn, int hidden_size) {
  if (!ffn.has("ffn_mult")) return ffn.size("intermediate_size");
  constexpr double kMultiple = 256;
  const double size = std::floor(2 * ffn.positive("ffn_mult") * hidden_size / 3);
  if (size < 1 || size > Config::kMaxSize) ffn.refuse("ffn_mult", "a factor that gives a usable size");
  return static_cast<int>(std::ceil(size / kMultiple) * kMultiple);
}

Block read_block(const Config& config, const Config& block) {
  const Config attention = block.child("attention");
  const Config ffn = block.child("ffn");
  for (const Config* part : {&attention, &ffn}) {
    if (part->flag("replace_with_linear")) part->refuse("replace_with_linear", "false", "use another model");
    for (const char* key : {"window_length", "num_sink_tokens", "sparsify", "hidden_act"}) {
      if (part->has(key)) part->refuse(key, "null", "use another model");
    }
  }
  Block sizes;
  if (!attention.flag("no_op")) {
    const int heads = config.size("num_attention_heads");
    if (heads % attention.size("n_heads_in_group") != 0)
      attention.refuse("n_heads_in_group", "a divisor of num_attention_heads");
    sizes.num_kv_heads = heads / attention.size("n_heads_in_group");
  }
  if (!ffn.flag("no_op")) sizes.intermediate_size = intermediate_size(ffn, config.size("hidden_size"));
  return sizes;
}

void build(Builder& b) {
  const Config& config = b.config;
  const std::vector<Config> blocks = config.children("block_configs");
  if (std::ssize(blocks) != b.num_layers())
    config.refuse("block_configs", "a list with an object for each layer");
  const RotaryEmbedding rotary = b.rotary(b.heads().head_dim);
  Value x = b.embed();
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    const Block block = read_block(config, blocks[i]);
    if (block.num_kv_heads > 0) {
      SelfAttention attention{.heads = b.heads(), .rotary = rotary, .bias = b.attention_bias()};
      attention.heads.num_kv_heads = block.num_kv_heads;
      x = b.add(x,
                b.self_attention(b.rms_norm(x, layer + "input_layernorm"), layer + "self_attn.", attention));
    }
    if (block.intermediate_size > 0) {
      x = b.add(x, b.mlp(b.rms_norm(x, layer + "post_attention_layernorm"), layer + "mlp.",
                         block.intermediate_size, b.activation("hidden_act")));
    }
  }
  b.lm_head(b.rms_norm(x, "norm"));
}

}  // namespace

Family nemotron_nas_family() {
  return {.types = {"nemotron-nas"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000,
                          "max_position_embeddings": 2048, "vocab_size": 32000})",
          .build = build};
}

}  // namespace sluice::models
