// Several matmuls, run as one job.
#pragma once

#include <memory>

#include "backends/cpu/stages/slice.h"
#include "backends/cpu/stages/stage.h"
#include "backends/cpu/weights.h"

namespace sluice::cpu {

class MatMulJob {
 public:
  // For up to `max_matmuls` matmuls that have up to `max_rows` rows in all.
  MatMulJob(Workspace& workspace, int max_matmuls, int max_rows);

  // Row `r` of the result goes to `output + r * output_stride` bytes. `inputs` must last until run().
  void add(const PackedProjection& projection, std::span<const uint8_t* const> inputs, float* output,
           size_t output_stride) {
    add_like(projection, projection, inputs, output, output_stride);
  }
  // Reads only `like`, which has the same shape and input format. Each of a layer's many experts would cost
  // the caller cache misses, while all other threads wait.
  void add_like(const PackedProjection& like, const PackedProjection& projection,
                std::span<const uint8_t* const> inputs, float* output, size_t output_stride);
  // Runs what was added, and forgets it.
  void run();

 private:
  // Rows of a matmul, by all its panels. An item of the job is one panel of one strip.
  struct Strip {
    const PackedProjection* projection;
    size_t shard;
    MatMul matmul;  // but for its matrix
    int end_item;
  };

  // The strips whose weights are on one NUMA node. Nodes follow each other in the job as their threads do.
  struct NodeStrips {
    std::vector<Strip> strips;
    int items() const { return strips.empty() ? 0 : strips.back().end_item; }
  };

  void run_items(const std::vector<Strip>& strips, int first, int end, int worker) const;

  Workspace& workspace_;
  std::vector<NodeStrips> nodes_;
};

// How many parts of a row can be converted to `form` independently.
int input_parts(InputFormat form, int columns);
// `row` and `out` are the whole row's.
void convert_slice(InputFormat form, const Kernels& kernels, const float* row, int columns, Slice slice,
                   uint8_t* out);

// A projection, with its input already in the form that it takes.
struct LinearPart {
  const PackedProjection* projection;
  const Buffer* input;
  const Buffer* output;
};

std::unique_ptr<Stage> linear_stage(std::vector<LinearPart> parts, Workspace& workspace, int max_rows);

std::unique_ptr<Stage> grouped_linear_stage(const op::GroupedLinear& op, const Operands& operands,
                                            const Weights& weights, Workspace& workspace, int max_rows);

}  // namespace sluice::cpu
