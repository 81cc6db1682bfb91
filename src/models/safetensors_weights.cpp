#include "models/safetensors_weights.h"

#include <algorithm>
#include <array>
#include <utility>

namespace sluice::models {
namespace {

// Prefixes of the text model's tensors. Multimodal ones nest it, and a bare model has no prefix.
constexpr std::array kPrefixes = {"model.", "model.language_model.", "language_model.model.", "transformer.",
                                  ""};
constexpr std::array kMatrixSuffixes = {"", ".weight", ".weight_packed", ".qweight", "_blocks"};

class SafetensorsWeights final : public Weights {
 public:
  SafetensorsWeights(checkpoint::Tensors tensors, Quantization quantization)
      : tensors_(std::move(tensors)), quantization_(std::move(quantization)) {
    const auto found = std::ranges::find_if(kPrefixes, [&](const std::string& prefix) {
      return has_stored(prefix + "embed_tokens") || has_stored(prefix + "wte");
    });
    prefix_ = found == kPrefixes.end() ? kPrefixes.front() : *found;
    lm_head_prefix_ = has_stored("language_model.lm_head") ? "language_model." : "";
  }

  SafetensorsWeights(checkpoint::Tensors tensors, Quantization quantization, std::string prefix)
      : tensors_(std::move(tensors)), quantization_(std::move(quantization)), prefix_(std::move(prefix)) {}

  bool is_gguf() const override { return false; }

  bool has(const std::string& name) const override { return has_stored(stored_name(name)); }

  Tensor tensor(const std::string& name, const Shape& shape) const override {
    const Module module(tensors_, stored_name(name));
    return with_file_in_errors(file_of(module), [&] { return module.plain_part("", shape); });
  }

  StoredMatrix matrix(const std::string& name, const Shape& shape) const override {
    const Module module(tensors_, stored_name(name));
    return with_file_in_errors(file_of(module), [&] { return read_matrix(module, shape, quantization_); });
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
};

}  // namespace

std::unique_ptr<Weights> safetensors_weights(checkpoint::Tensors tensors, Quantization quantization) {
  return std::make_unique<SafetensorsWeights>(std::move(tensors), std::move(quantization));
}

std::unique_ptr<Weights> safetensors_weights(checkpoint::Tensors tensors, Quantization quantization,
                                             std::string prefix) {
  return std::make_unique<SafetensorsWeights>(std::move(tensors), std::move(quantization), std::move(prefix));
}

}  // namespace sluice::models
