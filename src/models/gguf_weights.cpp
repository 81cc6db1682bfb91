#include <algorithm>
#include <optional>
#include <set>
#include <span>
#include <string_view>

#include "models/formats/gguf_blocks.h"
#include "models/gguf_model.h"

namespace sluice::models {
namespace {

// Which slice of a fused tensor, such as attn_qkv, holds the module.
enum class Rows { kAll, kFirst, kBeforeLast, kLast };

struct Name {
  std::string_view module;  // or a whole tensor's name
  std::string_view stored;
  Rows rows = Rows::kAll;
};

constexpr Name kModelNames[] = {
    {"embed_tokens", "token_embd"},
    {"norm", "output_norm"},
    {"lm_head", "output"},
    {"rope_freqs", "rope_freqs"},
    {"rope_factors_long", "rope_factors_long"},
    {"rope_factors_short", "rope_factors_short"},
    {"embed_tokens_per_layer", "per_layer_token_embd"},
    {"per_layer_model_projection", "per_layer_model_proj"},
    {"per_layer_projection_norm", "per_layer_proj_norm"},
    {"norm", "token_embd_norm"},
    {"hc_head.fn", "output_hc_fn"},
    {"hc_head.base", "output_hc_base.weight"},
    {"hc_head.scale", "output_hc_scale.weight"},
    {"hyper_connection_mixer.hc_norm", "output_hc_norm"},
    {"hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
    {"hyper_connection_mixer.input_mix_weight_up", "output_hc_up"},
    {"pre_projection", "nextn.pre_projection"},
    {"post_projection", "nextn.post_projection"},
    {"wte", "token_embd"},
    {"wpe", "position_embd"},
    {"ln_f", "output_norm"},
};

// Where a module has several entries, the first that is in the file is used.
constexpr Name kLayerNames[] = {
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "post_attention_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.q_proj", "attn_qkv", Rows::kFirst},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.k_proj", "attn_qkv", Rows::kBeforeLast},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.v_proj", "attn_qkv", Rows::kLast},
    {"self_attn.qkv_proj", "attn_qkv"},
    {"self_attn.g_proj", "attn_gate"},
    {"self_attn.gate_proj", "attn_gate"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.sinks", "attn_sinks.weight"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.gate_up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    // MoE
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.router", "ffn_gate_inp"},
    {"mlp.experts.gate_proj", "ffn_gate_exps"},
    {"mlp.experts.up_proj", "ffn_up_exps"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps"},
    {"mlp.experts.down_proj", "ffn_down_exps"},
    {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
    {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
    {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    // MTP heads
    {"enorm", "nextn.enorm"},
    {"hnorm", "nextn.hnorm"},
    {"eh_proj", "nextn.eh_proj"},
    {"shared_head.norm", "nextn.shared_head_norm"},
    {"hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"},
    {"hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"},
    {"hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"},
    // Llama 4
    {"feed_forward.router", "ffn_gate_inp"},
    {"feed_forward.experts.gate_up_proj", "ffn_gate_up_exps"},
    {"feed_forward.gate_proj", "ffn_gate"},
    {"feed_forward.up_proj", "ffn_up"},
    {"feed_forward.down_proj", "ffn_down"},
    {"feed_forward.experts.gate_proj", "ffn_gate_exps"},
    {"feed_forward.experts.up_proj", "ffn_up_exps"},
    {"feed_forward.experts.down_proj", "ffn_down_exps"},
    {"feed_forward.shared_expert.gate_proj", "ffn_gate_shexp"},
    {"feed_forward.shared_expert.up_proj", "ffn_up_shexp"},
    {"feed_forward.shared_expert.down_proj", "ffn_down_shexp"},
    // Qwen3-Next and Qwen3.5
    {"linear_attn.in_proj_qkvz", "ssm_in"},
    {"linear_attn.in_proj_ba", "ssm_ba"},
    {"linear_attn.in_proj_qkv", "attn_qkv"},
    {"linear_attn.in_proj_qkv", "attn_qkv_gate", Rows::kFirst},
    {"linear_attn.in_proj_z", "attn_gate"},
    {"linear_attn.in_proj_z", "attn_qkv_gate", Rows::kLast},
    {"linear_attn.in_proj_b", "ssm_beta"},
    {"linear_attn.in_proj_b", "ssm_beta_alpha", Rows::kFirst},
    {"linear_attn.in_proj_a", "ssm_alpha"},
    {"linear_attn.in_proj_a", "ssm_beta_alpha", Rows::kLast},
    {"linear_attn.conv1d", "ssm_conv1d"},
    {"linear_attn.A_log", "ssm_a"},
    {"linear_attn.dt_bias", "ssm_dt.bias"},
    {"linear_attn.norm", "ssm_norm"},
    {"linear_attn.out_proj", "ssm_out"},
    // Gemma
    {"pre_feedforward_layernorm", "ffn_norm"},
    {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    {"post_feedforward_layernorm", "post_ffw_norm"},
    {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    {"layer_scalar", "layer_output_scale.weight"},
    {"per_layer_input_gate", "inp_gate"},
    {"per_layer_projection", "proj"},
    {"post_per_layer_input_norm", "post_norm"},
    {"router.proj", "ffn_gate_inp"},
    {"router.scale", "ffn_gate_inp.scale"},
    {"router.per_expert_scale", "ffn_down_exps.scale"},
    {"experts.gate_proj", "ffn_gate_exps"},
    {"experts.up_proj", "ffn_up_exps"},
    {"experts.gate_up_proj", "ffn_gate_up_exps"},
    {"experts.down_proj", "ffn_down_exps"},
    // MLA and its indexer
    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_kv_b"},
    {"self_attn.k_b_proj", "attn_k_b"},
    {"self_attn.v_b_proj", "attn_v_b"},
    {"self_attn.indexer.wq_b", "indexer.attn_q_b"},
    {"self_attn.indexer.wk", "indexer.attn_k"},
    {"self_attn.indexer.k_norm", "indexer.k_norm"},
    {"self_attn.indexer.weights_proj", "indexer.proj"},
    // DeepSeek-V4
    {"self_attn.kv_proj", "attn_kv"},
    {"self_attn.o_a_proj", "attn_output_a"},
    {"self_attn.o_b_proj", "attn_output_b"},
    {"self_attn.indexer.q_b_proj", "indexer.attn_q_b"},
    {"mlp.gate.tid2eid", "ffn_gate_tid2eid.weight"},
    {"self_attn.compressor.kv_proj", "attn_compressor_kv"},
    {"self_attn.compressor.gate_proj", "attn_compressor_gate"},
    {"self_attn.compressor.position_bias", "attn_compressor_ape"},
    {"self_attn.compressor.kv_norm", "attn_compressor_norm"},
    {"self_attn.indexer.kv_proj", "indexer_compressor_kv"},
    {"self_attn.indexer.gate_proj", "indexer_compressor_gate"},
    {"self_attn.indexer.position_bias", "indexer_compressor_ape"},
    {"self_attn.indexer.kv_norm", "indexer_compressor_norm"},
    {"attn_hc.fn", "hc_attn_fn"},
    {"attn_hc.base", "hc_attn_base.weight"},
    {"attn_hc.scale", "hc_attn_scale.weight"},
    {"ffn_hc.fn", "hc_ffn_fn"},
    {"ffn_hc.base", "hc_ffn_base.weight"},
    {"ffn_hc.scale", "hc_ffn_scale.weight"},
    // Qwen4
    {"attn_hyper_connection.hc_norm", "hc_attn_norm"},
    {"attn_hyper_connection.input_mix_weight_up", "hc_attn_up"},
    {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down"},
    {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down_inject", Rows::kFirst},
    {"attn_hyper_connection.block_inject_weight", "hc_attn_inject"},
    {"attn_hyper_connection.block_inject_weight", "hc_attn_down_inject", Rows::kLast},
    {"mlp_hyper_connection.hc_norm", "hc_ffn_norm"},
    {"mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"},
    {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"},
    {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down_inject", Rows::kFirst},
    {"mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"},
    {"mlp_hyper_connection.block_inject_weight", "hc_ffn_down_inject", Rows::kLast},
    {"self_attn.indexer.q_proj", "indexer.q_proj"},
    {"self_attn.indexer.k_proj", "indexer.k_proj"},
    {"self_attn.indexer.q_layernorm", "indexer.q_norm"},
    {"self_attn.indexer.k_layernorm", "indexer.k_norm"},
    {"ple.key_proj", "ple_key"},
    {"ple.value_proj", "ple_value"},
    {"ple.norm_key", "ple_norm_key"},
    {"ple.norm_query", "ple_norm_query"},
    {"ple.norm_conv", "ple_norm_conv"},
    {"ple.conv1d", "ple_conv1d"},
    // Mamba-2 and Nemotron-H
    {"norm", "attn_norm"},
    {"mixer.in_proj", "ssm_in"},
    {"mixer.conv1d", "ssm_conv1d"},
    {"mixer.A_log", "ssm_a"},
    {"mixer.D", "ssm_d"},
    {"mixer.dt_bias", "ssm_dt.bias"},
    {"mixer.norm", "ssm_norm"},
    {"mixer.out_proj", "ssm_out"},
    {"mixer.q_proj", "attn_q"},
    {"mixer.q_proj", "attn_qkv", Rows::kFirst},
    {"mixer.k_proj", "attn_k"},
    {"mixer.k_proj", "attn_qkv", Rows::kBeforeLast},
    {"mixer.v_proj", "attn_v"},
    {"mixer.v_proj", "attn_qkv", Rows::kLast},
    {"mixer.o_proj", "attn_output"},
    {"mixer.up_proj", "ffn_up"},
    {"mixer.down_proj", "ffn_down"},
    {"mixer.gate", "ffn_gate_inp"},
    {"mixer.gate.e_score_correction_bias", "exp_probs_b.bias"},
    {"mixer.experts.up_proj", "ffn_up_exps"},
    {"mixer.experts.down_proj", "ffn_down_exps"},
    {"mixer.shared_experts.up_proj", "ffn_up_shexp"},
    {"mixer.shared_experts.down_proj", "ffn_down_shexp"},
    {"mixer.fc1_latent_proj", "ffn_latent_down"},
    {"mixer.fc2_latent_proj", "ffn_latent_up"},
    // LFM2
    {"conv.in_proj", "shortconv.in_proj"},
    {"conv.conv", "shortconv.conv"},
    {"conv.out_proj", "shortconv.out_proj"},
    // Kimi Delta Attention
    {"self_attn.q_conv1d", "ssm_conv1d_q"},
    {"self_attn.k_conv1d", "ssm_conv1d_k"},
    {"self_attn.v_conv1d", "ssm_conv1d_v"},
    {"self_attn.b_proj", "ssm_beta"},
    {"self_attn.f_a_proj", "ssm_f_a"},
    {"self_attn.f_b_proj", "ssm_f_b"},
    {"self_attn.g_a_proj", "ssm_g_a"},
    {"self_attn.g_b_proj", "ssm_g_b"},
    {"self_attn.A_log", "ssm_a"},
    {"self_attn.dt_bias", "ssm_dt.bias"},
    {"self_attn.o_norm", "ssm_norm"},
    // GPT-2
    {"ln_1", "attn_norm"},
    {"ln_2", "ffn_norm"},
    {"attn.c_attn", "attn_qkv"},
    {"attn.c_proj", "attn_output"},
    {"mlp.c_fc", "ffn_up"},
    {"mlp.c_proj", "ffn_down"},
};

struct Candidate {
  std::string name;
  Rows rows = Rows::kAll;
};

std::vector<Candidate> stored_names(std::string_view name) {
  std::string block;
  std::span<const Name> names = kModelNames;
  if (name.starts_with("layers.") || name.starts_with("h.")) {
    name.remove_prefix(name.find('.') + 1);
    const size_t length = name.find('.') + 1;
    block = "blk." + std::string(name.substr(0, length));
    name.remove_prefix(length);
    names = kLayerNames;
  }
  const size_t stem = name.ends_with(".weight") || name.ends_with(".bias") ? name.rfind('.') : name.size();
  std::vector<Candidate> candidates;
  for (const Name& entry : names) {
    if (entry.module != name.substr(0, stem)) continue;
    candidates.push_back({block + std::string(entry.stored) + std::string(name.substr(stem)), entry.rows});
  }
  return candidates;
}

// The inverse of stored_names. A tensor that no table lists keeps the rest of its stored name.
std::vector<std::string> names_of(std::string_view stored) {
  std::string layer;
  std::span<const Name> entries = kModelNames;
  if (stored.starts_with("blk.")) {
    stored.remove_prefix(stored.find('.') + 1);
    const size_t length = stored.find('.') + 1;
    layer = "layers." + std::string(stored.substr(0, length));
    stored.remove_prefix(length);
    entries = kLayerNames;
  }
  std::vector<std::string> names = {layer + std::string(stored)};
  for (const Name& entry : entries) {
    if (!stored.starts_with(entry.stored)) continue;
    const std::string_view suffix = stored.substr(entry.stored.size());
    if (suffix.empty() || suffix.front() == '.')
      names.push_back(layer + std::string(entry.module) + std::string(suffix));
  }
  return names;
}

class GgufWeights final : public Weights {
 public:
  explicit GgufWeights(const checkpoint::GgufFile& file) : file_(file) {}

  bool is_gguf() const override { return true; }

  bool has(const std::string& name) const override { return find(name) || find(name + ".weight"); }

  Tensor tensor(const std::string& name, const Shape& shape) const override {
    return with_file_in_errors(file_.name(), [&] { return plain_tensor(part(name, shape)); });
  }

  StoredMatrix matrix(const std::string& module, const Shape& shape) const override {
    return {with_file_in_errors(file_.name(), [&] { return gguf_matrix(part(module + ".weight", shape)); })};
  }

  Shape stored_shape(const std::string& name) const override {
    const std::optional<Candidate> found = find(name);
    return found ? file_.tensors().find(found->name)->second.shape : Shape();
  }

  std::vector<int> integers(const std::string& name, const Shape& shape, int limit) const override {
    return with_file_in_errors(file_.name(),
                               [&] { return read_integers(integer_tensor(part(name, shape)), limit); });
  }

  std::vector<std::string> unused() const override {
    std::vector<std::string> names;
    for (const auto& [stored, tensor] : file_.tensors()) {
      if (read_.contains(stored)) continue;
      if (std::ranges::none_of(names_of(stored), [&](const std::string& name) { return is_skipped(name); }))
        names.push_back(stored);
    }
    return names;
  }

 private:
  std::optional<Candidate> find(const std::string& name) const {
    for (Candidate& candidate : stored_names(name)) {
      if (file_.tensors().contains(candidate.name)) return std::move(candidate);
    }
    return std::nullopt;
  }

  checkpoint::GgufTensor part(const std::string& name, const Shape& shape) const {
    const std::optional<Candidate> found = find(name);
    if (!found) {
      const std::vector<Candidate> candidates = stored_names(name);
      refuse_missing(candidates.empty() ? name : candidates.front().name);
    }
    checkpoint::GgufTensor tensor = file_.tensors().find(found->name)->second;
    read_.insert(tensor.name);
    Shape stored = shape;
    if (found->rows != Rows::kAll) stored.front() = std::max(tensor.shape.front(), shape.front());
    require_shape(tensor.name, tensor.shape, stored);
    const int64_t spare = stored.front() - shape.front();
    const int64_t first = found->rows == Rows::kLast         ? spare
                          : found->rows == Rows::kBeforeLast ? spare - shape.front()
                                                             : 0;
    if (first < 0 || shape.back() % tensor.type.block_weights != 0)
      refuse_shape(tensor.name, tensor.shape, shape_text(shape));
    const int64_t row_weights = shape.size() == 1 ? 1 : shape.back();
    tensor.data += first * row_weights / tensor.type.block_weights * tensor.type.block_bytes;
    tensor.shape = shape;
    return tensor;
  }

  const checkpoint::GgufFile& file_;
  mutable std::set<std::string> read_;
};

}  // namespace

std::unique_ptr<Weights> gguf_weights(const checkpoint::GgufFile& file) {
  return std::make_unique<GgufWeights>(file);
}

}  // namespace sluice::models
