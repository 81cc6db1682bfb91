#include "backends/cpu/stages/recurrent.h"

#include <cmath>
#include <cstring>

#include "backends/cpu/stages/recurrent_stage.h"
#include "backends/cpu/stages/table_reader.h"
#include "graph/op_info.h"

namespace sluice::cpu {
namespace {

constexpr int kPartChannels = 512;

float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

// Zeroes a slice of a head's state, with any padding after it.
void clear_state(float* state, int lines, int padded_dim, int columns) {
  for (int line = 0; line < lines; ++line)
    std::fill_n(state + line * padded_dim, padded_length(columns), 0.0F);
}

// The state is the latest inputs, [(taps - 1) * dilation][channels], oldest first.
class CausalConvStage final : public RecurrentStage {
 public:
  CausalConvStage(const op::CausalConv& op, int channels, size_t state_offset, const Operands& operands,
                  Workspace& workspace)
      : RecurrentStage(divide_up(channels, kPartChannels), column_parts(kPartChannels), state_offset,
                       operands, workspace),
        taps_(op.taps),
        dilation_(op.dilation),
        channels_(channels),
        activation_(op.activation),
        bias_(op.bias),
        weights_(op.weight.size()) {
    for (size_t i = 0; i < weights_.size(); ++i) weights_[i % taps_ * channels + i / taps_] = op.weight[i];
  }

 private:
  Region region(int part, Slice slice) const override {
    const int first = part * kPartChannels + slice.start(kPartChannels);
    return {first, std::min(slice.size(kPartChannels), channels_ - first), (taps_ - 1) * dilation_,
            channels_};
  }

  void run_part(const StepSequence& sequence, int part, Slice slice, float* state, int) const override {
    const Region own = region(part, slice);
    const int first = own.first;
    const int count = own.width;
    const int kept = own.lines;
    if (count <= 0) return;
    workspace_.pool.count_bytes(2 * sizeof(float) * kept * count);
    // Rows before the sequence's first are in the state.
    const auto input = [&](int row) {
      return first + (row < 0 ? state + (row + kept) * channels_
                              : operands_.inputs[0]->floats(sequence.first_row + row));
    };
    for (int row = -kept; sequence.position == 0 && row < 0; ++row) std::fill_n(input(row), count, 0.0F);

    std::array<const float*, op::CausalConv::kMaxTaps> inputs{};
    std::array<const float*, op::CausalConv::kMaxTaps> weights{};
    for (int tap = 0; tap < taps_; ++tap) weights[tap] = &weights_[tap * channels_ + first];
    for (int row = 0; row < sequence.rows; ++row) {
      for (int tap = 0; tap < taps_; ++tap) inputs[tap] = input(row - kept + tap * dilation_);
      float* out = operands_.output->floats(sequence.first_row + row) + first;
      workspace_.kernels.causal_conv(inputs.data(), weights.data(), taps_,
                                     bias_.empty() ? nullptr : &bias_[first], activation_, count, out);
    }
    for (int row = -kept; row < 0; ++row)
      std::memcpy(input(row), input(row + sequence.rows), count * sizeof(float));
  }

  int taps_;
  int dilation_;
  int channels_;
  Activation activation_;
  std::vector<float> bias_;
  std::vector<float> weights_;  // [taps][channels]
};

class GatedDeltaStage final : public RecurrentStage {
 public:
  GatedDeltaStage(const op::GatedDelta& op, size_t state_offset, const Operands& operands,
                  Workspace& workspace)
      : RecurrentStage(op.value_heads, column_parts(op.value_dim), state_offset, operands, workspace),
        op_(op) {
    workspace.need_scratch(3 * sizeof(float) * op.key_dim);
  }

