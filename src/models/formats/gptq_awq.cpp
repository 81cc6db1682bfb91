// GPTQ and AWQ. Both store the matrix transposed, in 32-bit words: GPTQ packs a word with consecutive inputs,
// and AWQ with eight outputs in a shuffled order.
#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <utility>

#include "models/formats/packing.h"

namespace sluice::models {
namespace {

// Copies one column of a tensor of words.
void gather_words(const Tensor& tensor, size_t width, size_t column, std::vector<uint32_t>& words) {
  words.resize(tensor.elements() / width);
  for (size_t i = 0; i < words.size(); ++i) words[i] = element<uint32_t>(tensor, i * width + column);
}

class TransposedWords : public Matrix {
 public:
  TransposedWords(int rows, int columns, const Encoding& encoding, Tensor codes)
      : Matrix(rows, columns, encoding), codes_(std::move(codes)) {}

  // Every page holds a piece of every row, so only the last rows free any.
  void release_rows(int first, int count) const final {
    if (first + count == rows()) release_part(codes_, 1, 0, 1);
  }

  void check_unchanged() const override {
    if (codes_.storage) codes_.storage->check_unchanged();
  }

 protected:
  Tensor codes_;
};

struct GptqParts {
  int bits = 4;
  Scales scales;
  std::optional<Tensor> zeros;
  bool zeros_less_one = true;
  std::vector<int> order;
};

class GptqMatrix final : public TransposedWords {
 public:
  GptqMatrix(int rows, int columns, Tensor codes, GptqParts parts)
      : TransposedWords(rows, columns, integer_encoding(parts.bits, parts.scales, parts.zeros.has_value()),
                        std::move(codes)),
        parts_(std::move(parts)) {}

  void read_row(int row, EncodedRow& out) const override {
    thread_local std::vector<uint32_t> words;
    gather_words(codes_, rows(), row, words);
    if (parts_.bits == 4) {
      unpack_nibbles(reinterpret_cast<const uint8_t*>(words.data()), columns(), out.codes.data());
    } else {
      std::memcpy(out.codes.data(), words.data(), columns());
    }
    reorder_codes(parts_.order, out.codes);
    parts_.scales.read_row(row, out.scales.data());
    if (!parts_.zeros) return;
    const int per_word = 32 / parts_.bits;
    const uint32_t mask = (1U << parts_.bits) - 1;
    // The one was taken from whole words, so a zero point of 0 has borrowed from its neighbour.
    const uint32_t ones = parts_.zeros_less_one ? UINT32_MAX / mask : 0;
    gather_words(*parts_.zeros, ceil_div(rows(), per_word), row / per_word, words);
    for (size_t i = 0; i < words.size(); ++i) {
      const auto zero = static_cast<int>((words[i] + ones) >> (row % per_word * parts_.bits) & mask);
      out.offsets[i] = (encoding().zero - zero) * out.scales[i];
    }
  }

 private:
  GptqParts parts_;
};

class AwqMatrix final : public TransposedWords {
 public:
  AwqMatrix(int rows, int columns, Tensor codes, const Scales& scales, Tensor zeros)
      : TransposedWords(rows, columns, integer_encoding(4, scales, true), std::move(codes)),
        scales_(scales),
        zeros_(std::move(zeros)) {}

  void read_row(int row, EncodedRow& out) const override {
    // Eight rows share each word, and the strided reads are most of the cost, so a thread keeps its last.
    thread_local struct {
      std::pair<uint64_t, int> key;
      std::vector<uint32_t> codes;
      std::vector<uint32_t> zeros;
    } last;
    if (const std::pair key(serial_, row / 8); key != last.key) {
      gather_words(codes_, rows() / 8, row / 8, last.codes);
      gather_words(zeros_, rows() / 8, row / 8, last.zeros);
      last.key = key;
    }
    constexpr std::array kShifts = {0, 16, 4, 20, 8, 24, 12, 28};
    const int shift = kShifts[row % 8];
    const uint32_t* __restrict words = last.codes.data();
    uint8_t* __restrict codes = out.codes.data();
    for (int i = 0, count = columns(); i < count; ++i) codes[i] = words[i] >> shift & 15;
    scales_.read_row(row, out.scales.data());
    for (size_t i = 0; i < out.offsets.size(); ++i) {
      out.offsets[i] = (encoding().zero - static_cast<int>(last.zeros[i] >> shift & 15)) * out.scales[i];
    }
  }

 private:
  static inline std::atomic<uint64_t> serials_ = 0;

  uint64_t serial_ = ++serials_;  // unlike an address, never used twice
  Scales scales_;
  Tensor zeros_;
};

Scales read_scales(const Module& module, int rows, int columns, const Quantization& quantization) {
  Scales scales(module.part(".scales"), Scales::Order::kByColumn, rows, columns, quantization);
  module.part(".scales", {scales.per_row(), rows});
  return scales;
}

// Symmetric quantizers fill qzeros with the middle code, and only some of them subtract the one that the
// format calls for. An asymmetric module's zero points differ among themselves.
bool is_symmetric(const Module& module, int bits, const Quantization& quantization) {
  if (quantization.symmetry != Quantization::Symmetry::kByModule)
    return quantization.symmetry == Quantization::Symmetry::kSymmetric;
  const Tensor* zeros = module.find(".qzeros");
  if (zeros == nullptr) return true;
  const uint8_t* bytes = bytes_at(*zeros, 0);
  const auto is_filled_with = [&](uint8_t value) {
    return std::all_of(bytes, bytes + zeros->bytes(), [value](uint8_t byte) { return byte == value; });
  };
  return is_filled_with(bits == 4 ? 0x88 : 0x80) ||
         (quantization.zeros_less_one && is_filled_with(bits == 4 ? 0x77 : 0x7F));
}

}  // namespace

MatrixPtr awq_matrix(const Module& module, int rows, int columns, const Quantization& quantization) {
  const Tensor& codes = module.part(".qweight", {columns, rows / 8}, DType::kI32);
  if (rows % 8 != 0) refuse_shape(codes.name, codes.shape, std::to_string(rows) + " outputs");
  const Scales scales = read_scales(module, rows, columns, quantization);
  const Tensor& zeros = module.part(".qzeros", {scales.per_row(), rows / 8}, DType::kI32);
  return std::make_shared<AwqMatrix>(rows, columns, codes, scales, zeros);
}

StoredMatrix gptq_matrix(const Module& module, int rows, int columns, const Quantization& quantization) {
  const int bits = same_shape(module.part(".qweight").shape, {ceil_div(columns, 4), rows}) ? 8 : 4;
  const Tensor& codes = module.part(".qweight", {ceil_div(columns, 32 / bits), rows}, DType::kI32);
  GptqParts parts{.bits = bits,
                  .scales = read_scales(module, rows, columns, quantization),
                  .zeros_less_one = quantization.zeros_less_one};
  if (!is_symmetric(module, bits, quantization)) {
    parts.zeros = module.part(".qzeros", {parts.scales.per_row(), ceil_div(rows, 32 / bits)}, DType::kI32);
  }
  std::vector<int> order = parts.order =
      group_order(module, ".g_idx", columns, parts.scales.group_size(), quantization);
  return {std::make_shared<GptqMatrix>(rows, columns, codes, std::move(parts)), std::move(order)};
}

}  // namespace sluice::models
