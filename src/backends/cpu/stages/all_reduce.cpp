#include "backends/cpu/stages/all_reduce.h"

#include <utility>

namespace sluice::cpu {
namespace {

class AllReduceStage final : public Stage {
 public:
  AllReduceStage(op::AllReduce op, int width, Operands operands, Workspace& workspace)
      : op_(std::move(op)), width_(width), operands_(std::move(operands)), workspace_(workspace) {}

  // A buffer's rows are padded, so they are put side by side first.
  void run(const StepInput&, std::span<const Row> rows) override {
    const int count = static_cast<int>(rows.size());
    float* dense = workspace_.shared();
    for (int row = 0; row < count; ++row)
      std::copy_n(operands_.inputs[0]->floats(row), width_, dense + row * width_);
    op_.sum({dense, count * width_});
    for (int row = 0; row < count; ++row)
      std::copy_n(dense + row * width_, width_, operands_.output->floats(row));
  }

 private:
  op::AllReduce op_;
  size_t width_;
  Operands operands_;
  Workspace& workspace_;
};

}  // namespace

std::unique_ptr<Stage> all_reduce_stage(const op::AllReduce& op, int width, const Operands& operands,
                                        Workspace& workspace, int max_rows) {
  workspace.need_shared(sizeof(float) * width * max_rows);
  return std::make_unique<AllReduceStage>(op, width, operands, workspace);
}

}  // namespace sluice::cpu
