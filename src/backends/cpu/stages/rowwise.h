// Ops that work on one row at a time. Consecutive ones are fused into one stage, so that a row goes through
// them all while it is in L1.
#pragma once

#include <functional>

#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

using RowFunction = std::function<void(int index, const Row& row, int worker)>;

class RowwiseStage final : public Stage {
 public:
  explicit RowwiseStage(Workspace& workspace) : workspace_(workspace) {}

  void append(RowFunction function) { functions_.push_back(std::move(function)); }
  void run(const StepInput& batch, std::span<const Row> rows) override;

 private:
  Workspace& workspace_;
  std::vector<RowFunction> functions_;
};

// For the row-wise ops that have no stage of their own.
RowFunction row_function(const Node& node, const Operands& operands, Workspace& workspace);

}  // namespace sluice::cpu
