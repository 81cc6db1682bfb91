#include "backends/cpu/weights.h"

#include <algorithm>
#include <set>

namespace sluice::cpu {
namespace {

// Packed by one thread at a go: enough that two threads seldom wait on the same huge page being zeroed.
constexpr size_t kPieceBytes = size_t{8} << 20;

}  // namespace

Weights::Weights(const Graph& graph, const Options& options, const Kernels& kernels) : kernels_(kernels) {
  // Rounding hurts most where it can change a choice: routers are left alone, and the output keeps 8 bits.
  std::set<const Node*> routers;
  const Node* output = nullptr;
  for (const Node& node : graph.nodes()) {
    if (std::holds_alternative<op::TopKRouter>(node.op)) routers.insert(&graph.nodes()[node.inputs[0].node]);
    if (std::holds_alternative<op::Linear>(node.op)) output = &node;
  }

  const int bits = options.quantization_bits;
  for (const Node& node : graph.nodes()) {
    if (const auto* linear = std::get_if<op::Linear>(&node.op)) {
      const int own_bits = bits == 0 || routers.contains(&node) ? 0 : &node == output ? 8 : bits;
      add(linear->projection, own_bits, options.float32);
    } else if (const auto* mixture = std::get_if<op::Experts>(&node.op)) {
      for (const auto& expert : mixture->experts) {
        for (const Projection* part : {&expert.gate, &expert.up, &expert.down})
          add(*part, bits, options.float32);
      }
    }
  }
}

void Weights::add(const Projection& projection, int quantization_bits, bool float32) {
  MatrixPtr source = projection.weight;
  if (quantization_bits != 0 && source->encoding().is_plain()) source = quantized(source, quantization_bits);
  if (float32 && !source->encoding().is_plain()) source = widened(source);
  const PackedMatrix matrix = plan_packing(*source, kernels_, !float32);
  PackedProjection& packed = projections_.emplace_back(
      PackedProjection{matrix, input_form(*source, matrix), projection.bias, source});
  if (!packed.bias.empty()) packed.matrix.bias = packed.bias.data();
  by_projection_[&projection] = &packed;
  bytes_ += packed_bytes(matrix);
  scratch_bytes_ = std::max(scratch_bytes_, kScratchPerBlock * matrix.blocks * kernels_.panel_width);
}

void Weights::pack(ThreadPool& pool) {
  struct Piece {
    const PackedProjection* projection;
    int first;
    int end;
  };
  std::vector<Piece> pieces;
  memory_ = Memory(bytes_);
  uint8_t* next = memory_.data();
  for (PackedProjection& projection : projections_) {
    PackedMatrix& matrix = projection.matrix;
    matrix.data = next;
    next += packed_bytes(matrix);
    const int panels = static_cast<int>(divide_up(kPieceBytes * matrix.panels, packed_bytes(matrix)));
    for (int first = 0; first < matrix.panels; first += panels) {
      pieces.push_back({&projection, first, std::min(first + panels, matrix.panels)});
    }
  }

  pool.run(static_cast<int>(pieces.size()), {}, [&](int first, int end, int) {
    for (const Piece& piece : std::span(pieces).subspan(first, end - first)) {
      pack_panels(*piece.projection->source, piece.projection->matrix, kernels_, piece.first, piece.end);
    }
  });

  // A fault maps its neighbouring pages too, so some that were released are resident again.
  for (PackedProjection& projection : projections_) {
    projection.source->release_rows(0, projection.source->rows());
    projection.source.reset();
  }
}

}  // namespace sluice::cpu
