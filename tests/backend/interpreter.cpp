#include "backend/interpreter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>

#include "graph/numbers.h"

namespace sluice::test {
namespace {

using Vector = std::vector<double>;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activate(Activation activation, double x) {
  switch (activation) {
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::kGeluErf:
      return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
    case Activation::kRelu:
      return std::max(x, 0.0);
    case Activation::kSigmoid:
      return sigmoid(x);
    default:
      return std::tanh(x);
  }
}

double gated(const Gating& gating, double gate, double up) {
  if (gating.limit == 0) return activate(gating.activation, gate) * up;
  const double limit = gating.limit;
  gate = std::min(gate, limit);
  return gate * sigmoid(1.702 * gate) * (std::clamp(up, -limit, limit) + 1);
}

double dot(const double* a, const double* b, int count) { return std::inner_product(a, a + count, b, 0.0); }

template <typename Function>
Vector generate(int count, Function function) {
  Vector out(count);
  for (int i = 0; i < count; ++i) out[i] = function(i);
  return out;
}

// Computes a node one row at a time, in order.
class Interpreter {
 public:
  Interpreter(const Graph& graph, const std::vector<Token>& tokens, bool fp8_cache,
              const SequenceInputs& inputs)
      : graph_(graph), tokens_(tokens), fp8_cache_(fp8_cache), inputs_(inputs) {}

  Table run() {
    for (const Node& node : graph_.nodes()) {
      node_ = &node;
      Table result;
      const bool encodes = std::ssize(values_) < graph_.encoder_nodes();
      for (row_ = 0; row_ < std::ssize(tokens_); ++row_) {
        const bool runs = graph_.encoder_nodes() == 0 || encodes == (embeds() != nullptr);
        result.push_back(runs ? std::visit(*this, node.op) : Vector());
      }
      values_.push_back(result);
    }
    return values_.back();
  }

  Vector operator()(const op::Embed& op) {
    return matrix_row(*op.table, op.by_position ? row_ : tokens_[row_]);
  }
  Vector operator()(const op::Linear& op) { return project(op.projection, input(0)); }

  Vector operator()(const op::Columns& op) {
    return generate(node_->width, [&](int i) { return input(0)[op.indices[i]]; });
  }

  Vector operator()(const op::Norm& op) {
    Vector out;
    for (auto run = input(0).begin(); run != input(0).end(); run += op.width) {
      const double mean = op.centre ? std::accumulate(run, run + op.width, 0.0) / op.width : 0;
      const Vector x = generate(op.width, [&](int i) { return run[i] - mean; });
      const double deviation = std::sqrt(dot(x.data(), x.data(), op.width) / op.width + op.epsilon);
      for (int i = 0; i < op.width; ++i) {
        out.push_back(x[i] / deviation * (op.weight.empty() ? 1 : op.weight[i]) +
                      (op.bias.empty() ? 0 : op.bias[i]));
      }
    }
    return out;
  }

  Vector operator()(const op::RopeCosSin& op) {
    const int pairs = node_->width / 2;
    return generate(node_->width, [&](int i) {
      const double angle = static_cast<float>(row_) * op.frequencies[i % pairs];
      return op.scale * (i < pairs ? std::cos(angle) : std::sin(angle));
    });
  }

  Vector operator()(const op::Rope& op) {
    Vector out = input(0);
    const int pairs = node_->inputs[1].width / 2;
    for (int head = 0; head < node_->width; head += op.head_dim) {
      for (int i = 0; i < pairs; ++i) {
        const double a = input(0)[head + i];
        const double b = input(0)[head + i + op.pair_distance];
        out[head + i] = a * input(1)[i] - b * input(1)[pairs + i];
        out[head + i + op.pair_distance] = b * input(1)[i] + a * input(1)[pairs + i];
      }
    }
    return out;
  }

  Vector operator()(const op::Activate& op) {
    return generate(node_->width, [&](int i) { return activate(op.activation, input(0)[i]); });
  }

  Vector operator()(const op::Glu& op) {
    return generate(node_->width,
                    [&](int i) { return gated(op.gating, input(0)[i % input(0).size()], input(1)[i]); });
  }

  Vector operator()(const op::Add&) {
    return generate(node_->width, [&](int i) { return input(0)[i] + input(1)[i]; });
  }

  Vector operator()(const op::Scale& op) {
    return generate(node_->width, [&](int i) { return input(0)[i] * op.factor; });
  }

  Vector operator()(const op::AllReduce& op) {
    std::vector<float> row(input(0).begin(), input(0).end());
    op.sum(row);
    return {row.begin(), row.end()};
  }

