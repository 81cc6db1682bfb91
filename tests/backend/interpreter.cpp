#include "backend/interpreter.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <numeric>

#include "backend/sequence_definitions.h"
#include "graph/numbers.h"

namespace sluice::test {
namespace {

using namespace definitions;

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
    const int row = op.by_position ? row_ : tokens_[row_] - op.first_token;
    const bool is_elsewhere = op.vocab_size != 0 && (row < 0 || row >= op.table->rows());
    return is_elsewhere ? Vector(node_->width) : matrix_row(*op.table, row);
  }
  Vector operator()(const op::Linear& op) { return project(op.projection, input(0)); }

  Vector operator()(const op::GroupedLinear& op) {
    Vector out;
    for (auto run = input(0).begin(); const Projection& group : op.groups) {
      std::ranges::copy(project(group, {run, run + group.weight->columns()}), std::back_inserter(out));
      run += group.weight->columns();
    }
    return out;
  }

  Vector operator()(const op::Concat& op) {
    Vector out;
    for (int group = 0; group < op.groups; ++group) {
      for (int i = 0; i < std::ssize(node_->inputs); ++i) {
        const int run = node_->inputs[i].width / op.groups;
        std::copy_n(&input(i)[group * run], run, std::back_inserter(out));
      }
    }
    return out;
  }

  Vector operator()(const op::Affine& op) {
    return generate(node_->width, [&](int i) {
      return input(0)[i] * (op.weight.empty() ? 1 : op.weight[i]) + (op.bias.empty() ? 0 : op.bias[i]);
    });
  }

  Vector operator()(const op::PositionScale& op) {
    const double factor = 1 + op.beta * std::log1p(std::floor(1.0 * (row_ + op.offset) / op.period));
    return generate(node_->width, [&](int i) { return input(0)[i] * factor; });
  }

  Vector operator()(const op::Sum& op) {
    const int inner = node_->width / op.outer;
    Vector out(node_->width);
    for (int i = 0; i < node_->inputs[0].width; ++i)
      out[i / inner / op.count * inner + i % inner] += input(0)[i];
    return out;
  }

  Vector operator()(const op::MixStreams& op) {
    const int run = node_->inputs[1].width / op.streams;
    return generate(node_->width, [&](int i) {
      double total = 0;
      for (int stream = 0; stream < op.streams; ++stream)
        total += input(0)[stream * (node_->width / run) + i / run] * input(1)[stream * run + i % run];
      return total;
    });
  }

  Vector operator()(const op::Sinkhorn& op) { return sinkhorn(op, input(0)); }

  Vector operator()(const op::Columns& op) {
    return generate(node_->width, [&](int i) { return input(0)[op.indices[i]]; });
  }

  Vector operator()(const op::Norm& op) { return norm(op, input(0)); }

  Vector operator()(const op::RopeCosSin& op) {
    const int pairs = node_->width / 2;
    return generate(node_->width, [&](int i) {
      const double angle = static_cast<float>(row_ + op.position_offset) * op.frequencies[i % pairs];
      return op.scale * (i < pairs ? std::cos(angle) : std::sin(angle));
    });
  }

  Vector operator()(const op::Rope& op) {
    Vector out = input(0);
    const int pairs = node_->inputs[1].width / 2;
    for (int head = 0; head < node_->width; head += op.head_dim) {
      for (int i = 0; i < pairs; ++i) {
        const int a = head + op.first + (op.interleaved ? 2 * i : i);
        const int b = a + (op.interleaved ? 1 : op.pair_distance);
        out[a] = input(0)[a] * input(1)[i] - input(0)[b] * input(1)[pairs + i];
        out[b] = input(0)[b] * input(1)[i] + input(0)[a] * input(1)[pairs + i];
      }
    }
    return out;
  }

  Vector operator()(const op::Activate& op) {
    return generate(node_->width, [&](int i) { return activate(op.activation, input(0)[i]); });
  }

