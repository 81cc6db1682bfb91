#include "backends/cpu/weights.h"

#include <algorithm>
#include <set>

#include "graph/op_info.h"

namespace sluice::cpu {
namespace {

// The work item of packing: large enough that two threads seldom wait on the same huge page being zeroed.
constexpr size_t kWorkItemBytes = size_t{8} << 20;

}  // namespace

Weights::Weights(const Graph& graph, const Precision& precision, const Kernels& kernels) : kernels_(kernels) {
  // Quantization hurts most where it can change an argmax: MoE routers are left alone, and the lm_head keeps
  // 8 bits.
  std::set<const Node*> routers;
  const Node* lm_head = nullptr;
  for (const Node& node : graph.nodes()) {
    if (std::holds_alternative<op::TopKRouter>(node.op)) routers.insert(&graph.nodes()[node.inputs[0].node]);
    if (std::holds_alternative<op::Linear>(node.op)) lm_head = &node;
  }

  const int bits = precision.quantization_bits;
  for (const Node& node : graph.nodes()) {
    if (const auto* linear = std::get_if<op::Linear>(&node.op)) {
      const int own_bits = bits == 0 || linear->keep_precision || routers.contains(&node) ? 0
                           : &node == lm_head                                             ? 8
                                                                                          : bits;
      add(linear->projection, own_bits, precision.float32);
    } else {
      for (const Projection* projection : projections_of(node.op)) add(*projection, bits, precision.float32);
    }
  }
}

void Weights::add(const Projection& projection, int quantization_bits, bool float32) {
  MatrixPtr source = projection.weight;
  if (quantization_bits != 0 && source->encoding().is_plain()) source = quantized(source, quantization_bits);
  if (float32 && !source->encoding().is_plain()) source = widened(source);
  const PackedMatrix matrix = plan_packing(*source, kernels_, !float32);
  PackedProjection& packed = projections_.emplace_back(
      PackedProjection{matrix, input_format(*source, matrix), projection.bias, source});
  if (!packed.bias.empty()) packed.matrix.bias = packed.bias.data();
  by_projection_[&projection] = &packed;
  bytes_ += packed_bytes(matrix);
  scratch_bytes_ = std::max(scratch_bytes_, kScratchPerBlock * matrix.blocks * kernels_.panel_width);
}

void Weights::pack(ThreadPool& pool) {
  struct WorkItem {
    const PackedProjection* projection;
    int first;
    int end;
  };
  std::vector<WorkItem> items;
  memory_ = Memory(bytes_);
  uint8_t* next = memory_.data();
  for (PackedProjection& projection : projections_) {
    PackedMatrix& matrix = projection.matrix;
    matrix.data = next;
    next += packed_bytes(matrix);
    const int panels = static_cast<int>(divide_up(kWorkItemBytes * matrix.panels, packed_bytes(matrix)));
    for (int first = 0; first < matrix.panels; first += panels) {
      items.push_back({&projection, first, std::min(first + panels, matrix.panels)});
    }
  }

  // Small claims, since a job can be preempted only between them, and other models may be serving.
  pool.run(static_cast<int>(items.size()), {.most = 8}, [&](int first, int end, int) {
    for (const WorkItem& item : std::span(items).subspan(first, end - first)) {
      pack_panels(*item.projection->source, item.projection->matrix, kernels_, item.first, item.end);
    }
  });

  // A fault maps its neighbouring pages too, so some that were released are resident again.
  for (PackedProjection& projection : projections_) {
    projection.source->release_rows(0, projection.source->rows());
    projection.source.reset();
  }
}

}  // namespace sluice::cpu
