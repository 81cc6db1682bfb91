// A family of models. To add one, write its file in this folder and list it below.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "models/builder.h"

namespace sluice::models {

struct VisionCheckpoint;

struct Family {
  std::vector<std::string_view> types;               // values of "model_type"
  std::vector<std::string_view> gguf_architectures;  // parallel to `types`, and may be shorter
  std::string_view defaults;                         // JSON: what transformers assumes for absent keys
  std::vector<std::string> stop_tokens;
  void (*build)(Builder& builder) = nullptr;
  // Translates the GGUF keys that are specific to the family. `config` has them without the architecture
  // prefix.
  void (*translate_gguf_config)(Config& config, const Weights& weights) = nullptr;
  std::shared_ptr<const Vision> (*load_vision_tower)(const VisionCheckpoint& files) = nullptr;
  Renames renames;  // from the names in published safetensors to those that `build` reads
};

Family llama_family();
Family mistral_family();
Family qwen_family();
Family qwen3_5_family();
Family gemma3_family();
Family gemma4_family();
Family gpt_oss_family();
Family gpt2_family();

inline constexpr std::array kFamilies = {llama_family,  mistral_family, qwen_family,    qwen3_5_family,
                                         gemma3_family, gemma4_family,  gpt_oss_family, gpt2_family};

}  // namespace sluice::models