 private:
  // x / sqrt(sum(x * x) + 1e-6) * factor, by way of the kernel for RMSNorm.
  void normalize(const float* x, float factor, float* out) const {
    const auto length = static_cast<float>(op_.key_dim);
    workspace_.kernels.norm(x, op_.key_dim, 1e-6F / length, false, nullptr, nullptr, out);
    workspace_.kernels.scale(out, factor / std::sqrt(length), op_.key_dim, out);
  }

  const float* channel_decays(const float* a, int head, float* out) const {
    const Kernels& kernels = workspace_.kernels;
    kernels.add(a + head * op_.key_dim, &op_.dt_bias[head * op_.key_dim], op_.key_dim, out);
    kernels.activate(Activation::kSoftplus, out, op_.key_dim, out);
    kernels.scale(out, -op_.decay_rate[head], op_.key_dim, out);
    kernels.exp(out, op_.key_dim, out);
    return out;
  }

  Region region(int part, Slice slice) const override {
    const int padded_dim = padded_length(op_.value_dim);
    return {part * op_.key_dim * padded_dim + slice.start(op_.value_dim),
            padded_length(slice.size(op_.value_dim)), op_.key_dim, padded_dim};
  }

  void run_part(const StepSequence& sequence, int head, Slice slice, float* state,
                int worker) const override {
    auto* query = workspace_.scratch<float>(worker);
    float* key = query + op_.key_dim;
    const int padded_dim = padded_length(op_.value_dim);
    const int first = slice.start(op_.value_dim);
    DeltaStep step{
        state + region(head, slice).first, op_.key_dim, slice.size(op_.value_dim), padded_dim, query, key};
    if (sequence.position == 0) clear_state(step.state, op_.key_dim, padded_dim, step.value_dim);
    workspace_.pool.count_bytes(2 * sizeof(float) * op_.key_dim * step.value_dim);

    const int keys_width = op_.key_heads * op_.key_dim;
    const int key_column = head / (op_.value_heads / op_.key_heads) * op_.key_dim;
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const float* qkv = operands_.inputs[0]->floats(row);
      normalize(qkv + key_column, 1 / std::sqrt(static_cast<float>(op_.key_dim)), query);
      normalize(qkv + keys_width + key_column, 1, key);
      step.value = qkv + 2 * keys_width + head * op_.value_dim + first;
      const float* a = operands_.inputs[1]->floats(row);
      if (op_.channel_decay) {
        step.channel_decays = channel_decays(a, head, key + op_.key_dim);
      } else {
        step.decay = std::exp(-op_.decay_rate[head] * softplus(a[head] + op_.dt_bias[head]));
      }
      step.beta = 1 / (1 + std::exp(-operands_.inputs[2]->floats(row)[head]));
      step.output = operands_.output->floats(row) + head * op_.value_dim + first;
      workspace_.kernels.delta_step(step);
    }
  }

  op::GatedDelta op_;
};

class SelectiveScanStage final : public RecurrentStage {
 public:
  SelectiveScanStage(const op::SelectiveScan& op, size_t state_offset, const Operands& operands,
                     Workspace& workspace)
      : RecurrentStage(op.heads, column_parts(op.head_dim), state_offset, operands, workspace), op_(op) {}

 private:
  Region region(int part, Slice slice) const override {
    const int padded_dim = padded_length(op_.head_dim);
    return {part * op_.state_dim * padded_dim + slice.start(op_.head_dim),
            padded_length(slice.size(op_.head_dim)), op_.state_dim, padded_dim};
  }

