#include "backends/cpu/stages/rowwise.h"

#include <cmath>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "backends/cpu/stages/attention.h"
#include "backends/cpu/stages/moe.h"
#include "backends/cpu/stages/table_reader.h"
#include "graph/mrope.h"

namespace sluice::cpu {
namespace {

const float* data_or_null(const std::vector<float>& values) {
  return values.empty() ? nullptr : values.data();
}

void divide_by_sums(float* matrix, int size, int line_stride, int step, float epsilon) {
  for (int line = 0; line < size; ++line) {
    float* x = matrix + line * line_stride;
    float sum = 0;
    for (int i = 0; i < size; ++i) sum += x[i * step];
    for (int i = 0; i < size; ++i) x[i * step] /= sum + epsilon;
  }
}

void sinkhorn(const op::Sinkhorn& op, const float* logits, float* out) {
  const int size = op.size;
  for (int first = 0; first < size * size; first += size) {
    const float highest = *std::max_element(logits + first, logits + first + size);
    for (int i = first; i < first + size; ++i) out[i] = std::exp(logits[i] - highest);
  }
  for (int iteration = 0; iteration < op.iterations; ++iteration) {
    divide_by_sums(out, size, size, 1, iteration == 0 ? 0 : op.epsilon);
    for (int i = 0; iteration == 0 && i < size * size; ++i) out[i] += op.epsilon;
    divide_by_sums(out, size, 1, size, op.epsilon);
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

template <typename PositionOf>
void write_cos_sin(const op::RopeCosSin& op, PositionOf position_of, float* out) {
  const size_t pairs = op.frequencies.size();
  for (size_t i = 0; i < pairs; ++i) {
    const float angle = static_cast<float>(position_of(i) + op.position_offset) * op.frequencies[i];
    out[i] = std::cos(angle) * op.scale;
    out[pairs + i] = std::sin(angle) * op.scale;
  }
}

void interleaved_rope(float* x, const float* angles, int pairs) {
  for (int i = 0; i < pairs; ++i, x += 2) {
    const float a = x[0];
    x[0] = a * angles[i] - x[1] * angles[pairs + i];
    x[1] = x[1] * angles[i] + a * angles[pairs + i];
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
    auto reader = std::make_shared<TableReader>(std::vector{op.table}, workspace_.pool.size());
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

  RowOp operator()(const op::Norm& op) const {
    return sliced(width_ / op.width, [op, norm = kernels_.norm](const float* x, int count, float* out) {
      for (int i = 0; i < count; i += op.width) {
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
      const std::array<int, 3> positions = mrope_positions(row.sequence->inputs_embeds, row.position);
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

  RowOp operator()(const op::Clamp& op) const {
    return sliced(column_parts(width_), [op](const float* x, int count, float* out) {
      for (int i = 0; i < count; ++i) out[i] = std::min(std::max(x[i], op.low), op.high);
    });
  }

  RowOp operator()(const op::Rope& op) const {
    return {width_ / op.head_dim,
            [op, pairs = node_.inputs[1].width / 2, rope = kernels_.rope, width = width_,
             operands = operands_](int index, const Row&, Slice slice, int) {
              const float* x = operands.inputs[0]->floats(index) + slice.start(width);
              const float* angles = operands.inputs[1]->floats(index);
              float* out = operands.output->floats(index) + slice.start(width);
              const int count = slice.size(width);
              if (out != x) std::memcpy(out, x, count * sizeof(float));
              for (int i = op.first; i < count; i += op.head_dim)
                op.interleaved ? interleaved_rope(out + i, angles, pairs)
                               : rope(out + i, out + i + op.pair_distance, angles, pairs);
            }};
  }

  RowOp operator()(const op::Activate& op) const {
    return sliced(column_parts(width_),
                  [op, activate = kernels_.activate](const float* x, int count, float* out) {
                    activate(op.activation, x, count, out);
                  });
  }

  RowOp operator()(const op::Glu& op) const {
    if (node_.inputs[0].width == width_) {
      return elementwise([op, glu = kernels_.glu](const float* gate, const float* up, int count, float* out) {
        glu(op.gating, gate, up, count, out);
      });
    }
    const int run = width_ / node_.inputs[0].width;
    return binary([op, glu = kernels_.glu, width = width_, run](const float* gate, const float* up,
                                                                float* out) {
      std::array<float, 256> gates;
      // Backwards, since the result may be overwriting the gates.
      for (int first = width - run; first >= 0; first -= run) {
        std::fill_n(gates.begin(), std::min<int>(gates.size(), run), gate[first / run]);
        for (int i = 0; i < run; i += gates.size())
          glu(op.gating, gates.data(), up + first + i, std::min<int>(gates.size(), run - i), out + first + i);
      }
    });
  }

  RowFunction operator()(const op::Concat& op) const {
    return [op, values = node_.inputs, operands = operands_](int index, const Row&, int) {
      float* out = operands.output->floats(index);
      for (int group = 0; group < op.groups; ++group) {
        for (size_t input = 0; input < values.size(); ++input) {
          const int run = values[input].width / op.groups;
          out = std::copy_n(operands.inputs[input]->floats(index) + group * run, run, out);
        }
      }
    };
  }

  RowFunction operator()(const op::Affine& op) const {
    return unary([op, &kernels = kernels_, width = width_](const float* x, float* out) {
      op.weight.empty() ? kernels.scale(x, 1, width, out)
                        : kernels.glu({Activation::kIdentity}, op.weight.data(), x, width, out);
      if (!op.bias.empty()) kernels.add(out, op.bias.data(), width, out);
    });
  }

  RowFunction operator()(const op::PositionScale& op) const {
    return [op, scale = kernels_.scale, width = width_, x = operands_.inputs[0], out = operands_.output](
               int index, const Row& row, int) {
      const int periods = (row.position + op.offset) / op.period;
      scale(x->floats(index), 1 + op.beta * std::log1p(static_cast<float>(periods)), width,
            out->floats(index));
    };
  }

  RowFunction operator()(const op::Sum& op) const {
    return unary([op, &kernels = kernels_, inner = width_ / op.outer](const float* x, float* out) {
      for (int outer = 0; outer < op.outer; ++outer, x += op.count * inner, out += inner) {
        if (inner == 1) {
          *out = kernels.sum(x, op.count);
          continue;
        }
        std::copy_n(x, inner, out);
        for (int term = 1; term < op.count; ++term) kernels.add(out, x + term * inner, inner, out);
      }
    });
  }

  RowFunction operator()(const op::MixStreams& op) const {
    const int results = node_.inputs[0].width / op.streams;
    return binary([op, &kernels = kernels_, results, run = width_ / results](const float* weights,
                                                                             const float* x, float* out) {
      for (int result = 0; result < results; ++result, out += run) {
        kernels.scale(x, weights[result], run, out);
        for (int stream = 1; stream < op.streams; ++stream)
          kernels.add_scaled(x + stream * run, weights[stream * results + result], run, out);
      }
    });
  }

  RowFunction operator()(const op::Sinkhorn& op) const {
    return unary([op](const float* logits, float* out) { sinkhorn(op, logits, out); });
  }

  RowOp operator()(const op::Add&) const { return elementwise(kernels_.add); }

  RowOp operator()(const op::Scale& op) const {
    return sliced(column_parts(width_), [op, scale = kernels_.scale](const float* x, int count, float* out) {
      scale(x, op.factor, count, out);
    });
  }

  RowOp operator()(const op::KvWrite& op) const { return kv_write_op(op, operands_, workspace_); }

  RowFunction operator()(const op::TopKRouter& op) const {
    return router_function(op, node_.inputs[0].width, operands_, workspace_);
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

  // For function(x, count, out), over the columns of any of the row's `parts`.
  template <typename Function>
  RowOp sliced(int parts, Function body) const {
    return {parts, [function = std::move(body), x = operands_.inputs[0], out = operands_.output,
                    width = width_](int index, const Row&, Slice slice, int) {
              const int first = slice.start(width);
              function(x->floats(index) + first, slice.size(width), out->floats(index) + first);
            }};
  }

  // For function(a, b, count, out).
  template <typename Function>
  RowOp elementwise(Function function) const {
    return {column_parts(width_),
            [function, a = operands_.inputs[0], b = operands_.inputs[1], out = operands_.output,
             width = width_](int index, const Row&, Slice slice, int) {
              const int first = slice.start(width);
              function(a->floats(index) + first, b->floats(index) + first, slice.size(width),
                       out->floats(index) + first);
            }};
  }

  const Node& node_;
  const Operands& operands_;
  Workspace& workspace_;
  const Kernels& kernels_;
  int width_;
};

}  // namespace

RowOp row_op(const Node& node, const Operands& operands, Workspace& workspace) {
  RowOp result =
      std::visit([&](const auto& op) { return RowOp(Lowering(node, operands, workspace)(op)); }, node.op);
  for (size_t input = 0; input < node.inputs.size(); ++input) {
    const bool is_angles = input == 1 && std::holds_alternative<op::Rope>(node.op);
    result.accesses.push_back(
        {operands.inputs[input], node.inputs[input].width * sizeof(float), false, !is_angles});
  }
  if (operands.output != nullptr)
    result.accesses.push_back({operands.output, node.width * sizeof(float), true});
  return result;
}

}  // namespace sluice::cpu
