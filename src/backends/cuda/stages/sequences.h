// For the stages that keep state.
#pragma once

#include "backends/cuda/kernels/recurrent.h"
#include "backends/cuda/lowering.h"

namespace sluice::cuda {

// What the kernels need to find each sequence's rows and state.
class Sequences {
 public:
  Sequences(Lowering& lowering, int index)
      : offset_(lowering.cache().state_offsets.at(index)),
        slot_bytes_(static_cast<int64_t>(lowering.cache_part().state_bytes)),
        list_(lowering.device().lists.add("sequences " + std::to_string(lowering.space()), 1,
                                          std::bind_front(write, lowering.space()))) {}

  StepList<Sequence> list(const Launch& launch) const { return launch.list<Sequence>(list_); }
  StateSlots state(const Launch& launch) const {
    return {pointer<char>(launch.memory.pools.back() + offset_), slot_bytes_};
  }

 private:
  static void write(RowSpace space, const StepRows& rows, ListId list, StepLists& lists) {
    std::vector<Sequence> sequences;
    int kept_rows = 0;
    rows.for_each_sequence(space, [&](int first, int end) {
      const StepRow& row = rows.of[space][first];
      sequences.push_back(
          {first, end - first, row.position, row.sequence->state_slot, row.sequence->draft_rows, kept_rows});
      kept_rows += row.sequence->draft_rows;
    });
    lists.write(list, sequences);
  }

  size_t offset_;
  int64_t slot_bytes_;
  ListId list_;
};

struct RecurrentOperands {
  std::array<View, KeepParams::kMaxInputs> inputs;  // the node's; the rest are empty
  View output;
};
using RecurrentLaunch = std::function<void(const Launch&, const RecurrentOperands&)>;

// The stage also keeps its inputs' draft rows, and ModelRunner::accept_drafts launches it again on those.
void add_recurrent_stage(Lowering& lowering, int index, const RecurrentOperands& operands,
                         const RecurrentLaunch& launch_op);

}  // namespace sluice::cuda
