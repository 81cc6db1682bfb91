#include "backends/cpu/stages/recurrent.h"

#include <cmath>
#include <cstring>

namespace sluice::cpu {
namespace {

// A work item takes one head, or one range of channels, through all the rows of one sequence.
class RecurrentStage : public Stage {
 public:
  RecurrentStage(int parts, size_t state_offset, Operands operands, Workspace& workspace)
      : operands_(std::move(operands)), workspace_(workspace), parts_(parts), state_offset_(state_offset) {}

  void run(const StepInput& batch, std::span<const Row>) final {
    workspace_.pool.run_each(static_cast<int>(batch.sequences.size()) * parts_, [&](int item, int worker) {
      const StepSequence& sequence = batch.sequences[item / parts_];
      auto* state = reinterpret_cast<float*>(workspace_.cache.slot(sequence.state_slot) + state_offset_);
      run_part(sequence, item % parts_, state, worker);
    });
  }

 protected:
  virtual void run_part(const StepSequence& sequence, int part, float* state, int worker) const = 0;

  Operands operands_;
  Workspace& workspace_;

 private:
  int parts_;
  size_t state_offset_;
};

// The state is the latest inputs, [taps - 1][channels], oldest first.
class CausalConvStage final : public RecurrentStage {
 public:
  CausalConvStage(const op::CausalConv& op, int channels, size_t state_offset, const Operands& operands,
                  Workspace& workspace)
      : RecurrentStage(divide_up(channels, kPartChannels), state_offset, operands, workspace),
        taps_(op.taps),
        channels_(channels),
        weights_(op.weight.size()) {
    for (size_t i = 0; i < weights_.size(); ++i) weights_[i % taps_ * channels + i / taps_] = op.weight[i];
  }

 private:
  static constexpr int kPartChannels = 512;

  void run_part(const StepSequence& sequence, int part, float* state, int) const override {
    const int first = part * kPartChannels;
    const int count = std::min(kPartChannels, channels_ - first);
    const int kept = taps_ - 1;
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
      for (int tap = 0; tap < taps_; ++tap) inputs[tap] = input(row - kept + tap);
      float* out = operands_.output->floats(sequence.first_row + row) + first;
      workspace_.kernels.causal_conv(inputs.data(), weights.data(), taps_, count, out);
    }
    for (int row = -kept; row < 0; ++row)
      std::memcpy(input(row), input(row + sequence.rows), count * sizeof(float));
  }

  int taps_;
  int channels_;
  std::vector<float> weights_;  // [taps][channels]
};

class GatedDeltaStage final : public RecurrentStage {
 public:
  GatedDeltaStage(const op::GatedDelta& op, size_t state_offset, const Operands& operands,
                  Workspace& workspace)
      : RecurrentStage(op.value_heads, state_offset, operands, workspace), op_(op) {
    workspace.need_scratch(2 * sizeof(float) * op.key_dim);
  }

 private:
  static float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

  // x / sqrt(sum(x * x) + 1e-6) * factor, by way of the kernel for RMSNorm.
  void normalize(const float* x, float factor, float* out) const {
    const auto length = static_cast<float>(op_.key_dim);
    workspace_.kernels.norm(x, op_.key_dim, 1e-6F / length, false, nullptr, nullptr, out);
    workspace_.kernels.scale(out, factor / std::sqrt(length), op_.key_dim, out);
  }

  void run_part(const StepSequence& sequence, int head, float* state, int worker) const override {
    auto* query = workspace_.scratch<float>(worker);
    float* key = query + op_.key_dim;
    const int padded_dim = padded_length(op_.value_dim);
    const int state_floats = op_.key_dim * padded_dim;
    DeltaStep step{state + head * state_floats, op_.key_dim, op_.value_dim, padded_dim, query, key};
    if (sequence.position == 0) std::fill_n(step.state, state_floats, 0.0F);

    const int keys_width = op_.key_heads * op_.key_dim;
    const int key_column = head / (op_.value_heads / op_.key_heads) * op_.key_dim;
    for (int row = sequence.first_row; row < sequence.first_row + sequence.rows; ++row) {
      const float* qkv = operands_.inputs[0]->floats(row);
      normalize(qkv + key_column, 1 / std::sqrt(static_cast<float>(op_.key_dim)), query);
      normalize(qkv + keys_width + key_column, 1, key);
      step.value = qkv + 2 * keys_width + head * op_.value_dim;
      step.decay = std::exp(-op_.decay_rate[head] *
                            softplus(operands_.inputs[1]->floats(row)[head] + op_.dt_bias[head]));
      step.beta = 1 / (1 + std::exp(-operands_.inputs[2]->floats(row)[head]));
      step.output = operands_.output->floats(row) + head * op_.value_dim;
      workspace_.kernels.delta_step(step);
    }
  }

  op::GatedDelta op_;
};

}  // namespace

std::unique_ptr<Stage> causal_conv_stage(const op::CausalConv& op, size_t state_offset,
                                         const Operands& operands, Workspace& workspace) {
  const int channels = static_cast<int>(op.weight.size()) / op.taps;
  return std::make_unique<CausalConvStage>(op, channels, state_offset, operands, workspace);
}

std::unique_ptr<Stage> gated_delta_stage(const op::GatedDelta& op, size_t state_offset,
                                         const Operands& operands, Workspace& workspace) {
  return std::make_unique<GatedDeltaStage>(op, state_offset, operands, workspace);
}

}  // namespace sluice::cpu
