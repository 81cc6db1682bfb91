// E2M1 codes, two to a byte, with a one-byte scale for each block: NVFP4 and MXFP4.
#include <cmath>
#include <stdexcept>
#include <utility>

#include "models/formats/packing.h"

namespace sluice::models {
namespace {

constexpr int kNvfp4Block = 16;
constexpr int kMxfp4Block = 32;

class Fp4Matrix final : public Matrix {
 public:
  Fp4Matrix(int rows, int columns, int block_size, Tensor codes, Tensor sub_block_scales, float scale)
      : Matrix(rows, columns,
               {.codes = Encoding::Codes::kFp4,
                .group_size = columns,
                .sub_block_scales = block_size == kNvfp4Block ? Encoding::SubBlockScales::kE4M3
                                                              : Encoding::SubBlockScales::kE8M0,
                .sub_block_size = block_size}),
        codes_(std::move(codes)),
        sub_block_scales_(std::move(sub_block_scales)),
        scale_(scale) {}

  void read_row(int row, EncodedRow& out) const override {
    unpack_nibbles(bytes_at(codes_, size_t{1} * row * (columns() / 2)), columns(), out.codes.data());
    std::memcpy(out.sub_block_scales.data(), bytes_at(sub_block_scales_, row * out.sub_block_scales.size()),
                out.sub_block_scales.size());
    out.scales[0] = scale_;
  }

  void release_rows(int first, int count) const override {
    release_part(codes_, rows(), first, count);
    release_part(sub_block_scales_, rows(), first, count);
  }

  void check_unchanged() const override {
    if (codes_.storage) codes_.storage->check_unchanged();
  }

 private:
  Tensor codes_;
  Tensor sub_block_scales_;
  float scale_;
};

void require_whole_blocks(const Module& module, int64_t columns, int block_size) {
  if (columns % block_size == 0) return;
  throw std::runtime_error(module.name() + " has " + std::to_string(columns) +
                           " inputs, which is not a multiple of " + std::to_string(block_size) +
                           " as its format needs; check that config.json describes these weights");
}

// ModelOpt's scale for the whole tensor multiplies; compressed-tensors' divides.
float tensor_scale(const Module& module, const Quantization& quantization) {
  const bool divides = module.find(".weight_global_scale") != nullptr;
  const Tensor& tensor = module.part(divides ? ".weight_global_scale" : ".weight_scale_2", {1});
  if (!quantization.has_values) return 1;
  const float stored = read_floats(tensor).front();
  const float scale = divides ? 1 / stored : stored;
  if (std::isfinite(scale)) return scale;
  throw std::runtime_error("tensor " + tensor.name + " is " + std::to_string(stored) +
                           ", which is no usable scale; quantize the model again");
}

}  // namespace

MatrixPtr mxfp4_blocks(const Module& module, const Shape& shape) {
  const int64_t columns = shape.back();
  require_whole_blocks(module, columns, kMxfp4Block);
  Shape blocks = shape;
  blocks.back() /= kMxfp4Block;
  const Tensor& sub_block_scales = module.part("_scales", blocks, DType::kU8);
  blocks.push_back(kMxfp4Block / 2);
  const Tensor& codes = module.part("_blocks", blocks, DType::kU8);
  return std::make_shared<Fp4Matrix>(codes.elements() / (columns / 2), columns, kMxfp4Block, codes,
                                     sub_block_scales, 1);
}

MatrixPtr fp4_matrix(const Module& module, const std::string& suffix, int rows, int columns,
                     const Quantization& quantization) {
  const std::string scales = scale_suffix(module);
  const Tensor& codes = module.part(suffix, {rows, columns / 2});
  const DType scale_type = module.part(scales).dtype;
  const bool is_mx = scale_type == DType::kU8 || scale_type == DType::kF8E8M0;
  const int block_size = is_mx ? kMxfp4Block : kNvfp4Block;
  require_whole_blocks(module, columns, block_size);
  const Tensor& sub_block_scales =
      module.part(scales, {rows, columns / block_size}, is_mx ? scale_type : DType::kF8E4M3);
  return std::make_shared<Fp4Matrix>(rows, columns, block_size, codes, sub_block_scales,
                                     is_mx ? 1 : tensor_scale(module, quantization));
}

}  // namespace sluice::models
