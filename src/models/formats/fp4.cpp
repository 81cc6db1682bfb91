// E2M1 codes, two to a byte, with a one-byte factor for each group: NVFP4 and MXFP4.
#include <cmath>
#include <stdexcept>
#include <utility>

#include "models/formats/packing.h"

namespace sluice::models {
namespace {

constexpr int kNvGroup = 16;
constexpr int kMxGroup = 32;

class Fp4Matrix final : public Matrix {
 public:
  Fp4Matrix(int rows, int columns, int group, Tensor codes, Tensor factors, float scale)
      : Matrix(rows, columns,
               {.codes = Encoding::Codes::kFp4,
                .span = columns,
                .factors = group == kNvGroup ? Encoding::Factors::kE4M3 : Encoding::Factors::kE8M0,
                .group = group}),
        codes_(std::move(codes)),
        factors_(std::move(factors)),
        scale_(scale) {}

  void read_row(int row, EncodedRow& out) const override {
    unpack_nibbles(bytes_at(codes_, size_t{1} * row * (columns() / 2)), columns(), out.codes.data());
    std::memcpy(out.factors.data(), bytes_at(factors_, row * out.factors.size()), out.factors.size());
    out.scales[0] = scale_;
  }

  void release_rows(int first, int count) const override {
    release_part(codes_, rows(), first, count);
    release_part(factors_, rows(), first, count);
  }

 private:
  Tensor codes_;
  Tensor factors_;
  float scale_;
};

void require_whole_groups(const Module& module, int64_t columns, int group) {
  if (columns % group == 0) return;
  throw std::runtime_error(module.name() + " has " + std::to_string(columns) +
                           " inputs, which is not a multiple of " + std::to_string(group) +
                           " as its format needs; check that config.json describes these weights");
}

// ModelOpt's scale for the whole tensor multiplies; compressed-tensors' divides.
float tensor_scale(const Module& module) {
  const bool divides = module.find(".weight_global_scale") != nullptr;
  const Tensor& tensor = module.part(divides ? ".weight_global_scale" : ".weight_scale_2", {1});
  const float stored = read_floats(tensor).front();
  const float scale = divides ? 1 / stored : stored;
  if (std::isfinite(scale)) return scale;
  throw std::runtime_error("tensor " + tensor.name + " is " + std::to_string(stored) +
                           ", which is no usable scale; quantize the model again");
}

}  // namespace

MatrixPtr mxfp4_blocks(const Module& module, const Shape& shape) {
  const int64_t columns = shape.back();
  require_whole_groups(module, columns, kMxGroup);
  Shape blocks = shape;
  blocks.back() /= kMxGroup;
  const Tensor& factors = module.part("_scales", blocks, DType::kU8);
  blocks.push_back(kMxGroup / 2);
  const Tensor& codes = module.part("_blocks", blocks, DType::kU8);
  return std::make_shared<Fp4Matrix>(codes.elements() / (columns / 2), columns, kMxGroup, codes, factors, 1);
}

MatrixPtr fp4_matrix(const Module& module, const std::string& suffix, int rows, int columns) {
  const Tensor& codes = module.part(suffix, {rows, columns / 2});
  const DType factor_type = module.part(".weight_scale").dtype;
  const bool is_mx = factor_type == DType::kU8 || factor_type == DType::kF8E8M0;
  const int group = is_mx ? kMxGroup : kNvGroup;
  require_whole_groups(module, columns, group);
  const Tensor& factors =
      module.part(".weight_scale", {rows, columns / group}, is_mx ? factor_type : DType::kF8E4M3);
  return std::make_shared<Fp4Matrix>(rows, columns, group, codes, factors, is_mx ? 1 : tensor_scale(module));
}

}  // namespace sluice::models
