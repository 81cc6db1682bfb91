#include "models/moe.h"

#include <algorithm>
#include <utility>

namespace sluice::models {
namespace {

using Scoring = op::TopKRouter::Scoring;

// Far above any model's. The router's scales are allocated from it.
constexpr int kMaxExperts = 1 << 16;

void read_expert_groups(const Config& config, Moe& moe) {
  op::TopKRouter& router = moe.router;
  router.groups = config.size("n_group", 1);
  if (router.groups == 1) return;
  // A group's score is the sum of its best two.
  if (moe.num_experts % router.groups != 0 || moe.num_experts < 2 * router.groups)
    config.refuse("n_group", "a count that splits the experts into equal groups of two or more");
  const int group_size = moe.num_experts / router.groups;
  router.top_groups =
      config.integer("topk_group", (router.top_k + group_size - 1) / group_size, router.groups);
}

// One projection of every expert, from a tensor that stacks them.
std::vector<MatrixPtr> unstack(const Builder& b, const std::string& name, int count, int outputs, int inputs,
                               bool prefers_transposed) {
  if (b.weights.stored_shape(name) == Shape{count, inputs, outputs} &&
      (inputs != outputs || prefers_transposed))
    return b.weights.transposed_experts(name, count, inputs, outputs);
  const MatrixPtr stack = b.weights.unpermuted_matrix(name, {count, outputs, inputs});
  std::vector<MatrixPtr> matrices;
  matrices.reserve(count);
  for (int i = 0; i < count; ++i) matrices.push_back(slice_rows(stack, i * outputs, outputs));
  return matrices;
}

}  // namespace

Moe softmax_moe(const Builder& b, std::string_view count_key, std::string_view size_key) {
  const int count = b.config.integer(count_key, 1, kMaxExperts);
  return {.num_experts = count,
          .router = {.top_k = b.config.integer("num_experts_per_tok", 1, count)},
          .intermediate_size = b.config.size(size_key),
          .gating = {b.activation("hidden_act")}};
}

Moe sigmoid_moe(const Builder& b, std::string_view count_key, std::string_view size_key) {
  Moe moe = softmax_moe(b, count_key, size_key);
  moe.router.scoring = Scoring::kSigmoid;
  moe.has_correction_bias = true;
  return moe;
}

Moe deepseek_moe(const Builder& b) {
  const Config& config = b.config;
  Moe moe = sigmoid_moe(b, "n_routed_experts", "moe_intermediate_size");
  if (const std::string scoring = config.word("scoring_func", "sigmoid"); scoring == "sqrtsoftplus") {
    moe.router.scoring = Scoring::kSqrtSoftplus;
  } else if (scoring != "sigmoid") {
    config.refuse("scoring_func", "sigmoid or sqrtsoftplus", "use another model");
  }
  if (config.word("topk_method", "noaux_tc") != "noaux_tc")
    config.refuse("topk_method", "noaux_tc", "use another model");
  read_expert_groups(config, moe);
  moe.router.renormalize = config.flag("norm_topk_prob", true);
  moe.routed_scaling_factor = config.positive("routed_scaling_factor", 1);
  if (config.has("n_shared_experts")) {
    moe.shared_intermediate_size =
        moe.intermediate_size *
        config.integer("n_shared_experts", 0, Config::kMaxSize / moe.intermediate_size);
  }
  return moe;
}

void translate_gguf_moe_config(Config& config) {
  config.copy("n_routed_experts", config, "expert_count");
  config.set_number("n_group", std::max(config.count("expert_group_count"), 1));
  config.set_number("topk_group", std::max(config.count("expert_group_used_count"), 1));
  config.copy("norm_topk_prob", config, "expert_weights_norm");
  config.set_number("routed_scaling_factor", config.positive("expert_weights_scale", 1));
  config.set_number("n_shared_experts", config.count("expert_shared_count"));
  config.set_number("first_k_dense_replace", config.count("leading_dense_block_count"));
}

Value route(Builder& b, Value x, const std::string& prefix, const Moe& moe) {
  const Value logits = b.soft_cap(b.linear(x, prefix + "gate", moe.num_experts), moe.router_soft_cap);
  op::TopKRouter router = moe.router;
  if (moe.has_correction_bias)
    router.correction_bias = b.weights.floats(prefix + "gate.e_score_correction_bias", {moe.num_experts});
  if (moe.routed_scaling_factor != 1)
    router.expert_scales.assign(moe.num_experts, static_cast<float>(moe.routed_scaling_factor));
  return b.graph.add(std::move(router), {logits});
}

Value moe_block(Builder& b, Value x, const std::string& prefix, const Moe& moe) {
  const Value routing = route(b, x, prefix, moe);
  auto experts = b.load_experts(prefix + "experts.", moe.num_experts, moe.intermediate_size, x.width);
  const Value routed = b.graph.add(op::Experts{std::move(experts), moe.gating}, {x, routing});
  if (moe.shared_intermediate_size == 0) return routed;
  return b.add(routed, b.mlp(x, prefix + "shared_experts.", moe.shared_intermediate_size, moe.gating));
}

Value gated_shared_expert_moe_block(Builder& b, Value x, const std::string& prefix, bool renormalize) {
  Moe moe = softmax_moe(b, "num_experts", "moe_intermediate_size");
  moe.router.renormalize = renormalize;
  // The linear layers on `x` are adjacent, so that they run as one job.
  const Value router_logits = b.linear(x, prefix + "gate", moe.num_experts);
  const Value shared_gate = b.linear(x, prefix + "shared_expert_gate", 1);
  Value shared =
      b.mlp(x, prefix + "shared_expert.", b.config.size("shared_expert_intermediate_size"), moe.gating);
  shared = b.glu(Activation::kSigmoid, shared_gate, shared);
  const Value routing = b.graph.add(moe.router, {router_logits});
  auto experts = b.load_experts(prefix + "experts.", moe.num_experts, moe.intermediate_size, x.width);
  return b.add(b.graph.add(op::Experts{std::move(experts), moe.gating}, {x, routing}), shared);
}

bool is_qwen_moe_layer(const Config& config, int layer) {
  return config.count("num_experts") > 0 &&
         std::ranges::count(config.numbers("mlp_only_layers"), layer) == 0 &&
         (layer + 1) % config.size("decoder_sparse_step", 1) == 0;
}

std::vector<op::Experts::Expert> load_transposed_experts(const Builder& b, const std::string& prefix,
                                                         const Moe& moe, int hidden_size,
                                                         bool prefers_transposed) {
  const int count = moe.num_experts;
  const int inner = moe.intermediate_size;
  if (b.weights.is_gguf() || !b.weights.has(prefix + "gate_up_proj"))
    return b.load_experts(prefix, count, inner, hidden_size);
  const auto gate_up = unstack(b, prefix + "gate_up_proj", count, 2 * inner, hidden_size, prefers_transposed);
  const auto down = unstack(b, prefix + "down_proj", count, hidden_size, inner, prefers_transposed);
  std::vector<op::Experts::Expert> experts;
  experts.reserve(count);
  for (int i = 0; i < count; ++i)
    experts.push_back(
        {{slice_rows(gate_up[i], 0, inner)}, {slice_rows(gate_up[i], inner, inner)}, {down[i]}});
  return experts;
}

}  // namespace sluice::models
