// The weights of a model's folder, from the source that LoadOptions names.
#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "models/formats/quantization.h"
#include "models/model.h"
#include "models/weights.h"

namespace sluice::models {

class FolderWeights {
 public:
  // `root` is config.json. Throws as models::load does.
  FolderWeights(const std::filesystem::path& folder, const Config& root, const LoadOptions& options);

  std::unique_ptr<Weights> text_model(const Renames& renames = {}) const;
  // The tensors whose names begin with `prefix`.
  std::unique_ptr<Weights> part(std::string prefix) const;

  Quantization quantization;
  checkpoint::Tensors tensors;  // none with dummy weights

 private:
  WeightSource source_;
  Config root_;
  Config settings_;  // of the quantization
};

// A warning that names what `weights` holds and the model has not used, if there is any such tensor.
std::vector<std::string> unused_tensor_warnings(const Weights& weights);

}  // namespace sluice::models
