#include "models/formats/formats.h"

#include <stdexcept>
#include <utility>

namespace sluice::models {

Module::Module(const checkpoint::Tensors& tensors, std::string name, TensorNames& read)
    : tensors_(tensors), name_(std::move(name)), read_(read) {}

std::vector<std::string> Module::suffixes() const {
  std::vector<std::string> found;
  for (auto at = tensors_.lower_bound(name_); at != tensors_.end() && at->first.starts_with(name_); ++at)
    found.push_back(at->first.substr(name_.size()));
  return found;
}

const Tensor* Module::find(const std::string& suffix) const {
  const auto found = tensors_.find(name_ + suffix);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& Module::part(const std::string& suffix) const {
  const Tensor* tensor = find(suffix);
  if (tensor == nullptr) refuse_missing(name_ + suffix);
  read_.insert(tensor->name);
  return *tensor;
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

// Despite its name, "weight_scale_inv" multiplies too. "scale" is DeepSeek's own name for it.
std::string scale_suffix(const Module& module) {
  for (const char* suffix : {".weight_scale_inv", ".scale"}) {
    if (module.find(suffix)) return suffix;
  }
  return ".weight_scale";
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
      if (quantization.packing == Quantization::Packing::kAwq)
        return {awq_matrix(module, rows, columns, quantization)};
      if (quantization.packing == Quantization::Packing::kGptq)
        return gptq_matrix(module, rows, columns, quantization);
      throw std::runtime_error(module.name() +
                               " is packed by AWQ or GPTQ, but config.json does not say which; "
                               "restore its quantization_config");
    }
    const char* suffix = module.find(".weight_packed") ? ".weight_packed" : ".weight";
    const Tensor& codes = module.part(module.find(suffix) || !module.find("") ? suffix : "");
    const DType dtype = codes.dtype;
    // DeepSeek stores pairs of FP4 codes as signed bytes.
    if (dtype == DType::kU8 ||
        (dtype == DType::kI8 && module.find(".scale") && same_shape(codes.shape, {rows, columns / 2})))
      return {fp4_matrix(module, suffix, rows, columns, quantization)};
    if (dtype == DType::kF8E4M3 || dtype == DType::kI8 || dtype == DType::kI32) {
      return scaled_matrix(module, rows, columns, quantization);
    }
  }
  const char* plain = module.find("") ? "" : ".weight";
  if (shape.size() == 3) {
    const bool is_quantized = module.find(plain) ? dtype_size(module.part(plain).dtype) == 1
                                                 : module.find("_packed") || module.find(".weight_packed") ||
                                                       module.find(".qweight");
    if (is_quantized) return {stacked_matrix(module, shape, quantization)};
  }
  return {plain_matrix(module.plain_part(plain, shape))};
}

}  // namespace sluice::models
