#include "backends/cpu/stages/moe.h"

#include <numeric>
#include <stdexcept>

#include "backends/cpu/stages/matmul.h"

namespace sluice::cpu {
namespace {

// Each (row, expert) pair is one row of a grouped matmul. Pairs are sorted by expert.
class MoeStage final : public Stage {
 public:
  MoeStage(const op::Experts& op, int top_k, Operands operands, const Weights& weights, Workspace& workspace,
           int max_rows)
      : gating_(op.gating),
        weight_on_input_(op.weight_on_input),
        is_shard_(op.total_experts != 0),
        first_expert_(op.first_expert),
        top_k_(top_k),
        operands_(std::move(operands)),
        workspace_(workspace),
        job_(workspace, 2 * static_cast<int>(op.experts.size()), 2 * max_rows * top_k),
        first_pairs_(op.experts.size() + 2),
        pairs_(size_t{1} * max_rows * top_k),
        gate_inputs_(pairs_.size()),
        up_inputs_(pairs_.size()),
        down_inputs_(pairs_.size()) {
    for (const auto& expert : op.experts) {
      experts_.push_back({expert.gate.weight ? &weights.of(expert.gate) : nullptr, &weights.of(expert.up),
                          &weights.of(expert.down)});
      const Expert& first = experts_.front();
      const Expert& last = experts_.back();
      if ((has_gate() && last.gate->input != first.gate->input) || last.up->input != first.up->input ||
          last.down->input != first.down->input) {
        throw std::runtime_error(
            "the experts of one layer are stored in different formats; quantize all of them or none");
      }
    }
    const PackedProjection& down = *experts_.front().down;
    inner_bytes_ = round_up(down.matrix.columns * sizeof(float), kCacheLine);
    const size_t result_bytes = round_up(down.matrix.rows * sizeof(float), kCacheLine);
    down_input_at_ = std::max(2 * inner_bytes_, result_bytes);
    stride_ = padded_stride(down_input_at_ + down.input.row_bytes(down.matrix.columns));
    workspace.need_shared(pairs_.size() * stride_);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    const int count = static_cast<int>(rows.size());
    sort_pairs(count);
    if (has_gate()) add_matmuls(&Expert::gate, gate_inputs_, 0);
    add_matmuls(&Expert::up, up_inputs_, inner_bytes_);
    job_.run();
    const PackedProjection& down = *experts_.front().down;
    for_slices(count * top_k_, input_parts(down.input, down.matrix.columns), 5 * inner_bytes_,
               [&](int choice, Slice slice) { gate(choice, slice); });
    add_matmuls(&Expert::down, down_inputs_, 0);
    job_.run();
    for_slices(count, column_parts(down.matrix.rows), (top_k_ + 1) * sizeof(float) * down.matrix.rows,
               [&](int row, Slice slice) { mix(row, slice); });
  }

 private:
  static constexpr int kElsewhere = -1;

  struct Expert {
    const PackedProjection* gate;
    const PackedProjection* up;
    const PackedProjection* down;
  };

  // A pair's memory holds its gate and up, which its result later replaces, and then the input of `down`.
  uint8_t* bytes(int pair, size_t offset) const {
    return reinterpret_cast<uint8_t*>(workspace_.shared()) + pair * stride_ + offset;
  }
  float* floats(int pair, size_t offset) const { return reinterpret_cast<float*>(bytes(pair, offset)); }
  const float* route(int row) const { return operands_.inputs[2]->floats(row); }

  bool has_gate() const { return experts_.front().gate != nullptr; }

  int expert_of(int choice) const {
    const float number = route(choice / top_k_)[choice % top_k_] - static_cast<float>(first_expert_);
    if (number >= 0 && number < static_cast<float>(experts_.size())) return static_cast<int>(number);
    if (is_shard_) return kElsewhere;
    throw std::out_of_range("the router chose an expert that the model lacks");
  }

