// Ministral 3 and Devstral 2: Mistral whose queries grow with their position, as Llama 4's do.
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

void build(Builder& b) {
  constexpr std::string_view kBeta = "llama_4_scaling_beta";
  constexpr std::string_view kPeriod = "original_max_position_embeddings";
  SelfAttention attention{.heads = b.heads(),
                          .window = b.config.count("sliding_window"),
                          .interleaved_rope = b.weights.is_gguf()};
  attention.rotary = b.rotary(attention.heads.head_dim);
  const auto beta = static_cast<float>(rope_section(b.config, kBeta).positive_or_zero(kBeta));
  const auto attend = [&](Value x, const std::string& layer, int) {
    Qkv qkv = b.project_qkv(x, layer + "self_attn.", attention);
    if (beta > 0) {
      const op::PositionScale growth{.beta = beta, .period = rope_section(b.config, kPeriod).size(kPeriod)};
      qkv.queries = b.graph.add(growth, {qkv.queries});
    }
    return b.linear(b.attend(qkv, attention), layer + "self_attn.o_proj", x.width);
  };
  build_decoder(b, attend, dense_mlp(b));
}

// Mistral Small 3's files have this architecture too, and no scaling.
void translate_gguf_config(Config& config, const Weights&) {
  Config parameters("{}", config.source());
  parameters.copy("llama_4_scaling_beta", config, "attention.temperature_scale");
  parameters.set_number("mscale", 1);
  parameters.copy("mscale_all_dim", config, "rope.scaling.yarn_log_multiplier");
  config.set_child("rope_parameters", parameters);
  config.set_number("head_dim", config.size("head_dim", config.size("rope.dimension_count")));
}

void standardize_config(Config& config) {
  if (config.has("rope_parameters") || config.has("rope_scaling")) return;
  config.set_child("rope_parameters",
                   Config(R"({"rope_type": "yarn", "rope_theta": 1000000, "factor": 16, "mscale": 1,
                              "mscale_all_dim": 1, "original_max_position_embeddings": 16384,
                              "llama_4_scaling_beta": 0.1})",
                          config.source()));
}

}  // namespace

Family ministral3_family() {
  return {.types = {"ministral3"},
          .gguf_architectures = {"mistral3"},
          .defaults = R"({"hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 10000,
                          "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 262144,
                          "vocab_size": 131072})",
          .build = build,
          .translate_gguf_config = translate_gguf_config,
          .standardize_config = standardize_config};
}

}  // namespace sluice::models