  Vector operator()(const op::KvWrite& op) {
    keys_[op.cache][row_] = stored(input(0));
    cached_values_[op.cache][row_] = stored(input(1));
    return {};
  }

  Vector operator()(const op::Attention& op) { return attend(op, window_start(op), row_); }

  Vector operator()(const op::MaskedAttention& op) {
    using AttentionMask = op::MaskedAttention::AttentionMask;
    const int first = window_start(op.attention);
    if (op.mask == AttentionMask::kBidirectional)
      return attend(op.attention, first, embeds() != nullptr ? embeds()->end() - 1 : row_);
    const InputEmbeds& source = inputs_.inputs_embeds.front();
    return op.mask == AttentionMask::kCrossAttention
               ? attend(op.attention, source.position, source.end() - 1)
               : attend(op.attention, std::max(first, source.end()), row_);
  }

  Vector operator()(const op::Clamp& op) {
    return generate(node_->width, [&](int i) { return std::clamp<double>(input(0)[i], op.low, op.high); });
  }

  Vector operator()(const op::InputEmbeds& op) {
    const int start = (row_ - embeds()->position) * embeds()->width + op.first;
    return generate(node_->width, [&](int i) { return embeds()->values->at(start + i); });
  }

  Vector operator()(const op::MergeEmbeddings&) {
    return embeds() != nullptr ? (*this)(op::InputEmbeds{}) : input(0);
  }

  Vector operator()(const op::MRope& op) {
    std::array<int, 3> place{};
    for (int at = 0, highest = -1; at <= row_; ++at) {
      const InputEmbeds* grid = embeds_at(inputs_.inputs_embeds, at);
      const int cell = grid != nullptr && grid->grid_columns > 0 ? at - grid->position : 0;
      const int time = cell == 0 ? highest + 1 : place[0];
      place = {time, time, time};
      if (cell > 0) place = {time, time + cell / grid->grid_columns, time + cell % grid->grid_columns};
      highest = std::max(highest, std::ranges::max(place));
    }
    const int pairs = node_->width / 2;
    return generate(node_->width, [&](int i) {
      const double angle = static_cast<float>(place[op.axes[i % pairs]]) * op.angles.frequencies[i % pairs];
      return op.angles.scale * (i < pairs ? std::cos(angle) : std::sin(angle));
    });
  }

  Vector operator()(const op::Lora& op) {
    if (op.site >= std::ssize(inputs_.adapter) || !inputs_.adapter[op.site].down) return input(0);
    const auto& [down, up] = inputs_.adapter[op.site];
    const Vector change = project({up}, project({down}, input(1)));
    return generate(node_->width, [&](int i) { return input(0)[i] + change[i]; });
  }

  Vector attend(const op::Attention& op, int first, int last) {
    const auto [kv_heads, dim, window] = graph_.caches()[op.cache];
    const int heads = node_->width / dim;
    Vector out(node_->width);
    for (int head = 0; head < heads; ++head) {
      const int column = head / (heads / kv_heads) * dim;
      const Vector scores = generate(last + 1 - first, [&, dim = dim](int i) {
        return op.scale * dot(&input(0)[head * dim], &keys_[op.cache][first + i][column], dim);
      });
      const double highest = *std::ranges::max_element(scores);
      double total = op.sinks.empty() ? 0 : std::exp(op.sinks[head] - highest);
      for (size_t i = 0; i < scores.size(); ++i) {
        const double weight = std::exp(scores[i] - highest);
        const Vector& value = cached_values_[op.cache][first + i];
        total += weight;
        for (int d = 0; d < dim; ++d) out[head * dim + d] += weight * value[column + d];
      }
      for (int d = 0; d < dim; ++d) out[head * dim + d] /= total;
    }
    return out;
  }

  Vector operator()(const op::CausalConv& op) {
    return generate(node_->width, [&](int channel) {
      double sum = 0;
      for (int back = 0; back < op.taps && back <= row_; ++back) {
        sum += op.weight[(channel + 1) * op.taps - 1 - back] *
               values_[node_->inputs[0].node][row_ - back][channel];
      }
      return activate(Activation::kSilu, sum);
    });
  }