  Vector operator()(const op::Glu& op) {
    return generate(node_->width, [&](int i) {
      return gated(op.gating, input(0)[i / (node_->width / node_->inputs[0].width)], input(1)[i]);
    });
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
    const int ratio = graph_.caches()[op.cache].compress_ratio;
    if ((row_ + 1) % ratio == 0)
      caches_[op.cache][row_ / ratio] = {stored(input(0), op.cache),
                                         node_->inputs.size() > 1 ? stored(input(1), op.cache) : Vector()};
    return {};
  }

  Vector operator()(const op::Attention& op) {
    return attend_to(op, entries(op.cache, window_start(op.cache), row_));
  }

  Vector operator()(const op::MaskedAttention& op) {
    using AttentionMask = op::MaskedAttention::AttentionMask;
    int first = window_start(op.attention.cache);
    int last = row_;
    if (op.mask == AttentionMask::kBidirectional) {
      if (embeds() != nullptr) last = embeds()->end() - 1;
      if (op.radius > 0) {
        first = std::max(first, row_ - op.radius);
        last = std::min(last, row_ + op.radius);
      }
    } else if (const InputEmbeds& source = inputs_.inputs_embeds.front();
               op.mask == AttentionMask::kCrossAttention) {
      first = source.position;
      last = source.end() - 1;
    } else {
      first = std::max(first, source.end());
    }
    const KvCache& shape = graph_.caches()[op.attention.cache];
    const int length = static_cast<int>(op.position_bias.size()) / (node_->width / shape.value_dim);
    return attend(
        op.attention, shape, input(0), entries(op.attention.cache, first, last), [&](int head, int i) {
          return length == 0 ? 0
                             : op.position_bias[head * length +
                                                std::clamp(first + i - row_ + length / 2, 0, length - 1)];
        });
  }

  Vector operator()(const op::Indexer& op) {
    return choose_entries(op, caches_[op.cache], readable(op.cache), input(0), second_input());
  }

  Vector operator()(const op::SparseAttention& op) {
    const int cache = op.attention.cache;
    std::vector<const CacheEntry*> chosen;
    if (op.window_cache) chosen = entries(*op.window_cache, window_start(*op.window_cache), row_);
    for (int entry = 0; entry < readable(cache); ++entry) {
      const int block = entry / op.block_size;
      if (second_input() == nullptr || block == readable(cache) / op.block_size ||
          std::ranges::count(input(1), block) > 0)
        chosen.push_back(&caches_[cache].at(entry));
    }
    return attend_to(op.attention, chosen);
  }

  Vector operator()(const op::Compress& op) {
    return compress(op, values_[node_->inputs[0].node],
                    second_input() != nullptr ? &values_[node_->inputs[1].node] : nullptr, row_);
  }

  Vector operator()(const op::NgramEmbed& op) { return ngram_embed(op, tokens_, row_); }

  Vector operator()(const op::SelectiveScan& op) {
    if (row_ == 0) state_.assign(node_->width, Vector(op.state_dim));
    return scan_step(op, input(0), input(1), state_);
  }

  Vector operator()(const op::Clamp& op) {
    return generate(node_->width, [&](int i) { return std::clamp<double>(input(0)[i], op.low, op.high); });
  }

  Vector operator()(const op::InputEmbeds& op) {
    const int start = (row_ - embeds()->position) * embeds()->width + op.first;
    return generate(node_->width, [&](int i) { return embeds()->values->at(start + i); });
  }

