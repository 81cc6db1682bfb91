// Quantized experts that share their tensors. Each expert's slice is read as a module of its own.
#include <algorithm>
#include <climits>
#include <stdexcept>
#include <utility>

#include "models/formats/packing.h"

namespace sluice::models {
namespace {

class StackedMatrix final : public Matrix {
 public:
  explicit StackedMatrix(std::vector<MatrixPtr> experts)
      : Matrix(static_cast<int>(experts.size()) * experts.front()->rows(), experts.front()->columns(),
               experts.front()->encoding()),
        experts_(std::move(experts)),
        expert_rows_(experts_.front()->rows()) {}

  void read_row(int row, EncodedRow& out) const override {
    experts_[row / expert_rows_]->read_row(row % expert_rows_, out);
  }

  void release_rows(int first, int count) const override {
    for (const int end = first + count; first < end;) {
      const int own = std::min(end - first, expert_rows_ - first % expert_rows_);
      experts_[first / expert_rows_]->release_rows(first % expert_rows_, own);
      first += own;
    }
  }

 private:
  std::vector<MatrixPtr> experts_;
  int expert_rows_;
};

class TransposedFp8Matrix final : public Matrix {
 public:
  TransposedFp8Matrix(int rows, int columns, Tensor codes, const Scales& scales)
      : Matrix(rows, columns,
               {.codes = Encoding::Codes::kE4M3,
                .group_size = scales.group_size(),
                .f16_scales = scales.are_f16()}),
        codes_(std::move(codes)),
        scales_(scales) {}

  void read_row(int row, EncodedRow& out) const override {
    for (size_t i = 0; i < out.codes.size(); ++i) out.codes[i] = *bytes_at(codes_, i * rows() + row);
    scales_.read_row(row, out.scales.data());
  }

  // Every page holds a piece of every row, so only the last rows free any.
  void release_rows(int first, int count) const override {
    if (first + count == rows()) release_part(codes_, 1, 0, 1);
  }

 private:
  Tensor codes_;
  Scales scales_;
};

// A stack is a bare parameter, so quantizers name its parts "down_proj_scale" or "down_proj_weight_scale"
// where a linear layer has "down_proj.weight_scale".
std::string linear_suffix(const std::string& suffix) {
  if (suffix.starts_with('.')) return suffix;
  return suffix.starts_with("_weight") ? "." + suffix.substr(1) : ".weight" + suffix;
}

// A tensor without the experts' dimension, such as one scale for them all, stays whole.
Tensor slice_of(Tensor tensor, int64_t expert, int64_t count) {
  if (tensor.shape.empty() || tensor.shape.front() != count) return tensor;
  tensor.shape.erase(tensor.shape.begin());
  tensor.data += expert * tensor.bytes();
  return tensor;
}

}  // namespace

MatrixPtr stacked_matrix(const Module& module, const Shape& shape, const Quantization& quantization) {
  const int64_t count = shape[0];
  const std::vector<std::string> suffixes = module.suffixes();
  for (const std::string& suffix : suffixes) {
    const Tensor& tensor = *module.find(suffix);
    const bool is_stack = tensor.shape.size() == 3;
    const std::string name = linear_suffix(suffix);
    const bool is_codes = name == ".weight" || name == ".weight_packed" || name == ".qweight";
    if ((is_stack && tensor.shape.front() != count) ||
        (is_codes && (!is_stack || count * shape[1] > INT_MAX)))
      refuse_shape(tensor.name, tensor.shape, std::to_string(count) + " experts");
  }
  std::vector<MatrixPtr> experts;
  for (int64_t expert = 0; expert < count; ++expert) {
    checkpoint::Tensors slices;
    for (const std::string& suffix : suffixes)
      slices[module.name() + linear_suffix(suffix)] = slice_of(*module.find(suffix), expert, count);
    StoredMatrix stored = read_matrix(module.among(slices), {shape[1], shape[2]}, quantization);
    if (!stored.column_order.empty() || (expert > 0 && stored.matrix->encoding() != experts[0]->encoding())) {
      throw std::runtime_error("the experts of " + module.name() +
                               " are in activation order or in several formats; " +
                               std::string(kOtherCheckpoint));
    }
    experts.push_back(std::move(stored.matrix));
  }
  return std::make_shared<StackedMatrix>(std::move(experts));
}

std::vector<MatrixPtr> transposed_fp8_experts(const Module& module, const Shape& shape,
                                              const Quantization& quantization) {
  Tensor codes = module.part("", shape, DType::kF8E4M3);
  codes.shape = shape;
  const Tensor& scales = module.part(module.find("_scale_inv")      ? "_scale_inv"
                                     : module.find("_weight_scale") ? "_weight_scale"
                                                                    : "_scale");
  if (scales.elements() > 1 && scales.shape.front() != shape[0])
    refuse_shape(scales.name, scales.shape, std::to_string(shape[0]) + " experts");
  const auto columns = static_cast<int>(shape[1]);
  const auto rows = static_cast<int>(shape[2]);
  std::vector<MatrixPtr> experts(shape[0]);
  for (int64_t i = 0; i < shape[0]; ++i) {
    Tensor own = slice_of(scales, i, shape[0]);
    if (own.shape.size() == 1) own.shape.insert(own.shape.begin(), 1);  // one for each output
    experts[i] = std::make_shared<TransposedFp8Matrix>(
        rows, columns, slice_of(codes, i, shape[0]),
        Scales(own, Scales::Order::kByColumn, rows, columns, quantization));
  }
  return experts;
}

}  // namespace sluice::models
