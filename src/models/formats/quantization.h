// A checkpoint's quantization_config.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "models/config.h"

namespace sluice::models {

inline constexpr std::string_view kOtherCheckpoint = "use a checkpoint in another format";

// What the tensors cannot say for themselves.
struct Quantization {
  enum class Packing { kNone, kGptq, kAwq };
  // A symmetric module's zero points are all the middle code, whatever its qzeros hold.
  enum class Symmetry { kAsymmetric, kSymmetric, kByModule };

  std::string method;  // "quant_method"; empty for none
  // The stated sizes of groups and blocks. The last of a row may be shorter.
  std::vector<int> block_sizes;
  Packing packing = Packing::kNone;  // of qweight
  Symmetry symmetry = Symmetry::kAsymmetric;
  bool zeros_less_one = true;  // GPTQ's first format stores each zero point less one
  bool has_values = true;      // false if only the files' headers are at hand
};

// From config.json, or the file that older quantizers write beside it. Empty for none.
Config quantization_settings(const std::filesystem::path& folder, const Config& config);

// Refuses what cannot be run.
Quantization read_quantization(const std::filesystem::path& folder, const Config& config);

}  // namespace sluice::models