  // A counting sort, which leaves expert e with the pairs from first_pairs_[e] to first_pairs_[e + 1]. It
  // covers only the range that was chosen, since a GPU's offloaded experts of all layers are one op.
  void sort_pairs(int rows) {
    lowest_ = static_cast<int>(experts_.size());
    end_ = 0;
    for (int choice = 0; choice < rows * top_k_; ++choice) {
      const int expert = pairs_[choice] = expert_of(choice);
      if (expert != kElsewhere) lowest_ = std::min(lowest_, expert);
      end_ = std::max(end_, expert + 1);
    }
    if (end_ == 0) return;
    const std::span<int> firsts = std::span(first_pairs_).subspan(lowest_, end_ - lowest_ + 2);
    std::ranges::fill(firsts, 0);
    for (const int expert : std::span(pairs_).first(rows * top_k_)) {
      if (expert != kElsewhere) ++first_pairs_[expert + 2];
    }
    std::partial_sum(firsts.begin(), firsts.end(), firsts.begin());
    for (int choice = 0; choice < rows * top_k_; ++choice) {
      if (pairs_[choice] == kElsewhere) continue;
      const int pair = pairs_[choice] = first_pairs_[pairs_[choice] + 1]++;
      gate_inputs_[pair] = operands_.inputs[0]->bytes(choice / top_k_);
      up_inputs_[pair] = operands_.inputs[1]->bytes(choice / top_k_);
      down_inputs_[pair] = bytes(pair, down_input_at_);
    }
  }

  void add_matmuls(const PackedProjection* Expert::* part, std::span<const uint8_t* const> inputs,
                   size_t output_at) {
    for (int expert = lowest_; expert < end_; ++expert) {
      const int first = first_pairs_[expert];
      const int count = first_pairs_[expert + 1] - first;
      if (count > 0)
        job_.add_like(*(experts_.front().*part), *(experts_[expert].*part), inputs.subspan(first, count),
                      floats(first, output_at), stride_);
    }
  }

  // Calls body(row, slice) over rows that have `parts`, and that each take `bytes` of reading and writing.
  template <typename Body>
  void for_slices(int rows, int parts, size_t bytes, const Body& body) const {
    const int wanted = useful_items(rows * bytes, workspace_.pool.size());
    const int slices = std::min(parts, divide_up(wanted, rows));
    workspace_.pool.run(rows * slices, {.least = wanted == 1 ? rows : 1}, [&](int first, int end, int) {
      for (int item = first; item < end; ++item) body(item / slices, Slice::of(item % slices, slices, parts));
    });
  }

  void gate(int choice, Slice slice) const {
    const Kernels& kernels = workspace_.kernels;
    const int pair = pairs_[choice];
    if (pair == kElsewhere) return;
    const PackedProjection& down = *experts_.front().down;
    float* inner = floats(pair, 0) + slice.start(down.matrix.columns);
    float* up = floats(pair, inner_bytes_) + slice.start(down.matrix.columns);
    const int count = slice.size(down.matrix.columns);
    if (weight_on_input_) {
      const float weight = route(choice / top_k_)[top_k_ + choice % top_k_];
      kernels.scale(up, weight, count, up);
      if (has_gate()) kernels.scale(inner, weight, count, inner);
    }
    has_gate() ? kernels.glu(gating_, inner, up, count, inner)
               : kernels.activate(gating_.activation, up, count, inner);
    convert_slice(down.input, kernels, floats(pair, 0), down.matrix.columns, slice,
                  bytes(pair, down_input_at_));
  }

  void mix(int row, Slice slice) const {
    const int first = slice.start(experts_.front().down->matrix.rows);
    const int width = slice.size(experts_.front().down->matrix.rows);
    float* out = operands_.output->floats(row) + first;
    std::fill_n(out, width, 0.0F);
    for (int rank = 0; rank < top_k_; ++rank) {
      if (pairs_[row * top_k_ + rank] == kElsewhere) continue;
      workspace_.kernels.add_scaled(floats(pairs_[row * top_k_ + rank], 0) + first,
                                    weight_on_input_ ? 1 : route(row)[top_k_ + rank], width, out);
    }
  }

  Gating gating_;
  bool weight_on_input_;
  bool is_shard_;
  int first_expert_;
  int top_k_;
  Operands operands_;
  Workspace& workspace_;
  MatMulJob job_;
  std::vector<Expert> experts_;
  int lowest_ = 0;  // the step has chosen no experts outside [lowest_, end_)
  int end_ = 0;
  std::vector<int> first_pairs_;
  std::vector<int> pairs_;  // of each row's choices, in rank order; kElsewhere if this shard lacks the expert
  std::vector<const uint8_t*> gate_inputs_;
  std::vector<const uint8_t*> up_inputs_;
  std::vector<const uint8_t*> down_inputs_;
  size_t inner_bytes_ = 0;
  size_t down_input_at_ = 0;
  size_t stride_ = 0;
};

}  // namespace

std::unique_ptr<Stage> moe_stage(const op::Experts& op, int top_k, const Operands& operands,
                                 const Weights& weights, Workspace& workspace, int max_rows) {
  return std::make_unique<MoeStage>(op, top_k, operands, weights, workspace, max_rows);
}

}  // namespace sluice::cpu
