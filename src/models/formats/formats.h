// The ways that safetensors checkpoints store a matrix. A module's own tensors say which it uses, so the
// lists of modules that a quantizer skipped need no reading.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/config.h"
#include "models/weights.h"

namespace sluice::models {

// What the tensors cannot say for themselves.
struct Quantization {
  std::string method;  // "quant_method"; empty for none
  // The stated sizes of groups and blocks. The last of a row may be shorter.
  std::vector<int> block_sizes;
  bool symmetric = false;      // GPTQ: every zero point is the middle code
  bool zeros_less_one = true;  // GPTQ's first format stores each zero point less one
};

// From config.json, or the file that older quantizers write beside it. Refuses what cannot be run.
Quantization read_quantization(const std::filesystem::path& folder, const Config& config);

// The tensors whose names begin with one module's.
class Module {
 public:
  Module(const checkpoint::Tensors& tensors, std::string name);

  const std::string& name() const { return name_; }
  const Tensor* find(const std::string& suffix) const;
  // These throw for a tensor that is missing or differs.
  const Tensor& part(const std::string& suffix) const;
  const Tensor& part(const std::string& suffix, const Shape& shape) const;
  const Tensor& part(const std::string& suffix, const Shape& shape, DType dtype) const;
  // F32, F16 or BF16, given `shape` even where the file has more or fewer dimensions of size 1.
  Tensor plain_part(const std::string& suffix, const Shape& shape) const;

 private:
  const checkpoint::Tensors& tensors_;
  std::string name_;
};

StoredMatrix read_matrix(const Module& module, const Shape& shape, const Quantization& quantization);

// The formats that read_matrix chooses from.

// gpt-oss's "_blocks" and "_scales".
MatrixPtr mxfp4_blocks(const Module& module, const Shape& shape);
// NVFP4 and MXFP4 from ModelOpt and compressed-tensors, with the codes in the tensor `suffix`.
MatrixPtr fp4_matrix(const Module& module, const std::string& suffix, int rows, int columns);
// FP8 from any quantizer, and compressed-tensors' integers, packed or not.
StoredMatrix scaled_matrix(const Module& module, int rows, int columns, const Quantization& quantization);
MatrixPtr awq_matrix(const Module& module, int rows, int columns, const Quantization& quantization);
StoredMatrix gptq_matrix(const Module& module, int rows, int columns, const Quantization& quantization);

}  // namespace sluice::models
