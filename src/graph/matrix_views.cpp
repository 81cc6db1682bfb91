// Matrices that read a tensor or another matrix as it is.
#include <algorithm>
#include <climits>
#include <cstring>
#include <stdexcept>
#include <string>
#include <utility>

#include "graph/matrix.h"

namespace sluice {
namespace {

Encoding plain_encoding(const Tensor& tensor) {
  if (tensor.dtype == DType::kF32) return {.codes = Encoding::Codes::kF32};
  if (tensor.dtype == DType::kF16) return {.codes = Encoding::Codes::kF16};
  if (tensor.dtype == DType::kBF16) return {.codes = Encoding::Codes::kBF16};
  throw std::runtime_error(
      "tensor " + tensor.name + " is " + std::string(dtype_name(tensor.dtype)) +
      " where F32, F16 or BF16 is needed; check that config.json describes these weights");
}

// The size of a dimension, counted from the last.
int extent(const Tensor& tensor, size_t from_end) {
  if (from_end >= tensor.shape.size() || tensor.elements() == 0 ||
      tensor.shape.rbegin()[from_end] > INT_MAX) {
    throw std::runtime_error("tensor " + tensor.name + " has the shape " + shape_text(tensor.shape) +
                             " where a matrix is needed; check that config.json describes these weights");
  }
  return static_cast<int>(tensor.shape.rbegin()[from_end]);
}

class PlainMatrix final : public Matrix {
 public:
  explicit PlainMatrix(const Tensor& tensor)
      : Matrix(static_cast<int>(tensor.elements() / extent(tensor, 0)), extent(tensor, 0),
               plain_encoding(tensor)),
        tensor_(tensor),
        row_bytes_(dtype_size(tensor.dtype) * columns()) {}

  void read_row(int row, EncodedRow& out) const override {
    std::memcpy(out.codes.data(), tensor_.data + row * row_bytes_, row_bytes_);
  }

  void release_rows(int first, int count) const override {
    if (tensor_.storage) tensor_.storage->release(tensor_.data + first * row_bytes_, count * row_bytes_);
  }

  void check_unchanged() const override {
    if (tensor_.storage) tensor_.storage->check_unchanged();
  }

 private:
  Tensor tensor_;
  size_t row_bytes_;
};

class FloatMatrix final : public Matrix {
 public:
  FloatMatrix(int rows, int columns, std::vector<float> weights)
      : Matrix(rows, columns, {}), weights_(std::move(weights)) {
    if (std::ssize(weights_) != int64_t{rows} * columns)
      throw std::invalid_argument("a matrix needs a weight for each row and column");
  }

  void read_row(int row, EncodedRow& out) const override {
    std::memcpy(out.codes.data(), &weights_[static_cast<size_t>(row) * columns()], sizeof(float) * columns());
  }

  void release_rows(int /*first*/, int /*count*/) const override {}

 private:
  std::vector<float> weights_;
};

class TransposedMatrix final : public Matrix {
 public:
  TransposedMatrix(const Tensor& tensor, int index)
      : Matrix(extent(tensor, 0), extent(tensor, 1), plain_encoding(tensor)),
        tensor_(tensor),
        bytes_(dtype_size(tensor.dtype) * rows() * columns()),
        data_(tensor.data + index * bytes_) {
    if (index < 0 || (index + 1) * bytes_ > tensor.bytes()) {
      throw std::runtime_error("tensor " + tensor.name + " of shape " + shape_text(tensor.shape) +
                               " has no slice " + std::to_string(index));
    }
  }

  void read_row(int row, EncodedRow& out) const override {
    tensor_.dtype == DType::kF32 ? gather<4>(row, out) : gather<2>(row, out);
  }

  // Every page holds a piece of every row, so only the last rows free any.
  void release_rows(int first, int count) const override {
    if (tensor_.storage && first + count == rows()) tensor_.storage->release(data_, bytes_);
  }

  void check_unchanged() const override {
    if (tensor_.storage) tensor_.storage->check_unchanged();
  }

 private:
  template <size_t kBytes>
  void gather(size_t row, EncodedRow& out) const {
    uint8_t* codes = out.codes.data();
    const size_t stride = rows();
    for (size_t i = 0, count = columns(); i < count; ++i) {
      std::memcpy(codes + i * kBytes, data_ + (i * stride + row) * kBytes, kBytes);
    }
  }

  Tensor tensor_;
  size_t bytes_;
  const std::byte* data_;
};

// `Pick` maps a row to the source's.
template <typename Pick>
class PickedRows final : public Matrix {
 public:
  PickedRows(MatrixPtr source, int count, Pick pick)
      : Matrix(count, source->columns(), source->encoding()),
        source_(std::move(source)),
        pick_(std::move(pick)) {
    const auto [low, high] = source_range(0, count);
    if (low < 0 || high >= source_->rows()) {
      throw std::runtime_error("rows " + std::to_string(low) + " to " + std::to_string(high) +
                               " are needed of a matrix that has " + std::to_string(source_->rows()));
    }
  }

  void read_row(int row, EncodedRow& out) const override { source_->read_row(pick_(row), out); }

  void release_rows(int first, int count) const override {
    const auto [low, high] = source_range(first, count);
    source_->release_rows(low, high - low + 1);
  }

  void check_unchanged() const override { source_->check_unchanged(); }

 private:
  std::pair<int, int> source_range(int first, int count) const {
    int low = INT_MAX;
    int high = INT_MIN;
    for (int row = first; row < first + count; ++row) {
      low = std::min(low, pick_(row));
      high = std::max(high, pick_(row));
    }
    return {low, high};
  }

  MatrixPtr source_;
  Pick pick_;
};

template <typename Pick>
MatrixPtr picked_rows(MatrixPtr source, int count, Pick pick) {
  return std::make_shared<PickedRows<Pick>>(std::move(source), count, std::move(pick));
}

}  // namespace

std::vector<float> read_floats(const Tensor& tensor) {
  const Encoding encoding = plain_encoding(tensor);
  const auto* bytes = reinterpret_cast<const uint8_t*>(tensor.data);
  const EncodedRow row{.codes = {bytes, bytes + tensor.bytes()}};
  std::vector<float> values(tensor.elements());
  decode_row(encoding, row, values);
  return values;
}

MatrixPtr plain_matrix(const Tensor& tensor) { return std::make_shared<PlainMatrix>(tensor); }

MatrixPtr float_matrix(int rows, int columns, std::vector<float> weights) {
  return std::make_shared<FloatMatrix>(rows, columns, std::move(weights));
}

MatrixPtr transposed_matrix(const Tensor& tensor, int index) {
  return std::make_shared<TransposedMatrix>(tensor, index);
}

MatrixPtr select_rows(MatrixPtr source, std::vector<int> rows) {
  const int count = static_cast<int>(rows.size());
  return picked_rows(std::move(source), count, [rows = std::move(rows)](int row) { return rows[row]; });
}

MatrixPtr slice_rows(MatrixPtr source, int first, int count, int step) {
  return picked_rows(std::move(source), count, [first, step](int row) { return first + row * step; });
}

}  // namespace sluice
