// An embedding table is read where it lies in the checkpoint, since few of its rows are ever needed.
#pragma once

#include <algorithm>
#include <vector>

#include "graph/matrix.h"

namespace sluice::cpu {

class TableReader {
 public:
  // The table is the shards' rows, in order.
  TableReader(std::vector<MatrixPtr> shards, int workers) : shards_(std::move(shards)), rows_(workers) {
    for (const MatrixPtr& shard : shards_) starts_.push_back(starts_.back() + shard->rows());
  }

  void read(int64_t row, int worker, float* out) {
    const size_t shard = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
    const Matrix& table = *shards_.at(shard);
    rows_[worker].resize(table.encoding(), table.columns());
    table.read_row(static_cast<int>(row - starts_[shard]), rows_[worker]);
    table.check_unchanged();
    decode_row(table.encoding(), rows_[worker], {out, static_cast<size_t>(table.columns())});
  }

 private:
  std::vector<MatrixPtr> shards_;
  std::vector<int64_t> starts_ = {0};
  std::vector<EncodedRow> rows_;
};

}  // namespace sluice::cpu
