#include "backends/cuda/stages/sequences.h"

#include <algorithm>

namespace sluice::cuda {

void add_recurrent_stage(Lowering& lowering, int index, const RecurrentOperands& operands,
                         const RecurrentLaunch& launch_op) {
  const Node& node = lowering.node(index);
  RecurrentOperands kept{.output = lowering.discarded_draft_rows(node.width)};
  KeepParams shape;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    shape.widths[i] = node.inputs[i].width;
    kept.inputs.at(i) = lowering.draft_rows(shape.widths[i]);
  }
  const int inputs = static_cast<int>(node.inputs.size());
  lowering.add_stage(
      {operands.inputs[0], operands.inputs[1], operands.inputs[2], operands.output},
      [=, sequences = Sequences(lowering, index)](const Launch& launch) {
        launch_op(launch, operands);
        if (!launch.bounds.has_drafts || inputs == 0) return;
        static const Kernel kernel{"recurrent", "keep_drafts"};
        KeepParams params = shape;
        params.sequences = sequences.list(launch);
        for (int i = 0; i < inputs; ++i) {
          params.inputs[i] = launch.rows_of(operands.inputs[i]);
          params.kept[i] = launch.rows_of(kept.inputs[i]);
        }
        launch.run({kernel,
                    {ceil_div(std::ranges::max(shape.widths), kKeepThreads), launch.bounds.sequences, inputs},
                    kKeepThreads,
                    0,
                    &params});
      });
  lowering.add_accept_stage([=](const Launch& launch) { launch_op(launch, kept); });
}

}  // namespace sluice::cuda
