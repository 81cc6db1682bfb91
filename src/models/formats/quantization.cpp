#include "models/formats/quantization.h"

#include <utility>

#include "checkpoint/checkpoint.h"

namespace sluice::models {
namespace {

void add_block_sizes(const Config& settings, std::vector<int>& sizes) {
  if (settings.has("group_size") && !settings.has_list("group_size")) {
    sizes.push_back(settings.integer("group_size", -1, Config::kMaxSize));
    if (sizes.back() == 0) settings.refuse("group_size", "positive, or -1 for whole rows");
  }
  for (const char* key : {"weight_block_size", "block_structure", "group_size"}) {
    if (!settings.has_list(key)) continue;
    for (const double size : settings.numbers(key)) {
      if (size < 1 || size > Config::kMaxSize) settings.refuse(key, "a list of sizes");
      sizes.push_back(static_cast<int>(size));
    }
  }
}

void check_awq(const Config& settings) {
  for (const char* key : {"version", "format"}) {
    if (settings.word(key, "gemm") != "gemm") settings.refuse(key, "gemm", kOtherCheckpoint);
  }
  if (settings.size("bits", 4) != 4) settings.refuse("bits", "4", kOtherCheckpoint);
}

// `overrides` gives some modules, by name or by pattern, settings of their own. Returns the symmetry.
Quantization::Symmetry read_module_overrides(const Config& overrides, bool symmetric,
                                             Quantization& quantization) {
  auto symmetry = symmetric ? Quantization::Symmetry::kSymmetric : Quantization::Symmetry::kAsymmetric;
  for (const std::string& pattern : overrides.keys()) {
    if (pattern.starts_with("-:")) continue;  // not quantized
    const Config own = overrides.child(pattern);
    const int bits = own.size("bits", 4);
    if (bits >= 16) continue;
    if (bits != 4 && bits != 8) own.refuse("bits", "4, 8 or 16", kOtherCheckpoint);
    if (own.flag("sym", symmetric) != symmetric) symmetry = Quantization::Symmetry::kByModule;
    add_block_sizes(own, quantization.block_sizes);
  }
  return symmetry;
}

void check_bits(const Config& settings) {
  const int bits = settings.size("bits", 4);
  if (bits != 4 && bits != 8) settings.refuse("bits", "4 or 8", kOtherCheckpoint);
}

void read_gptq(const Config& settings, Quantization& quantization) {
  const char* key = settings.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string format = settings.word(key, "gptq");
  if (format != "gptq" && format != "gptq_v2") settings.refuse(key, "gptq or gptq_v2", kOtherCheckpoint);
  check_bits(settings);
  quantization.packing = Quantization::Packing::kGptq;
  quantization.zeros_less_one = format == "gptq";
  quantization.symmetry =
      read_module_overrides(settings.child("dynamic"), settings.flag("sym"), quantization);
}

// AutoRound writes other quantizers' layouts.
void read_auto_round(const Config& settings, Quantization& quantization) {
  check_bits(settings);
  const std::string format = settings.word("packing_format", "auto_round:auto_gptq");
  quantization.symmetry =
      read_module_overrides(settings.child("extra_config"), settings.flag("sym", true), quantization);
  if (format == "auto_round:auto_awq") {
    quantization.packing = Quantization::Packing::kAwq;
  } else if (format == "auto_round:auto_gptq" || format == "auto_round:gptqmodel" || format == "auto_round") {
    quantization.packing = Quantization::Packing::kGptq;
    quantization.zeros_less_one = format == "auto_round:auto_gptq";
  } else if (format != "auto_round:fp8" && format != "auto_round:llm_compressor") {
    settings.refuse("packing_format", "auto_round with auto_gptq, auto_awq, fp8 or llm_compressor",
                    kOtherCheckpoint);
  }
}

void check_modelopt(const Config& settings) {
  const std::string algorithm = settings.word("quant_algo", "fp8");
  const bool is_float =
      algorithm.find("fp8") != std::string::npos || algorithm.find("fp4") != std::string::npos;
  if (!is_float && algorithm != "mixed_precision") {
    settings.refuse("quant_algo", "a kind of FP8 or NVFP4", kOtherCheckpoint);
  }
}

void check_compressed_tensors(const Config& settings) {
  // Rotated weights have ordinary names and shapes, so nothing else would notice.
  if (!settings.child("transform_config").keys().empty()) {
    settings.refuse("transform_config", "empty", kOtherCheckpoint);
  }
  const Config sparsity = settings.child("sparsity_config");
  if (sparsity.word("format", "dense") != "dense") sparsity.refuse("format", "dense", kOtherCheckpoint);
  const Config groups = settings.child("config_groups");
  for (const std::string& name : groups.keys()) {
    const Config weights = groups.child(name).child("weights");
    const int bits = weights.size("num_bits", 8);
    if (bits != 4 && bits != 8) weights.refuse("num_bits", "4 or 8", kOtherCheckpoint);
  }
}

}  // namespace

Config quantization_settings(const std::filesystem::path& folder, const Config& config) {
  for (const Config& holder : {config, config.child("text_config")}) {
    for (const char* key : {"quantization_config", "compression_config"}) {
      if (holder.has(key)) return holder.child(key);
    }
  }
  for (const auto& [file, method] : {std::pair{"hf_quant_config.json", "modelopt"},
                                     {"quantize_config.json", "gptq"},
                                     {"quant_config.json", "awq"}}) {
    const auto text = checkpoint::read_text(folder / file);
    if (!text) continue;
    Config settings(*text, (folder / file).string());
    if (settings.has("quantization")) settings = settings.child("quantization");
    if (!settings.has("quant_method")) settings.set_word("quant_method", method);
    return settings;
  }
  return config.child("quantization_config");
}

Quantization read_quantization(const std::filesystem::path& folder, const Config& config) {
  const Config settings = quantization_settings(folder, config);
  if (settings.keys().empty()) return {};
  Quantization quantization{.method =
                                settings.word("quant_method", settings.has("quant_algo") ? "modelopt" : "")};
  const std::string& method = quantization.method;
  add_block_sizes(settings, quantization.block_sizes);
  if (method == "awq") {
    check_awq(settings);
    quantization.packing = Quantization::Packing::kAwq;
  } else if (method == "auto-round" || method == "auto_round" || method == "intel/auto-round") {
    read_auto_round(settings, quantization);
  } else if (method == "gptq") {
    read_gptq(settings, quantization);
  } else if (method.starts_with("modelopt")) {
    check_modelopt(settings);
  } else if (method == "compressed-tensors") {
    check_compressed_tensors(settings);
  } else if (method != "fp8" && method != "fbgemm_fp8" && method != "mxfp4") {
    settings.refuse("quant_method",
                    "auto-round, awq, compressed-tensors, fbgemm_fp8, fp8, gptq, modelopt or mxfp4",
                    kOtherCheckpoint);
  }
  const Config groups = settings.child("config_groups");
  for (const std::string& name : groups.keys()) {
    add_block_sizes(groups.child(name).child("weights"), quantization.block_sizes);
  }
  return quantization;
}

}  // namespace sluice::models
