// Matrices that encode another's weights anew, a row at a time.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "graph/matrix.h"
#include "graph/numbers.h"

namespace sluice {
namespace {

constexpr int kBlock = 32;

using Encoder = void (*)(std::span<const float> weights, EncodedRow& out);

// Magnitudes order as their bits do, with NaN last, and an integer maximum vectorises.
int32_t largest_magnitude_bits(std::span<const float> weights) {
  int32_t largest = 0;
  for (const float weight : weights) largest = std::max(largest, std::bit_cast<int32_t>(weight) & 0x7FFFFFFF);
  return largest;
}

class ConvertedMatrix final : public Matrix {
 public:
  ConvertedMatrix(MatrixPtr source, const Encoding& encoding, Encoder encode)
      : Matrix(source->rows(), source->columns(), encoding), source_(std::move(source)), encode_(encode) {}

  void read_row(int row, EncodedRow& out) const override {
    thread_local EncodedRow stored;
    thread_local std::vector<float> weights;
    stored.resize(source_->encoding(), columns());
    weights.resize(columns());
    source_->read_row(row, stored);
    decode_row(source_->encoding(), stored, weights);
    if (!encoding().is_plain()) require_roundable(weights, row);
    encode_(weights, out);
  }

  void release_rows(int first, int count) const override { source_->release_rows(first, count); }

  void check_unchanged() const override { source_->check_unchanged(); }

 private:
  // Rounding would turn a NaN, or a weight beyond the reach of an f16 scale, into an ordinary number.
  void require_roundable(std::span<const float> weights, int row) const {
    constexpr float kLargest = 65504;
    const int32_t largest = largest_magnitude_bits(weights);
    if (largest <= std::bit_cast<int32_t>(kLargest)) return;
    throw std::runtime_error(
        "row " + std::to_string(row) + " of a " + shape_text({rows(), columns()}) + " weight matrix holds " +
        std::to_string(std::bit_cast<float>(largest)) +
        ", which cannot be quantized; use a checkpoint whose weights are ordinary numbers");
  }

  MatrixPtr source_;
  Encoder encode_;
};

float round_to_f16(float value) { return f16_to_float(float_to_f16(value)); }

std::span<const float> block_at(std::span<const float> weights, size_t block) {
  return weights.subspan(block * kBlock, std::min<size_t>(kBlock, weights.size() - block * kBlock));
}

// The nearest of 0 to `top` to `weight / scale + shift`, for each weight.
void round_block(std::span<const float> block, float scale, float shift, float top, uint8_t* codes) {
  const float inverse = scale > 0 ? 1 / scale : 0;
  for (size_t i = 0; i < block.size(); ++i) {
    codes[i] = static_cast<uint8_t>(std::min(top, std::max(0.0F, block[i] * inverse + shift + 0.5F)));
  }
}

void encode_f32(std::span<const float> weights, EncodedRow& out) {
  std::memcpy(out.codes.data(), weights.data(), weights.size_bytes());
}

void encode_int8(std::span<const float> weights, EncodedRow& out) {
  for (size_t index = 0; index < out.scales.size(); ++index) {
    const auto block = block_at(weights, index);
    out.scales[index] = round_to_f16(std::bit_cast<float>(largest_magnitude_bits(block)) / 127);
    round_block(block, out.scales[index], 128, 255, &out.codes[index * kBlock]);
  }
}

void encode_int4(std::span<const float> weights, EncodedRow& out) {
  for (size_t index = 0; index < out.scales.size(); ++index) {
    const auto block = block_at(weights, index);
    float low = block[0];
    float high = block[0];
    for (const float weight : block) {
      low = std::min(low, weight);
      high = std::max(high, weight);
    }
    // Giving up a quarter step at each end buys a finer step for the other thirty weights.
    const float scale = out.scales[index] = round_to_f16((high - low) / 15.5F);
    const float offset = out.offsets[index] = round_to_f16(low + scale / 4);
    round_block(block, scale, scale > 0 ? -offset / scale : 0, 15, &out.codes[index * kBlock]);
  }
}

}  // namespace

MatrixPtr widened(MatrixPtr source) {
  return std::make_shared<ConvertedMatrix>(std::move(source), Encoding{}, encode_f32);
}

MatrixPtr quantized(MatrixPtr source, int bits) {
  constexpr Encoding kInt8{
      .codes = Encoding::Codes::kUint8, .zero = 128, .group_size = kBlock, .f16_scales = true};
  constexpr Encoding kInt4{
      .codes = Encoding::Codes::kUint4, .group_size = kBlock, .f16_scales = true, .offsets = true};
  return bits == 8 ? std::make_shared<ConvertedMatrix>(std::move(source), kInt8, encode_int8)
                   : std::make_shared<ConvertedMatrix>(std::move(source), kInt4, encode_int4);
}

}  // namespace sluice
