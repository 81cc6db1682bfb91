// What the stages with a state slot share: how they divide their work, and how they roll a draft back.
#pragma once

#include "backends/cpu/stages/slice.h"
#include "backends/cpu/stages/stage.h"

namespace sluice::cpu {

// A work item takes one head, or one range of channels, through all the rows of one sequence. Their columns
// are independent, so where that leaves threads idle, an item takes only a slice of them.
//
// An item saves its part of the state before a draft, and restores it while it is still in the core's cache.
// The stage keeps the draft's inputs, and `accept_drafts` runs the accepted ones again.
class RecurrentStage : public Stage {
 public:
  // The state has `parts`, each of which can be sliced into `part_parts`.
  RecurrentStage(int parts, int part_parts, size_t state_offset, Operands operands, Workspace& workspace);

  // Call it once, before the workspace is allocated.
  void reserve_for_drafts(const Node& node);
  void run(const StepInput& batch, std::span<const Row> rows) final;
  void accept_drafts(const StepInput& drafts) final;

 protected:
  // Floats of the op's state: `lines` runs of `width`, which start `stride` apart.
  struct Region {
    int first = 0;
    int width = 0;
    int lines = 0;
    int stride = 0;
  };

  // All of the state that run_part may change.
  virtual Region region(int part, Slice slice) const = 0;
  // It reads only the sequence's rows and position, and takes its buffers from `operands_`.
  virtual void run_part(const StepSequence& sequence, int part, Slice slice, float* state,
                        int worker) const = 0;

  Operands operands_;
  Workspace& workspace_;

 private:
  struct KeptInput {
    size_t offset;  // in Workspace::kept
    int width;
  };

  // The count that ends soonest. The longest sequence decides, since its rows must be taken in order.
  int slice_count(const StepInput& batch, int rows) const;
  void run_items(const StepInput& batch, int rows, bool with_drafts);
  void run_draft(const StepSequence& draft, int part, Slice slice, float* state, int worker) const;
  Buffer buffer_of(const KeptInput& input) const;
  void keep_inputs(const StepInput& batch) const;

  int parts_;
  int part_parts_;
  size_t state_offset_;
  std::vector<KeptInput> kept_;
  size_t saved_floats_ = 0;  // for each worker
  size_t output_stride_ = 0;
};

}  // namespace sluice::cpu
