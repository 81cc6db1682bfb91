#include "models/decoder.h"

#include <utility>

namespace sluice::models {

Sublayer dense_mlp(Builder& b, std::string_view activation_key) {
  return [&b, activation = b.activation(activation_key)](Value x, const std::string& layer, int) {
    return b.mlp(x, layer + "mlp.", b.config.size("intermediate_size"), activation);
  };
}

void build_decoder(Builder& b, const Sublayer& attention, const Sublayer& feed_forward) {
  Value x = b.embed();
  if (b.is_multimodal) x = b.graph.add(op::MergeEmbeddings{}, {x});
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    b.layer_inputs.push_back(x);
    x = b.add(x, attention(b.rms_norm(x, layer + "input_layernorm"), layer, i));
    x = b.add(x, feed_forward(b.rms_norm(x, layer + "post_attention_layernorm"), layer, i));
  }
  b.layer_inputs.push_back(x);
  b.lm_head(b.rms_norm(x, "norm"));
}

Value sandwich_norm_layers(Builder& b, Value x, const Sublayer& attention, const Sublayer& feed_forward,
                           std::string_view post_epsilon_key) {
  const auto post_norm = [&](Value y, const std::string& module) {
    op::Norm norm = b.load_rms_norm(module, y.width);
    norm.epsilon = static_cast<float>(b.config.positive(post_epsilon_key));
    return b.graph.add(std::move(norm), {y});
  };
  for (int i = 0; i < b.num_layers(); ++i) {
    const std::string layer = layer_prefix(i);
    const Value attn_output = attention(b.rms_norm(x, layer + "input_layernorm"), layer, i);
    x = b.add(x, post_norm(attn_output, layer + "post_attention_layernorm"));
    const Value mlp_output = feed_forward(b.rms_norm(x, layer + "pre_feedforward_layernorm"), layer, i);
    x = b.add(x, post_norm(mlp_output, layer + "post_feedforward_layernorm"));
  }
  return x;
}

}  // namespace sluice::models
