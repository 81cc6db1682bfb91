// The ways that safetensors checkpoints store a matrix. A module's own tensors say which it uses, so the
// lists of modules that a quantizer skipped need no reading.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/formats/quantization.h"
#include "models/weights.h"

namespace sluice::models {

using TensorNames = std::set<std::string>;

// The tensors whose names begin with one module's.
class Module {
 public:
  // The stored names of the parts that are read are added to `read`.
  Module(const checkpoint::Tensors& tensors, std::string name, TensorNames& read);

  const std::string& name() const { return name_; }
  const Tensor* find(const std::string& suffix) const;
  // These throw for a tensor that is missing or differs.
  const Tensor& part(const std::string& suffix) const;
  const Tensor& part(const std::string& suffix, const Shape& shape) const;
  const Tensor& part(const std::string& suffix, const Shape& shape, DType dtype) const;
  // F32, F16 or BF16, given `shape` even where the file has more or fewer dimensions of size 1.
  Tensor plain_part(const std::string& suffix, const Shape& shape) const;
  // Those of every tensor, such as ".weight".
  std::vector<std::string> suffixes() const;
  // The same module, among other tensors.
  Module among(const checkpoint::Tensors& tensors) const { return {tensors, name_, read_}; }

 private:
  const checkpoint::Tensors& tensors_;
  std::string name_;
  TensorNames& read_;
};

StoredMatrix read_matrix(const Module& module, const Shape& shape, const Quantization& quantization);

// The formats that read_matrix chooses from.

// gpt-oss's "_blocks" and "_scales".
MatrixPtr mxfp4_blocks(const Module& module, const Shape& shape);
// NVFP4 and MXFP4 from ModelOpt and compressed-tensors, with the codes in the tensor `suffix`.
MatrixPtr fp4_matrix(const Module& module, const std::string& suffix, int rows, int columns,
                     const Quantization& quantization);
// FP8 from any quantizer, and compressed-tensors' integers, packed or not.
StoredMatrix scaled_matrix(const Module& module, int rows, int columns, const Quantization& quantization);
MatrixPtr awq_matrix(const Module& module, int rows, int columns, const Quantization& quantization);
StoredMatrix gptq_matrix(const Module& module, int rows, int columns, const Quantization& quantization);
// Quantized experts in tensors whose first dimension is the expert. `shape` is [experts, rows, columns].
MatrixPtr stacked_matrix(const Module& module, const Shape& shape, const Quantization& quantization);

// FP8 experts in one tensor. `shape` is [experts, columns, rows].
std::vector<MatrixPtr> transposed_fp8_experts(const Module& module, const Shape& shape,
                                              const Quantization& quantization);

// The suffix of the tensor that scales a module's codes.
std::string scale_suffix(const Module& module);

}  // namespace sluice::models
