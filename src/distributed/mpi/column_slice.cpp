#include "distributed/mpi/column_slice.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace sluice::mpi {
namespace {

constexpr int kRoundingBlock = 32;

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
    const size_t span = form.span == 0 ? 0 : first_ / form.span;
    const size_t group = form.group == 0 ? 0 : first_ / form.group;
    take(whole.codes, first_ * form.code_bytes(), out.codes);
    take(whole.scales, span, out.scales);
    take(whole.offsets, span, out.offsets);
    take(whole.factors, group, out.factors);
    take(whole.offset_factors, group, out.offset_factors);
  }

  void release_rows(int first, int count) const override { source_->release_rows(first, count); }

 private:
  MatrixPtr source_;
  int first_;
};

}  // namespace

int column_unit(const Matrix& matrix) {
  const int span = matrix.encoding().span;
  return span == 0 || span >= matrix.columns() ? kRoundingBlock : std::lcm(span, kRoundingBlock);
}

MatrixPtr slice_columns(MatrixPtr source, int first, int count) {
  if (first < 0 || first % column_unit(*source) != 0 || count > source->columns() - first) {
    throw std::invalid_argument("a matrix of " + std::to_string(source->columns()) +
                                " columns has no slice of " + std::to_string(count) + " from " +
                                std::to_string(first));
  }
  return std::make_shared<ColumnSlice>(std::move(source), first, count);
}

}  // namespace sluice::mpi