  Vector operator()(const op::GatedDelta& op) {
    if (row_ == 0) state_.assign(node_->width, Vector(op.key_dim));
    const auto unit = [&](int column) {
      const double* x = &input(0)[column];
      const double length = std::sqrt(dot(x, x, op.key_dim) + 1e-6);
      return generate(op.key_dim, [&](int i) { return x[i] / length; });
    };
    return generate(node_->width, [&](int column) {
      const int head = column / op.value_dim;
      const int key_head = head / (op.value_heads / op.key_heads);
      const Vector query = unit(key_head * op.key_dim);
      const Vector key = unit((op.key_heads + key_head) * op.key_dim);
      const double value = input(0)[2 * op.key_heads * op.key_dim + column];
      const double decay =
          std::exp(-op.decay_rate[head] * std::log1p(std::exp(input(1)[head] + op.dt_bias[head])));
      Vector& state = state_[column];
      for (double& entry : state) entry *= decay;
      const double change = sigmoid(input(2)[head]) * (value - dot(state.data(), key.data(), op.key_dim));
      for (int i = 0; i < op.key_dim; ++i) state[i] += change * key[i];
      return dot(state.data(), query.data(), op.key_dim) / std::sqrt(op.key_dim);
    });
  }

  Vector operator()(const op::TopKRouter& op) {
    const Vector& logits = input(0);
    std::vector<int> order(logits.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int expert) { return std::pair(-logits[expert], expert); });
    if (op.renormalize) order.resize(op.top_k);
    double total = 0;
    for (const int expert : order) total += std::exp(logits[expert]);
    return generate(node_->width, [&](int i) -> double {
      const int expert = order[i % op.top_k];
      if (i < op.top_k) return expert;
      return std::exp(logits[expert]) / total * (op.expert_scales.empty() ? 1 : op.expert_scales[expert]);
    });
  }

  Vector operator()(const op::Experts& op) {
    const size_t top_k = input(1).size() / 2;
    Vector out(node_->width);
    for (size_t rank = 0; rank < top_k; ++rank) {
      const auto& expert = op.experts[static_cast<size_t>(input(1)[rank])];
      const Vector gate = project(expert.gate, input(0));
      const Vector up = project(expert.up, input(0));
      const Vector inner =
          generate(static_cast<int>(up.size()), [&](int i) { return gated(op.gating, gate[i], up[i]); });
      const Vector result = project(expert.down, inner);
      for (int i = 0; i < node_->width; ++i) out[i] += input(1)[top_k + rank] * result[i];
    }
    return out;
  }

 private:
  const InputEmbeds* embeds() const { return embeds_at(inputs_.inputs_embeds, row_); }

  int window_start(const op::Attention& op) const {
    const int window = graph_.caches()[op.cache].window;
    return window == 0 ? 0 : std::max(0, row_ + 1 - window);
  }

  const Vector& input(int index) const { return values_[node_->inputs[index].node][row_]; }

  Vector project(const Projection& projection, const Vector& x) {
    const Matrix& matrix = *projection.weight;
    Table& weights = decoded_[&matrix];
    while (std::ssize(weights) < matrix.rows())
      weights.push_back(matrix_row(matrix, static_cast<int>(weights.size())));
    return generate(matrix.rows(), [&](int i) {
      return dot(weights[i].data(), x.data(), matrix.columns()) +
             (projection.bias.empty() ? 0 : projection.bias[i]);
    });
  }

  Vector stored(Vector values) const {
    for (double& value : values) {
      const auto single = static_cast<float>(value);
      value = fp8_cache_ ? e4m3_to_float(float_to_e4m3(single)) : f16_to_float(float_to_f16(single));
    }
    return values;
  }

  const Graph& graph_;
  const std::vector<Token>& tokens_;
  bool fp8_cache_;
  const SequenceInputs& inputs_;
  const Node* node_ = nullptr;
  int row_ = 0;
  std::vector<Table> values_;
  std::map<int, std::map<int, Vector>> keys_;  // by cache, then position
  std::map<int, std::map<int, Vector>> cached_values_;
  std::map<const Matrix*, Table> decoded_;
  Table state_;  // of the present GatedDelta: [output column][key_dim]
};

}  // namespace

Table interpret(const Graph& graph, const std::vector<Token>& tokens, bool fp8_cache,
                const SequenceInputs& inputs) {
  return Interpreter(graph, tokens, fp8_cache, inputs).run();
}

std::vector<double> matrix_row(const Matrix& matrix, int row) {
  EncodedRow encoded;
  encoded.resize(matrix.encoding(), matrix.columns());
  matrix.read_row(row, encoded);
  std::vector<float> weights(matrix.columns());
  decode_row(matrix.encoding(), encoded, weights);
  return {weights.begin(), weights.end()};
}

}  // namespace sluice::test
