#include "backends/cpu/stages/recurrent_stage.h"

#include <utility>

namespace sluice::cpu {

RecurrentStage::RecurrentStage(int parts, int part_parts, size_t state_offset, Operands operands,
                               Workspace& workspace)
    : operands_(std::move(operands)),
      workspace_(workspace),
      parts_(parts),
      part_parts_(part_parts),
      state_offset_(state_offset) {}

void RecurrentStage::reserve_for_drafts(const Node& node) {
  for (const Value& input : node.inputs)
    kept_.push_back(
        {workspace_.need_kept(kMaxDraftRows * padded_stride(input.width * sizeof(float))), input.width});
  const Region largest = region(0, {});
  saved_floats_ = round_up(static_cast<size_t>(largest.lines) * largest.width, kCacheLine);
  output_stride_ = padded_stride(node.width * sizeof(float));
  workspace_.need_shared(sizeof(float) * saved_floats_ * workspace_.pool.size());
  workspace_.need_shared(kMaxDraftRows * output_stride_);
}

void RecurrentStage::run(const StepInput& batch, std::span<const Row> rows) {
  keep_inputs(batch);
  run_items(batch, static_cast<int>(rows.size()), true);
}

void RecurrentStage::accept_drafts(const StepInput& drafts) {
  std::vector<Buffer> inputs(kept_.size());
  const Buffer discarded{kTokenRows, output_stride_, reinterpret_cast<uint8_t*>(workspace_.shared())};
  Operands kept{.output = &discarded};
  for (size_t i = 0; i < kept_.size(); ++i) kept.inputs.push_back(&(inputs[i] = buffer_of(kept_[i])));
  std::swap(operands_, kept);
  run_items(drafts, static_cast<int>(drafts.tokens.size()), false);
  std::swap(operands_, kept);
}

int RecurrentStage::slice_count(const StepInput& batch, int rows) const {
  constexpr double kRepeatedWork = 0.1;  // of a whole part's, which every slice does again
  int longest = 1;
  for (const StepSequence& sequence : batch.sequences) longest = std::max(longest, sequence.rows);
  const int items = parts_ * std::max(1, rows / longest);
  const auto time = [&](int slices) {
    return divide_up(items * slices, workspace_.pool.size()) * (1.0 / slices + kRepeatedWork);
  };
  int best = 1;
  for (int slices = 2; part_parts_ % slices == 0; slices *= 2) {
    if (time(slices) < time(best)) best = slices;
  }
  return best;
}

void RecurrentStage::run_items(const StepInput& batch, int rows, bool with_drafts) {
  const int slices = slice_count(batch, rows);
  const int each = parts_ * slices;
  workspace_.pool.run_each(static_cast<int>(batch.sequences.size()) * each, [&](int item, int worker) {
    const StepSequence& sequence = batch.sequences[item / each];
    auto* state = reinterpret_cast<float*>(workspace_.cache.slot(sequence.state_slot) + state_offset_);
    const int part = item % parts_;
    const Slice slice = Slice::of(item % each / parts_, slices, part_parts_);
    const int confirmed = sequence.rows - sequence.draft_rows;
    if (confirmed > 0)
      run_part({sequence.first_row, confirmed, sequence.position}, part, slice, state, worker);
    if (with_drafts && sequence.draft_rows > 0)
      run_draft({sequence.first_row + confirmed, sequence.draft_rows, sequence.position + confirmed}, part,
                slice, state, worker);
  });
}

void RecurrentStage::run_draft(const StepSequence& draft, int part, Slice slice, float* state,
                               int worker) const {
  const auto [first, width, lines, stride] = region(part, slice);
  if (width <= 0) return;
  float* saved = workspace_.shared() + worker * saved_floats_;
  for (int line = 0; line < lines; ++line)
    std::copy_n(state + first + line * stride, width, saved + line * width);
  run_part(draft, part, slice, state, worker);
  for (int line = 0; line < lines; ++line)
    std::copy_n(saved + line * width, width, state + first + line * stride);
}

Buffer RecurrentStage::buffer_of(const KeptInput& input) const {
  return {kTokenRows, padded_stride(input.width * sizeof(float)), workspace_.kept(input.offset)};
}

void RecurrentStage::keep_inputs(const StepInput& batch) const {
  for (int kept_row = 0; const StepSequence& sequence : batch.sequences) {
    const int end = sequence.first_row + sequence.rows;
    for (int row = end - sequence.draft_rows; row < end; ++row, ++kept_row) {
      for (size_t i = 0; i < kept_.size(); ++i)
        std::copy_n(operands_.inputs[i]->floats(row), kept_[i].width, buffer_of(kept_[i]).floats(kept_row));
    }
  }
}

}  // namespace sluice::cpu
