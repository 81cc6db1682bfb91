#include "backends/cpu/stages/previous_row.h"

#include <utility>

namespace sluice::cpu {
namespace {

// A stage of its own, since in a row-wise one another thread could still be computing the row before.
class PreviousRowStage final : public Stage {
 public:
  PreviousRowStage(int width, Operands operands, Workspace& workspace)
      : width_(width), operands_(std::move(operands)), workspace_(workspace) {}

  void run(const StepInput&, std::span<const Row> rows) override {
    workspace_.pool.run_each(static_cast<int>(rows.size()), [&](int index, int) {
      const StepSequence& sequence = *rows[index].sequence;
      float* out = operands_.output->floats(index);
      if (rows[index].position > sequence.position) {
        std::copy_n(operands_.inputs[0]->floats(index - 1), width_, out);
      } else if (sequence.previous_hidden_states) {
        std::copy_n(sequence.previous_hidden_states->data(), width_, out);
      } else {
        std::fill_n(out, width_, 0.0F);
      }
    });
  }

 private:
  int width_;
  Operands operands_;
  Workspace& workspace_;
};

}  // namespace

std::unique_ptr<Stage> previous_row_stage(int width, const Operands& operands, Workspace& workspace) {
  return std::make_unique<PreviousRowStage>(width, operands, workspace);
}

}  // namespace sluice::cpu
