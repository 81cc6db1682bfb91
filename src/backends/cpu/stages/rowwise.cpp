#include "backends/cpu/stages/rowwise.h"

#include <atomic>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <stdexcept>

#include "backends/cpu/stages/attention.h"

namespace sluice::cpu {
namespace {

const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

// A table is read where it lies in the checkpoint, since few of its rows are ever needed.
class TableReader {
 public:
  TableReader(MatrixPtr table, int workers) : table_(std::move(table)), rows_(workers) {
    for (EncodedRow& row : rows_) row.resize(table_->encoding(), table_->columns());
  }

  void read(int row, int worker, float* out) {
    table_->read_row(row, rows_[worker]);
    decode_row(table_->encoding(), rows_[worker], {out, static_cast<size_t>(table_->columns())});
    // Each read maps many neighbouring rows, which would add up to the whole table.
    if (++reads_ % kReadsBetweenReleases == 0) table_->release_rows(0, table_->rows());
  }

 private:
  static constexpr unsigned kReadsBetweenReleases = 256;
  MatrixPtr table_;
  std::vector<EncodedRow> rows_;
  std::atomic<unsigned> reads_ = 0;
};

void route(const op::TopKRouter& op, const float* logits, int experts, int* order, float* out) {
  // A NaN must not break the ordering: the numbers chosen here index the weights.
  const auto key = [&](int expert) { return std::isnan(logits[expert]) ? -INFINITY : logits[expert]; };
  std::iota(order, order + experts, 0);
  std::partial_sort(order, order + op.top_k, order + experts,
                    [&](int a, int b) { return key(a) != key(b) ? key(a) > key(b) : a < b; });
  const auto weight = [&](int rank) { return std::exp(logits[order[rank]] - logits[order[0]]); };
  float total = 0;
  for (int rank = 0; rank < (op.renormalize ? op.top_k : experts); ++rank) total += weight(rank);
  for (int rank = 0; rank < op.top_k; ++rank) {
    out[rank] = static_cast<float>(order[rank]);
    out[op.top_k + rank] =
        weight(rank) / total * (op.expert_scales.empty() ? 1 : op.expert_scales[order[rank]]);
  }
}

// Null if the request has no input embedding for this position.
const float* input_embedding(const Row& row, int least_width) {
  const InputEmbeds* embeds = embeds_at(row.sequence->inputs_embeds, row.position);
  if (embeds == nullptr) return nullptr;
  if (embeds->width < least_width)
    throw std::out_of_range("inputs_embeds has " + std::to_string(embeds->width) +
                            " columns, and the model reads " + std::to_string(least_width));
  return embeds->values->data() + static_cast<size_t>(row.position - embeds->position) * embeds->width;
}

// By op::MRope::Axis.
std::array<int, 3> mrope_positions(const Row& row) {
  int skipped = 0;
  for (const InputEmbeds& embeds : row.sequence->inputs_embeds) {
    if (embeds.grid_columns == 0 || row.position < embeds.position) continue;
    const int start = embeds.position - skipped;
    const int cell = row.position - embeds.position;
    if (cell < embeds.rows)
      return {start, start + cell / embeds.grid_columns, start + cell % embeds.grid_columns};
    skipped += embeds.rows - std::max(embeds.grid_columns, embeds.rows / embeds.grid_columns);
  }
  return {row.position - skipped, row.position - skipped, row.position - skipped};
}

template <typename PositionOf>
void write_cos_sin(const op::RopeCosSin& op, PositionOf position_of, float* out) {
  const size_t pairs = op.frequencies.size();
  for (size_t i = 0; i < pairs; ++i) {
    const float angle = static_cast<float>(position_of(i)) * op.frequencies[i];
    out[i] = std::cos(angle) * op.scale;
    out[pairs + i] = std::sin(angle) * op.scale;
  }
}

class Lowering {
 public:
  Lowering(const Node& node, const Operands& operands, Workspace& workspace)
      : node_(node),
        operands_(operands),
        workspace_(workspace),
        kernels_(workspace.kernels),
        width_(node.width) {}

  RowFunction operator()(const op::Embed& op) const {
    auto reader = std::make_shared<TableReader>(op.table, workspace_.pool.size());
    return [reader, by_position = op.by_position, out = operands_.output](int index, const Row& row,
                                                                          int worker) {
      reader->read(by_position ? row.position : row.token, worker, out->floats(index));
    };
  }

  RowFunction operator()(const op::Columns& op) const {
    return unary([op](const float* x, float* out) {
      for (const int column : op.indices) *out++ = x[column];
    });
  }

  RowFunction operator()(const op::Norm& op) const {
    return unary([op, norm = kernels_.norm, width = width_](const float* x, float* out) {
      for (int i = 0; i < width; i += op.width) {
        norm(x + i, op.width, op.epsilon, op.centre, data_or_null(op.weight), data_or_null(op.bias), out + i);
      }
    });
  }

