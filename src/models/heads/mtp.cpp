#include "models/heads/mtp.h"

#include "models/moe.h"

namespace sluice::models {

MtpModules MtpModules::in_layer(int index) {
  const std::string layer = layer_prefix(index);
  return {layer, layer, layer + "enorm", layer + "hnorm", layer + "eh_proj", layer + "shared_head.norm"};
}

MtpModules MtpModules::qwen() {
  return {layer_prefix(0), "", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"};
}

Value mtp_embeddings(HeadBuilder& b) {
  const Value embeddings = b.target_embeddings();
  return b.is_multimodal ? b.graph.add(op::MergeEmbeddings{}, {embeddings}) : embeddings;
}

// Some checkpoints repeat the target's embeddings and lm_head in the head. Those copies are not read.
void build_mtp_head(HeadBuilder& b, const MtpModules& modules, const Sublayer& attention,
                    const Sublayer& moe) {
  const std::string& layer = modules.layer;
  const Value hidden = b.rms_norm(b.previous(b.target_hidden_states()), modules.hidden_norm);
  const Value embeddings = b.rms_norm(mtp_embeddings(b), modules.embedding_norm);
  Value x = b.linear(b.graph.add(op::Concat{}, {embeddings, hidden}), modules.projection, hidden.width);
  x = b.add(x, attention(b.rms_norm(x, layer + "input_layernorm"), layer, b.num_layers()));
  const Sublayer feed_forward = b.weights.has(layer + "mlp.down_proj") ? dense_mlp(b) : moe;
  x = b.add(x, feed_forward(b.rms_norm(x, layer + "post_attention_layernorm"), layer, b.num_layers()));
  x = b.rms_norm(x, modules.final_norm);
  b.set_outputs(x, b.target_lm_head(x));
}

void build_deepseek_mtp_head(HeadBuilder& b, const MtpModules& modules, const Sublayer& attention) {
  build_mtp_head(b, modules, attention, [&](Value x, const std::string& layer, int) {
    return moe_block(b, x, layer + "mlp.", deepseek_moe(b));
  });
}

}  // namespace sluice::models