  void run_part(const StepSequence& sequence, int head, Slice slice, float* state, int) const override {
    const int padded_dim = padded_length(op_.head_dim);
    const int first = slice.start(op_.head_dim);
    ScanStep step{state + region(head, slice).first, op_.state_dim, slice.size(op_.head_dim), padded_dim};
    if (sequence.position == 0) clear_state(step.state, op_.state_dim, padded_dim, step.head_dim);
    workspace_.pool.count_bytes(2 * sizeof(float) * op_.state_dim * step.head_dim);

    const int b_column = op_.heads * op_.head_dim + head / (op_.heads / op_.groups) * op_.state_dim;
    step.skip = op_.skip[head];
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const float* xbc = operands_.inputs[0]->floats(row);
      step.x = xbc + head * op_.head_dim + first;
      step.b = xbc + b_column;
      step.c = step.b + op_.groups * op_.state_dim;
      step.dt =
          std::min(std::max(softplus(operands_.inputs[1]->floats(row)[head] + op_.dt_bias[head]), op_.dt_min),
                   op_.dt_max);
      step.decay = std::exp(-op_.decay_rate[head] * step.dt);
      step.output = operands_.output->floats(row) + head * op_.head_dim + first;
      workspace_.kernels.scan_step(step);
    }
  }

  op::SelectiveScan op_;
};

// The state is a ring of the latest rows, indexed by position. Each has its inputs, and then its biased
// scores.
class CompressStage final : public RecurrentStage {
 public:
  CompressStage(const op::Compress& op, size_t state_offset, const Operands& operands, Workspace& workspace)
      : RecurrentStage(divide_up(op.width, kPartColumns), 1, state_offset, operands, workspace),
        op_(op),
        halves_(op.overlap ? 2 : 1),
        input_width_(halves_ * op.width),
        ring_width_(info(op).state_width) {
    workspace.need_scratch(2 * sizeof(float*) * halves_ * op.ratio);
  }

 private:
  static constexpr int kPartColumns = 64;

  Region region(int part, Slice) const override {
    const int first = part * kPartColumns;
    return {first, std::min(kPartColumns, op_.width - first),
            static_cast<int>(halves_ * op_.ratio * ring_width_ / op_.width), op_.width};
  }

  void run_part(const StepSequence& sequence, int part, Slice, float* state, int worker) const override {
    const Kernels& kernels = workspace_.kernels;
    const int first = part * kPartColumns;
    const int count = std::min(kPartColumns, op_.width - first);
    const int span = halves_ * op_.ratio;
    const bool has_scores = !op_.position_bias.empty();
    const auto ring = [&](int position, int half) {
      return state + position % span * ring_width_ + half * op_.width + first;
    };
    for (int position = 0; sequence.position == 0 && position < span; ++position) {
      for (int half = 0; half < ring_width_ / op_.width; ++half)
        std::fill_n(ring(position, half), count, 0.0F);
    }

    auto** values = workspace_.scratch<const float*>(worker);
    const float** scores = values + span;
    for (int position = sequence.position; position < sequence.position + sequence.rows; ++position) {
      const int row = sequence.first_row + position - sequence.position;
      for (int half = 0; half < halves_; ++half) {
        const int column = half * op_.width + first;
        std::copy_n(operands_.inputs[0]->floats(row) + column, count, ring(position, half));
        if (has_scores)
          kernels.add(operands_.inputs[1]->floats(row) + column,
                      &op_.position_bias[position % op_.ratio * input_width_ + column], count,
                      ring(position, half) + input_width_);
      }
      float* out = operands_.output->floats(row) + first;
      std::fill_n(out, count, 0.0F);
      if ((position + 1) % op_.ratio != 0) continue;
      const int pooled = std::min(span, position + 1);
      for (int back = 0; back < pooled; ++back) {
        values[back] = ring(position - back, back < op_.ratio ? halves_ - 1 : 0);
        if (has_scores) {
          scores[back] = values[back] + input_width_;
        } else {
          kernels.add_scaled(values[back], 1 / static_cast<float>(pooled), count, out);
        }
      }
      if (has_scores) kernels.softmax_pool(values, scores, pooled, count, out);
    }
  }

  op::Compress op_;
  int halves_;
  int input_width_;
  int64_t ring_width_;
};

