// PreviousRow. It is the row-wise kernel's kEmbedding on an input that starts one row early, where the first
// row of each sequence has an input embedding.
#include <algorithm>

#include "backends/cuda/lowering.h"

namespace sluice::cuda {
namespace {

void write_first_rows(int width, const StepRows& step, ListId list, StepLists& lists) {
  const std::vector<StepRow>& rows = step.of[kTokenRows];
  std::vector<Row> items(rows.size());
  std::vector<float> values(width);  // zeros, for all the sequences that bring none
  step.for_each_sequence(kTokenRows, [&](int first, int) {
    const StepSequence& sequence = *rows[first].sequence;
    const auto& given = sequence.previous_hidden_states;
    // A microbatch of a pipeline may start inside a chunk, whose earlier rows are gone by then.
    const bool is_given = given && rows[first].position == sequence.position;
    items[first].embedding = is_given ? static_cast<int>(values.size()) : 0;
    if (is_given) values.insert(values.end(), given->begin(), given->end());
  });
  lists.write(list, items);
  lists.write(list + 1, values);
}

}  // namespace

void lower_previous_row(Lowering& lowering, int index) {
  const int width = lowering.node(index).width;
  const ListId lists =
      lowering.device().lists.add("previous rows", 2, std::bind_front(write_first_rows, width));
  const View input = lowering.input(lowering.node(index).inputs[0]);
  const View output = lowering.output(index);
  lowering.add_stage({input, output}, [=](const Launch& launch) {
    static const Kernel kernel{"rowwise", "rowwise"};
    RowwiseParams params{launch.list<Row>(lists), 1};
    RowOp& op = params.ops[0] = {RowOp::Kind::kEmbedding, width};
    op.inputs[0].rows = launch.rows_of({input.buffer, input.offset - input.buffer->stride});
    op.output.rows = launch.rows_of(output);
    op.embedding = {0, launch.list<float>(lists + 1).header};
    launch.run(
        {kernel, {launch.rows, 1, 1}, std::min(round_up(width, kWarpSize), kMaxRowThreads), 0, &params});
  });
}

}  // namespace sluice::cuda
