// Heads for multi-token prediction (MTP): one more layer of the family's kind, stored with the model.
#pragma once

#include <string>

#include "models/decoder.h"
#include "models/heads/head_builder.h"

namespace sluice::models {

// What a checkpoint calls the head's parts.
struct MtpModules {
  // DeepSeek's and GLM's layout, and that of all GGUF files: everything is in one more layer.
  static MtpModules in_layer(int index);
  // Qwen's, with the prefix "mtp." left out.
  static MtpModules qwen();

  std::string layer;  // the prefix of the decoder layer
  std::string outer;  // and of the parts around it
  std::string embedding_norm;
  std::string hidden_norm;
  std::string projection;
  std::string final_norm;
};

// The embeddings of the tokens, or of an image where the target has one.
Value mtp_embeddings(HeadBuilder& b);

// DeepSeek-V3's design, which Qwen and GLM share. `moe` is used unless the layer has a dense MLP.
void build_mtp_head(HeadBuilder& b, const MtpModules& modules, const Sublayer& attention,
                    const Sublayer& moe);
// The same with DeepSeek's MoE block.
void build_deepseek_mtp_head(HeadBuilder& b, const MtpModules& modules, const Sublayer& attention);

}  // namespace sluice::models
