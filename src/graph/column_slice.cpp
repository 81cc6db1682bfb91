#include "graph/column_slice.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace sluice {
namespace {

constexpr int kQuantBlock = 32;

class ColumnSlice final : public Matrix {
 public:
  ColumnSlice(MatrixPtr source, int first, int count)
      : Matrix(source->rows(), count, source->encoding()), source_(std::move(source)), first_(first) {}

  void read_row(int row, EncodedRow& out) const override {
    thread_local EncodedRow whole;
    const Encoding& form = encoding();
    whole.resize(form, source_->columns());
    source_->read_row(row, whole);
    const auto take = [](const auto& from, size_t first, auto& to) {
      if (!to.empty()) std::copy_n(&from[first], to.size(), to.begin());
    };
    const size_t group = form.group_size == 0 ? 0 : first_ / form.group_size;
    const size_t sub_block = form.sub_block_size == 0 ? 0 : first_ / form.sub_block_size;
    take(whole.codes, first_ * form.code_bytes(), out.codes);
    take(whole.scales, group, out.scales);
    take(whole.offsets, group, out.offsets);
    take(whole.sub_block_scales, sub_block, out.sub_block_scales);
    take(whole.sub_block_offsets, sub_block, out.sub_block_offsets);
  }

  void release_rows(int first, int count) const override { source_->release_rows(first, count); }

 private:
  MatrixPtr source_;
  int first_;
};

}  // namespace

int column_alignment(const Matrix& matrix) {
  const int size = matrix.encoding().group_size;
  return size == 0 || size >= matrix.columns() ? kQuantBlock : std::lcm(size, kQuantBlock);
}

MatrixPtr slice_columns(MatrixPtr source, int first, int count) {
  if (first < 0 || first % column_alignment(*source) != 0 || count > source->columns() - first) {
    throw std::invalid_argument("a matrix of " + std::to_string(source->columns()) +
                                " columns has no slice of " + std::to_string(count) + " from " +
                                std::to_string(first));
  }
  return std::make_shared<ColumnSlice>(std::move(source), first, count);
}

}  // namespace sluice
