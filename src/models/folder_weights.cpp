#include "models/folder_weights.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <utility>

#include "models/dummy_weights.h"
#include "models/safetensors_weights.h"

namespace sluice::models {
namespace {

// The same for a tensor of every layer and every expert.
std::string without_indices(const std::string& name) {
  std::string pattern;
  for (const char letter : name) {
    const bool is_index = std::isdigit(static_cast<unsigned char>(letter)) != 0 && pattern.ends_with('.');
    if (!is_index) pattern += letter;
  }
  return pattern;
}

}  // namespace

FolderWeights::FolderWeights(const std::filesystem::path& folder, const Config& root,
                             const LoadOptions& options)
    : quantization(read_quantization(folder, root)),
      source_(options.source),
      root_(root),
      settings_(quantization_settings(folder, root)) {
  quantization.has_values = source_ == WeightSource::kFiles;
  if (source_ != WeightSource::kDummy) tensors = checkpoint::open_weights(folder);
}

std::unique_ptr<Weights> FolderWeights::text_model(const Renames& renames) const {
  if (source_ == WeightSource::kDummy) return dummy_weights(root_, settings_, renames);
  auto weights = safetensors_text_weights(tensors, quantization, renames);
  return source_ == WeightSource::kHeaders ? with_dummy_values(std::move(weights)) : std::move(weights);
}

std::unique_ptr<Weights> FolderWeights::part(std::string prefix) const {
  if (source_ == WeightSource::kDummy) return dummy_weights(root_, settings_, {});
  auto weights = safetensors_weights(tensors, quantization, std::move(prefix));
  return source_ == WeightSource::kHeaders ? with_dummy_values(std::move(weights)) : std::move(weights);
}

std::vector<std::string> unused_tensor_warnings(const Weights& weights) {
  const std::vector<std::string> names = weights.unused();
  if (names.empty()) return {};
  std::map<std::string, std::vector<std::string>> kinds;
  for (const std::string& name : names) kinds[without_indices(name)].push_back(name);
  constexpr size_t kMostKinds = 32;
  std::string list;
  size_t listed = 0;
  for (const auto& [pattern, alike] : kinds) {
    list += listed == 0 ? "" : ", ";
    if (++listed > kMostKinds) {
      list += "and others";
      break;
    }
    list += alike.front() + (alike.size() > 1 ? " and " + std::to_string(alike.size() - 1) + " like it" : "");
  }
  return {"the model does not use " + std::to_string(names.size()) + " of the checkpoint's tensors (" + list +
          "), so its output may be wrong; check that the settings describe these weights"};
}

}  // namespace sluice::models
