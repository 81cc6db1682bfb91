// A family of models. To add one, define `Family NAME_family()` in a file of this folder, where CMake
// finds it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "models/builder.h"

namespace sluice::models {

class HeadBuilder;
struct MtpModules;
struct VisionCheckpoint;

struct Family {
  std::vector<std::string_view> types;               // values of "model_type"
  std::vector<std::string_view> gguf_architectures;  // parallel to `types`, and may be shorter
  std::string_view defaults;                         // JSON: what transformers assumes for absent keys
  std::vector<std::string> stop_tokens;
  void (*build)(Builder& builder) = nullptr;
  // Translates the GGUF keys that are specific to the family. `config` has them without the architecture
  // prefix. It may set another model_type, where several share an architecture.
  void (*translate_gguf_config)(Config& config, const Weights& weights) = nullptr;
  std::shared_ptr<const Vision> (*load_vision_tower)(const VisionCheckpoint& files) = nullptr;
  Renames renames;  // from the names in published safetensors to those that `build` reads
  // Gives published or older keys the form that `build` reads. The defaults are applied after it.
  void (*standardize_config)(Config& config) = nullptr;
  // Records the head for multi-token prediction (heads/mtp.h).
  void (*build_mtp)(HeadBuilder& builder, const MtpModules& modules) = nullptr;
};

std::vector<Family> all_families();

}  // namespace sluice::models