// The state is the latest tokens, newest first. Rows are independent but for that, and their reads are slow.
class NgramEmbedStage final : public Stage {
 public:
  NgramEmbedStage(const op::NgramEmbed& op, size_t state_offset, const Operands& operands,
                  Workspace& workspace)
      : op_(op),
        state_offset_(state_offset),
        output_(operands.output),
        workspace_(workspace),
        reader_(op.shards, workspace.pool.size()) {}

  void run(const StepInput& batch, std::span<const Row> rows) override {
    workspace_.pool.run_each(static_cast<int>(rows.size()),
                             [&](int index, int worker) { embed(batch, rows[index], index, worker); });
    advance_states(batch);
  }

  void accept_drafts(const StepInput& drafts) override { advance_states(drafts); }

 private:
  void advance_states(const StepInput& batch) const {
    for (const StepSequence& sequence : batch.sequences) {
      const int last = sequence.position + sequence.rows - sequence.draft_rows - 1;
      for (int back = static_cast<int>(op_.multipliers.size()) - 2; back >= 0; --back)
        state(sequence)[back] = token_at(batch, sequence, last - back);
    }
  }

  Token* state(const StepSequence& sequence) const {
    return reinterpret_cast<Token*>(workspace_.cache.slot(sequence.state_slot) + state_offset_);
  }

  Token token_at(const StepInput& batch, const StepSequence& sequence, int position) const {
    if (position < 0) return op_.separator;
    const int row = position - sequence.position;
    return row < 0 ? state(sequence)[-row - 1] : batch.tokens[sequence.first_row + row];
  }

  void embed(const StepInput& batch, const Row& row, int index, int worker) {
    const auto term = [&](Token token, size_t back) {
      return static_cast<uint64_t>(token) * op_.multipliers[back];
    };
    uint64_t hash = term(row.token, 0);
    bool is_separated = false;
    for (int back = 1, head = 0; back < std::ssize(op_.multipliers); ++back) {
      const Token token = is_separated ? op_.separator : token_at(batch, *row.sequence, row.position - back);
      is_separated = token == op_.separator;
      hash ^= term(token, back);
      for (; head < back * op_.heads_per_ngram; ++head) {
        reader_.read(op_.head_offsets[head] + static_cast<int64_t>(hash % op_.head_sizes[head]), worker,
                     output_->floats(index) + head * op_.shards.front()->columns());
      }
    }
  }

  op::NgramEmbed op_;
  size_t state_offset_;
  const Buffer* output_;
  Workspace& workspace_;
  TableReader reader_;
};

std::unique_ptr<RecurrentStage> stage_in_parts(const Node& node, size_t state_offset,
                                               const Operands& operands, Workspace& workspace) {
  if (const auto* conv = std::get_if<op::CausalConv>(&node.op))
    return std::make_unique<CausalConvStage>(*conv, node.width, state_offset, operands, workspace);
  if (const auto* delta = std::get_if<op::GatedDelta>(&node.op))
    return std::make_unique<GatedDeltaStage>(*delta, state_offset, operands, workspace);
  if (const auto* scan = std::get_if<op::SelectiveScan>(&node.op))
    return std::make_unique<SelectiveScanStage>(*scan, state_offset, operands, workspace);
  if (const auto* compress = std::get_if<op::Compress>(&node.op))
    return std::make_unique<CompressStage>(*compress, state_offset, operands, workspace);
  throw Unsupported("the CPU backend has no stage for the " + std::string(info(node.op).name) + " op");
}

}  // namespace

std::unique_ptr<Stage> recurrent_stage(const Node& node, size_t state_offset, const Operands& operands,
                                       Workspace& workspace) {
  if (const auto* ngram = std::get_if<op::NgramEmbed>(&node.op))
    return std::make_unique<NgramEmbedStage>(*ngram, state_offset, operands, workspace);
  std::unique_ptr<RecurrentStage> stage = stage_in_parts(node, state_offset, operands, workspace);
  stage->reserve_for_drafts(node);
  return stage;
}

}  // namespace sluice::cpu
