#include "models/formats/formats.h"

#include <stdexcept>
#include <utility>

namespace sluice::models {
namespace {

constexpr std::string_view kOtherCheckpoint = "use a checkpoint in another format";

void add_block_sizes(const Config& settings, std::vector<int>& sizes) {
  if (settings.has("group_size")) {
    sizes.push_back(settings.integer("group_size", -1, Config::kMaxSize));
    if (sizes.back() == 0) settings.refuse("group_size", "positive, or -1 for whole rows");
  }
  for (const char* key : {"weight_block_size", "block_structure"}) {
    if (!settings.has_list(key)) continue;
    for (const double size : settings.numbers(key)) {
      if (size < 1 || size > Config::kMaxSize) settings.refuse(key, "a list of sizes");
      sizes.push_back(static_cast<int>(size));
    }
  }
}

Config find_settings(const std::filesystem::path& folder, const Config& config) {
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

void check_awq(const Config& settings) {
  for (const char* key : {"version", "format"}) {
    if (settings.word(key, "gemm") != "gemm") settings.refuse(key, "gemm", kOtherCheckpoint);
  }
  if (settings.size("bits", 4) != 4) settings.refuse("bits", "4", kOtherCheckpoint);
}

void read_gptq(const Config& settings, Quantization& quantization) {
  const char* key = settings.has("checkpoint_format") ? "checkpoint_format" : "format";
  const std::string format = settings.word(key, "gptq");
  if (format != "gptq" && format != "gptq_v2") settings.refuse(key, "gptq or gptq_v2", kOtherCheckpoint);
  const int bits = settings.size("bits", 4);
  if (bits != 4 && bits != 8) settings.refuse("bits", "4 or 8", kOtherCheckpoint);
  quantization.zeros_less_one = format == "gptq";
  // "dynamic" gives some modules other settings, and then only their zero points tell.
  quantization.symmetric = settings.flag("sym") && settings.child("dynamic").keys().empty();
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

Quantization read_quantization(const std::filesystem::path& folder, const Config& config) {
  const Config settings = find_settings(folder, config);
  if (settings.keys().empty()) return {};
  Quantization quantization{.method =
                                settings.word("quant_method", settings.has("quant_algo") ? "modelopt" : "")};
  const std::string& method = quantization.method;
  if (method == "awq") {
    check_awq(settings);
  } else if (method == "gptq") {
    read_gptq(settings, quantization);
  } else if (method == "modelopt") {
    check_modelopt(settings);
  } else if (method == "compressed-tensors") {
    check_compressed_tensors(settings);
  } else if (method != "fp8" && method != "fbgemm_fp8" && method != "mxfp4") {
    settings.refuse("quant_method", "awq, compressed-tensors, fbgemm_fp8, fp8, gptq, modelopt or mxfp4",
                    kOtherCheckpoint);
  }
  add_block_sizes(settings, quantization.block_sizes);
  const Config groups = settings.child("config_groups");
  for (const std::string& name : groups.keys()) {
    add_block_sizes(groups.child(name).child("weights"), quantization.block_sizes);
  }
  return quantization;
}

Module::Module(const checkpoint::Tensors& tensors, std::string name)
    : tensors_(tensors), name_(std::move(name)) {}

const Tensor* Module::find(const std::string& suffix) const {
  const auto found = tensors_.find(name_ + suffix);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& Module::part(const std::string& suffix) const {
  if (const Tensor* tensor = find(suffix)) return *tensor;
  refuse_missing(name_ + suffix);
}

const Tensor& Module::part(const std::string& suffix, const Shape& shape) const {
  const Tensor& tensor = part(suffix);
  require_shape(tensor.name, tensor.shape, shape);
  return tensor;
}

const Tensor& Module::part(const std::string& suffix, const Shape& shape, DType dtype) const {
  const Tensor& tensor = part(suffix, shape);
  if (tensor.dtype == dtype) return tensor;
  throw std::runtime_error("tensor " + tensor.name + " is " + std::string(dtype_name(tensor.dtype)) +
                           " where " + std::string(dtype_name(dtype)) + " is needed; " +
                           std::string(kOtherCheckpoint));
}

Tensor Module::plain_part(const std::string& suffix, const Shape& shape) const {
  Tensor tensor = part(suffix, shape);
  if (tensor.dtype != DType::kF32 && tensor.dtype != DType::kF16 && tensor.dtype != DType::kBF16) {
    throw std::runtime_error("tensor " + tensor.name + " is " + std::string(dtype_name(tensor.dtype)) +
                             " where F32, F16 or BF16 is needed; " + std::string(kOtherCheckpoint));
  }
  tensor.shape = shape;
  return tensor;
}

StoredMatrix read_matrix(const Module& module, const Shape& shape, const Quantization& quantization) {
  if (module.find("_blocks")) return {mxfp4_blocks(module, shape)};
  if (module.find(".pre_quant_scale")) {
    throw std::runtime_error(module.name() +
                             " scales its inputs (pre_quant_scale), which is not supported; " +
                             std::string(kOtherCheckpoint));
  }
  if (shape.size() == 2) {
    const auto rows = static_cast<int>(shape[0]);
    const auto columns = static_cast<int>(shape[1]);
    if (module.find(".qweight")) {
      if (quantization.method == "awq") return {awq_matrix(module, rows, columns, quantization)};
      if (quantization.method == "gptq") return gptq_matrix(module, rows, columns, quantization);
      throw std::runtime_error(module.name() +
                               " is packed by AWQ or GPTQ, but config.json does not say which; "
                               "restore its quantization_config");
    }
    const char* suffix = module.find(".weight_packed") ? ".weight_packed" : ".weight";
    const DType dtype = module.part(suffix).dtype;
    if (dtype == DType::kU8) return {fp4_matrix(module, suffix, rows, columns)};
    if (dtype == DType::kF8E4M3 || dtype == DType::kI8 || dtype == DType::kI32) {
      return scaled_matrix(module, rows, columns, quantization);
    }
  }
  return {plain_matrix(module.plain_part(module.find("") ? "" : ".weight", shape))};
}

}  // namespace sluice::models
