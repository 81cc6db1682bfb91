#include "models/transposed.h"

#include <cstring>
#include <mutex>
#include <utility>

namespace sluice::models {
namespace {

class Transposed final : public Matrix {
 public:
  explicit Transposed(MatrixPtr source)
      : Matrix(source->columns(), source->rows(),
               source->encoding().is_plain() ? source->encoding() : Encoding{Encoding::Codes::kF32}),
        source_(std::move(source)) {}

  void read_row(int row, EncodedRow& out) const override {
    const std::lock_guard lock(mutex_);
    if (codes_.empty()) read_source();
    const size_t bytes = columns() * encoding().code_bytes();
    std::memcpy(out.codes.data(), &codes_[row * bytes], bytes);
  }

  void release_rows(int first, int count) const override {
    if (first + count < rows()) return;
    const std::lock_guard lock(mutex_);
    codes_ = std::vector<uint8_t>();
    source_->release_rows(0, source_->rows());
  }

 private:
  void read_source() const {
    const Encoding& stored = source_->encoding();
    const size_t size = encoding().code_bytes();
    std::vector<uint8_t> codes(size * rows() * columns());
    EncodedRow line;
    line.resize(stored, rows());
    std::vector<float> decoded(rows());
    for (int column = 0; column < columns(); ++column) {
      source_->read_row(column, line);
      const uint8_t* from = line.codes.data();
      if (!stored.is_plain()) {
        decode_row(stored, line, decoded);
        from = reinterpret_cast<const uint8_t*>(decoded.data());
      }
      for (size_t row = 0; row < decoded.size(); ++row)
        std::memcpy(&codes[(row * columns() + column) * size], from + row * size, size);
    }
    codes_ = std::move(codes);
  }

  MatrixPtr source_;
  mutable std::mutex mutex_;
  mutable std::vector<uint8_t> codes_;
};

}  // namespace

MatrixPtr transposed(MatrixPtr source) { return std::make_shared<Transposed>(std::move(source)); }

}  // namespace sluice::models
