#include "models/safetensors_weights.h"

#include <algorithm>
#include <array>
#include <utility>

namespace sluice::models {
namespace {

// Where checkpoints keep the text model. Multimodal ones nest it, and a bare model has no prefix.
constexpr std::array kRoots = {"model.", "model.language_model.", "language_model.model.", "transformer.",
                               ""};
constexpr std::array kMatrixSuffixes = {"", ".weight", ".weight_packed", ".qweight", "_blocks"};

class SafetensorsWeights final : public Weights {
 public:
  SafetensorsWeights(checkpoint::Tensors tensors, Quantization quantization)
      : tensors_(std::move(tensors)), quantization_(std::move(quantization)) {
    const auto root = std::ranges::find_if(kRoots, [&](const std::string& prefix) {
      return holds(prefix + "embed_tokens") || holds(prefix + "wte");
    });
    root_ = root == kRoots.end() ? kRoots.front() : *root;
    head_root_ = holds("language_model.lm_head") ? "language_model." : "";
  }

  SafetensorsWeights(checkpoint::Tensors tensors, Quantization quantization, std::string root)
      : tensors_(std::move(tensors)), quantization_(std::move(quantization)), root_(std::move(root)) {}

  bool is_gguf() const override { return false; }

  bool has(const std::string& name) const override { return holds(stored_name(name)); }

  Tensor tensor(const std::string& name, const Shape& shape) const override {
    const Module module(tensors_, stored_name(name));
    return naming_file(place_of(module), [&] { return module.plain_part("", shape); });
  }

  StoredMatrix matrix(const std::string& name, const Shape& shape) const override {
    const Module module(tensors_, stored_name(name));
    return naming_file(place_of(module), [&] { return read_matrix(module, shape, quantization_); });
  }

 private:
  // The file that has the module, or else the checkpoint's folder.
  std::filesystem::path place_of(const Module& module) const {
    for (const char* suffix : kMatrixSuffixes) {
      if (const Tensor* tensor = module.find(suffix)) return checkpoint::file_of(*tensor);
    }
    return tensors_.empty() ? "an empty file" : checkpoint::file_of(tensors_.begin()->second).parent_path();
  }

  bool holds(const std::string& name) const {
    return std::ranges::any_of(kMatrixSuffixes,
                               [&](const char* suffix) { return tensors_.contains(name + suffix); });
  }

  std::string stored_name(const std::string& name) const {
    return (name.starts_with("lm_head") ? head_root_ : root_) + name;
  }

  checkpoint::Tensors tensors_;
  Quantization quantization_;
  std::string root_;
  std::string head_root_;
};

}  // namespace

std::unique_ptr<Weights> safetensors_weights(checkpoint::Tensors tensors, Quantization quantization) {
  return std::make_unique<SafetensorsWeights>(std::move(tensors), std::move(quantization));
}

std::unique_ptr<Weights> safetensors_weights(checkpoint::Tensors tensors, Quantization quantization,
                                             std::string root) {
  return std::make_unique<SafetensorsWeights>(std::move(tensors), std::move(quantization), std::move(root));
}

}  // namespace sluice::models
