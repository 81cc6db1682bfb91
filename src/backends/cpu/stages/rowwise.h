// Ops that work on one row at a time. Consecutive ones are fused into one stage, so that a row goes through
// them all while it is in L1.
#pragma once

#include <functional>

#include "backends/cpu/stages/slice.h"
#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

using RowFunction = std::function<void(int index, const Row& row, int worker)>;

struct RowOp {
  using SliceFunction = std::function<void(int index, const Row& row, Slice slice, int worker)>;

  struct Access {
    const Buffer* buffer = nullptr;
    size_t bytes = 0;  // of a row
    bool writes = false;
    bool is_sliced = true;  // otherwise every slice reads all of it
  };

  // One that needs whole rows.
  RowOp(RowFunction function);  // NOLINT(google-explicit-constructor)
  // Each of a row's `count` equal parts depends only on the same part of each input, such as a head.
  RowOp(int count, SliceFunction function) : run(std::move(function)), parts(count) {}

  SliceFunction run;
  int parts = 1;
  std::vector<Access> accesses;
  size_t scattered_bytes = 0;  // of the lines that a row touches in a KV block, which other rows share
};

class RowwiseStage final : public Stage {
 public:
  explicit RowwiseStage(Workspace& workspace) : workspace_(workspace) {}

  void append(RowOp op) { ops_.push_back(std::move(op)); }
  void run(const StepInput& batch, std::span<const Row> rows) override;

 private:
  // Ops that share no memory with the stage's others, such as those on the queries and those on the keys.
  struct Chain {
    std::vector<const RowOp*> ops;
    int parts = 0;
    size_t bytes = 0;  // for each row
    bool writes_kv = false;
    // In the current step, an item is one slice of one run of rows.
    int runs = 0;
    int slices = 0;
  };

  void find_chains();
  void find_kv_blocks(std::span<const Row> rows);
  void run_item(const Chain& chain, int item, std::span<const Row> rows, int worker) const;

  Workspace& workspace_;
  std::vector<RowOp> ops_;
  std::vector<Chain> chains_;
  size_t row_bytes_ = 0;
  std::vector<int> block_starts_;  // the step's first row in each KV block, and then its end
};

// For the row-wise ops that have no stage of their own.
RowOp row_op(const Node& node, const Operands& operands, Workspace& workspace);

}  // namespace sluice::cpu
