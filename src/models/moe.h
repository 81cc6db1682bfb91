// Mixture-of-experts blocks. In each, `prefix` is the block's, such as "layers.3.mlp.".
#pragma once

#include <string>
#include <vector>

#include "models/builder.h"

namespace sluice::models {

struct Moe {
  int num_experts = 0;
  op::TopKRouter router;             // without its correction bias and its scales
  bool has_correction_bias = false;  // gate.e_score_correction_bias
  double routed_scaling_factor = 1;
  double router_soft_cap = 0;  // on the router's logits; 0 for none
  int intermediate_size = 0;
  Gating gating;
  int shared_intermediate_size = 0;  // of the MLP shared_experts; 0 for none
};

// A softmax router over as many experts as `count_key` says, each as wide as `size_key` says.
Moe softmax_moe(const Builder& b, std::string_view count_key, std::string_view size_key);
// The same with sigmoid scores and a correction bias.
Moe sigmoid_moe(const Builder& b, std::string_view count_key, std::string_view size_key);
// DeepSeek-V3's, from n_routed_experts, moe_intermediate_size, scoring_func, n_group, topk_group,
// norm_topk_prob, routed_scaling_factor and n_shared_experts.
Moe deepseek_moe(const Builder& b);
// Sets the keys that deepseek_moe and is_moe_layer read from those of a GGUF file.
void translate_gguf_moe_config(Config& config);

// The chosen experts and their weights, as op::Experts takes them.
Value route(Builder& b, Value x, const std::string& prefix, const Moe& moe);
// The routed experts, plus the shared ones.
Value moe_block(Builder& b, Value x, const std::string& prefix, const Moe& moe);

// Qwen's block with a shared expert, which has a sigmoid gate of its own.
Value gated_shared_expert_moe_block(Builder& b, Value x, const std::string& prefix, bool renormalize);
// Whether a layer of one of Qwen's MoE models has experts, by mlp_only_layers and decoder_sparse_step.
bool is_qwen_moe_layer(const Config& config, int layer);

// As Builder::load_experts, but gate_up_proj and down_proj may each be stacked as [experts, inputs, outputs].
// Where the shape fits both ways, `prefers_transposed` decides.
std::vector<op::Experts::Expert> load_transposed_experts(const Builder& b, const std::string& prefix,
                                                         const Moe& moe, int hidden_size,
                                                         bool prefers_transposed);

}  // namespace sluice::models
