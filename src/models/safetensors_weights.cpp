#include "models/safetensors_weights.h"

#include <algorithm>
#include <array>
#include <utility>

namespace sluice::models {
namespace {

// Prefixes of the text model's tensors. Multimodal ones nest it, and a bare model has no prefix.
constexpr std::array kPrefixes = {"model.", "model.language_model.", "language_model.model.", "transformer.",
                                  ""};
constexpr std::array kMatrixSuffixes = {"", ".weight", ".weight_packed", ".qweight", "_blocks", "_packed"};

// What a text model of any family does without.
constexpr std::array kSkipped = {
    // Scales for activations and for the KV cache, and what repeats a quantizer's settings.
    "*input_scale", "*.input_global_scale", "*.input_zero_point", "*.output_scale", "*.activation_scale",
    "*.input_scale_ub", "*.[qkv]_scale", "*.kv_scale", "*.prob_scale", "*.[qkv]_zero_point", "*.[kv]_bias",
    "*amax", "*.weight_shape", "*_proj_shape", "*.qzeros",
    // Buffers that follow from the config.
    "*inv_freq", "*.cos_cached", "*.sin_cached", "*.position_ids",
    // Other modalities.
    "*visual.*", "vision_*", "*.vision_*", "*audio_tower.*", "*embed_vision.*", "*embed_audio.*",
    "*_projector.*",
    // Heads for multi-token prediction.
    "mtp.*", "*.mtp.*", "*mtp_layers.*"};

checkpoint::Tensors with_renames(const checkpoint::Tensors& tensors, const Renames& renames) {
  checkpoint::Tensors result;
  for (const auto& [stored, tensor] : tensors) {
    const auto [other, is_new] = result.emplace(renamed(stored, renames), tensor);
    if (is_new) continue;
    throw std::runtime_error("the tensors " + other->second.name + " and " + stored +
                             " are the same part of the model; keep one copy of the weights in the folder");
  }
  return result;
}

class SafetensorsWeights final : public Weights {
 public:
  SafetensorsWeights(checkpoint::Tensors tensors, Quantization quantization)
      : tensors_(std::move(tensors)), quantization_(std::move(quantization)) {
    const auto found = std::ranges::find_if(kPrefixes, [&](const std::string& prefix) {
      return has_stored(prefix + "embed_tokens") || has_stored(prefix + "wte");
    });
    prefix_ = found == kPrefixes.end() ? kPrefixes.front() : *found;
    for (const std::string& prefix : {std::string("language_model."), prefix_}) {
      if (!has_stored("lm_head") && has_stored(prefix + "lm_head")) lm_head_prefix_ = prefix;
    }
  }

  SafetensorsWeights(checkpoint::Tensors tensors, Quantization quantization, std::string prefix)
      : tensors_(std::move(tensors)), quantization_(std::move(quantization)), prefix_(std::move(prefix)) {}

  bool is_gguf() const override { return false; }

  bool has(const std::string& name) const override { return has_stored(stored_name(name)); }

  Tensor tensor(const std::string& name, const Shape& shape) const override {
    const Module module(tensors_, stored_name(name), read_);
    return with_file_in_errors(file_of(module), [&] {
      const Tensor& found = module.part("", shape);
      return found.dtype == DType::kI64 ? found : module.plain_part("", shape);
    });
  }

  StoredMatrix matrix(const std::string& name, const Shape& shape) const override {
    const Module module(tensors_, stored_name(name), read_);
    return with_file_in_errors(file_of(module), [&] { return read_matrix(module, shape, quantization_); });
  }

  std::vector<MatrixPtr> transposed_experts(const std::string& name, int count, int inputs,
                                            int outputs) const override {
    const Module module(tensors_, stored_name(name), read_);
    const Tensor* codes = module.find("");
    if (codes == nullptr || codes->dtype != DType::kF8E4M3)
      return Weights::transposed_experts(name, count, inputs, outputs);
    return with_file_in_errors(file_of(module), [&] {
      return transposed_fp8_experts(module, {count, inputs, outputs}, quantization_);
    });
  }

  Shape stored_shape(const std::string& name) const override {
    const auto found = tensors_.find(stored_name(name));
    return found == tensors_.end() ? Shape() : found->second.shape;
  }

  std::vector<int> integers(const std::string& name, const Shape& shape, int limit) const override {
    const Module module(tensors_, stored_name(name), read_);
    return with_file_in_errors(file_of(module), [&] { return read_integers(module.part("", shape), limit); });
  }

  std::vector<std::string> unused() const override {
    std::vector<std::string> names;
    for (const auto& entry : tensors_) {
      const std::string& name = entry.first;
      if (read_.contains(entry.second.name)) continue;
      const std::string& prefix = name.starts_with(prefix_)           ? prefix_
                                  : name.starts_with(lm_head_prefix_) ? lm_head_prefix_
                                                                      : "";
      if (is_skipped(name.substr(prefix.size()))) continue;
      if (std::ranges::none_of(kSkipped, [&](const char* pattern) { return matches_glob(pattern, name); }))
        names.push_back(entry.second.name);
    }
    return names;
  }

 private:
  // The file that has the module, or else the checkpoint's folder.
  std::filesystem::path file_of(const Module& module) const {
    for (const char* suffix : kMatrixSuffixes) {
      if (const Tensor* tensor = module.find(suffix)) return checkpoint::file_of(*tensor);
    }
    return tensors_.empty() ? "an empty file" : checkpoint::file_of(tensors_.begin()->second).parent_path();
  }

  bool has_stored(const std::string& name) const {
    return std::ranges::any_of(kMatrixSuffixes,
                               [&](const char* suffix) { return tensors_.contains(name + suffix); });
  }

  std::string stored_name(const std::string& name) const {
    return (name.starts_with("lm_head") ? lm_head_prefix_ : prefix_) + name;
  }

  checkpoint::Tensors tensors_;
  Quantization quantization_;
  std::string prefix_;
  std::string lm_head_prefix_;
  mutable TensorNames read_;
};

}  // namespace

std::unique_ptr<Weights> safetensors_text_weights(const checkpoint::Tensors& tensors,
                                                  Quantization quantization, const Renames& renames) {
  return std::make_unique<SafetensorsWeights>(with_renames(tensors, renames), std::move(quantization));
}

std::unique_ptr<Weights> safetensors_weights(checkpoint::Tensors tensors, Quantization quantization,
                                             std::string prefix) {
  return std::make_unique<SafetensorsWeights>(std::move(tensors), std::move(quantization), std::move(prefix));
}

}  // namespace sluice::models