  Vector operator()(const op::PreviousRow&) {
    return row_ > 0 ? values_[node_->inputs[0].node][row_ - 1] : Vector(node_->width);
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
      const double angle = static_cast<float>(place[op.axes[i % pairs]] + op.angles.position_offset) *
                           op.angles.frequencies[i % pairs];
      return op.angles.scale * (i < pairs ? std::cos(angle) : std::sin(angle));
    });
  }

  Vector operator()(const op::Lora& op) {
    if (op.site >= std::ssize(inputs_.adapter) || !inputs_.adapter[op.site].down) return input(0);
    const auto& [down, up] = inputs_.adapter[op.site];
    const Vector change = project({up}, project({down}, input(1)));
    return generate(node_->width, [&](int i) { return input(0)[i] + change[i]; });
  }

  Vector operator()(const op::CausalConv& op) {
    return generate(node_->width, [&](int channel) {
      double sum = op.bias.empty() ? 0 : op.bias[channel];
      for (int back = 0; back < op.taps && back * op.dilation <= row_; ++back) {
        sum += op.weight[(channel + 1) * op.taps - 1 - back] *
               values_[node_->inputs[0].node][row_ - back * op.dilation][channel];
      }
      return activate(op.activation, sum);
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
      Vector& state = state_[column];
      for (int i = 0; i < op.key_dim; ++i) {
        const int at = op.channel_decay ? head * op.key_dim + i : head;
        state[i] *=
            std::exp(-op.decay_rate[head] * activate(Activation::kSoftplus, input(1)[at] + op.dt_bias[at]));
      }
      const double change = sigmoid(input(2)[head]) * (value - dot(state.data(), key.data(), op.key_dim));
      for (int i = 0; i < op.key_dim; ++i) state[i] += change * key[i];
      return dot(state.data(), query.data(), op.key_dim) / std::sqrt(op.key_dim);
    });
  }

  Vector operator()(const op::TopKRouter& op) { return route(op, input(0), second_input()); }

  Vector operator()(const op::Experts& op) {
    const size_t top_k = input(1).size() / 2;
    Vector out(node_->width);
    for (size_t rank = 0; rank < top_k; ++rank) {
      const int number = static_cast<int>(input(1)[rank]) - op.first_expert;
      if (op.total_experts != 0 && (number < 0 || number >= std::ssize(op.experts))) continue;
      const auto& expert = op.experts[number];
      const double weight = input(1)[top_k + rank];
      const Vector x =
          generate(node_->width, [&](int i) { return input(0)[i] * (op.weight_on_input ? weight : 1); });
      const Vector gate = expert.gate.weight ? project(expert.gate, x) : Vector();
      const Vector up = project(expert.up, x);
      const Vector inner = generate(static_cast<int>(up.size()), [&](int i) {
        return gate.empty() ? activate(op.gating.activation, up[i]) : gated(op.gating, gate[i], up[i]);
      });
      const Vector result = project(expert.down, inner);
      for (int i = 0; i < node_->width; ++i) out[i] += (op.weight_on_input ? 1 : weight) * result[i];
    }
    return out;
  }

 private:
  const InputEmbeds* embeds() const { return embeds_at(inputs_.inputs_embeds, row_); }

  int window_start(int cache) const {
    const KvCache& shape = graph_.caches()[cache];
    if (shape.chunked) return row_ / shape.window * shape.window;
    return shape.window == 0 ? 0 : std::max(0, row_ + 1 - shape.window);
  }

  int readable(int cache) const { return (row_ + 1) / graph_.caches()[cache].compress_ratio; }

  std::vector<const CacheEntry*> entries(int cache, int first, int last) {
    std::vector<const CacheEntry*> found;
    for (int entry = first; entry <= last; ++entry) found.push_back(&caches_[cache].at(entry));
    return found;
  }

  Vector attend_to(const op::Attention& op, const std::vector<const CacheEntry*>& chosen) const {
    return attend(op, graph_.caches()[op.cache], input(0), chosen, [](int, int) { return 0; });
  }

  const Vector* second_input() const { return node_->inputs.size() > 1 ? &input(1) : nullptr; }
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

  // Under --dtype float32, a latent or sparse cache holds f32.
  bool holds_f32(int cache) const {
    const auto reads_it = [&](const Node& node) {
      const auto* sparse = std::get_if<op::SparseAttention>(&node.op);
      return sparse != nullptr && (sparse->attention.cache == cache || sparse->window_cache == cache);
    };
    return !fp8_cache_ && (graph_.caches()[cache].values != KvCache::Values::kSeparate ||
                           std::ranges::any_of(graph_.nodes(), reads_it));
  }

  Vector stored(Vector values, int cache) const {
    if (holds_f32(cache)) return values;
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
  std::map<int, Cache> caches_;
  std::map<const Matrix*, Table> decoded_;
  Table state_;  // of the present recurrent op, with a row for each column of its result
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