  RowFunction operator()(const op::RopeCosSin& op) const {
    return [op, out = operands_.output](int index, const Row& row, int) {
      write_cos_sin(op, [&](size_t) { return row.position; }, out->floats(index));
    };
  }

  RowFunction operator()(const op::MRope& op) const {
    return [op, out = operands_.output](int index, const Row& row, int) {
      const std::array<int, 3> positions = mrope_positions(row);
      write_cos_sin(op.angles, [&](size_t i) { return positions[op.axes[i]]; }, out->floats(index));
    };
  }

  RowFunction operator()(const op::InputEmbeds& op) const {
    return [op, out = operands_.output](int index, const Row& row, int) {
      const float* embedding = input_embedding(row, op.first + op.width);
      if (embedding == nullptr)
        throw std::out_of_range("position " + std::to_string(row.position) + " has no inputs_embeds");
      std::copy_n(embedding + op.first, op.width, out->floats(index));
    };
  }

  RowFunction operator()(const op::MergeEmbeddings&) const {
    return [x = operands_.inputs[0], out = operands_.output, width = width_](int index, const Row& row, int) {
      const float* embedding = input_embedding(row, width);
      const float* source = embedding != nullptr ? embedding : x->floats(index);
      if (source != out->floats(index)) std::copy_n(source, width, out->floats(index));
    };
  }

  RowFunction operator()(const op::Clamp& op) const {
    return unary([op, width = width_](const float* x, float* out) {
      for (int i = 0; i < width; ++i) out[i] = std::min(std::max(x[i], op.low), op.high);
    });
  }

  RowFunction operator()(const op::Rope& op) const {
    const int pairs = node_.inputs[1].width / 2;
    return binary(
        [op, pairs, rope = kernels_.rope, width = width_](const float* x, const float* angles, float* out) {
          if (out != x) std::memcpy(out, x, width * sizeof(float));
          for (int i = 0; i < width; i += op.head_dim)
            rope(out + i, out + i + op.pair_distance, angles, pairs);
        });
  }

  RowFunction operator()(const op::Activate& op) const {
    return unary([op, activate = kernels_.activate, width = width_](const float* x, float* out) {
      activate(op.activation, x, width, out);
    });
  }

  RowFunction operator()(const op::Glu& op) const {
    if (node_.inputs[0].width == width_) {
      return binary([op, glu = kernels_.glu, width = width_](const float* gate, const float* up, float* out) {
        glu(op.gating, gate, up, width, out);
      });
    }
    return binary([op, glu = kernels_.glu, width = width_](const float* gate, const float* up, float* out) {
      std::array<float, 256> gates;
      gates.fill(*gate);
      for (int i = 0; i < width; i += gates.size()) {
        glu(op.gating, gates.data(), up + i, std::min<int>(gates.size(), width - i), out + i);
      }
    });
  }

  RowFunction operator()(const op::Add&) const {
    return binary([add = kernels_.add, width = width_](const float* a, const float* b, float* out) {
      add(a, b, width, out);
    });
  }

  RowFunction operator()(const op::Scale& op) const {
    return unary([op, scale = kernels_.scale, width = width_](const float* x, float* out) {
      scale(x, op.factor, width, out);
    });
  }

  RowFunction operator()(const op::KvWrite& op) const { return kv_write_function(op, operands_, workspace_); }

  RowFunction operator()(const op::TopKRouter& op) const {
    const int experts = node_.inputs[0].width;
    workspace_.need_scratch(experts * sizeof(int));
    return [op, experts, &workspace = workspace_, operands = operands_](int index, const Row&, int worker) {
      route(op, operands.inputs[0]->floats(index), experts, workspace.scratch<int>(worker),
            operands.output->floats(index));
    };
  }

  template <typename Other>
  RowFunction operator()(const Other&) const {
    throw std::logic_error("this op needs a stage of its own");
  }

 private:
  template <typename Function>
  RowFunction unary(Function body) const {
    return [function = std::move(body), x = operands_.inputs[0], out = operands_.output](
               int index, const Row&, int) { function(x->floats(index), out->floats(index)); };
  }

  template <typename Function>
  RowFunction binary(Function function) const {
    return
        [function, a = operands_.inputs[0], b = operands_.inputs[1], out = operands_.output](
            int index, const Row&, int) { function(a->floats(index), b->floats(index), out->floats(index)); };
  }

  const Node& node_;
  const Operands& operands_;
  Workspace& workspace_;
  const Kernels& kernels_;
  int width_;
};

}  // namespace

void RowwiseStage::run(const StepInput&, std::span<const Row> rows) {
  workspace_.pool.run(static_cast<int>(rows.size()), {}, [&](int first, int end, int worker) {
    for (int index = first; index < end; ++index) {
      for (const RowFunction& function : functions_) function(index, rows[index], worker);
    }
  });
}

RowFunction row_function(const Node& node, const Operands& operands, Workspace& workspace) {
  return std::visit(Lowering(node, operands, workspace), node.op);
}

}  // namespace sluice::cpu
