#include "backends/cpu/stages/experts.h"

#include <numeric>
#include <stdexcept>

#include "backends/cpu/stages/products.h"

namespace sluice::cpu {
namespace {

// A "visit" is one row going to one expert. Visits are numbered expert by expert.
class ExpertsStage final : public Stage {
 public:
  ExpertsStage(const op::Experts& op, int top_k, Operands operands, const Weights& weights,
               Workspace& workspace, int max_rows)
      : gating_(op.gating),
        top_k_(top_k),
        operands_(std::move(operands)),
        workspace_(workspace),
        job_(workspace, 2 * static_cast<int>(op.experts.size()), 2 * max_rows * top_k),
        first_visits_(op.experts.size() + 2),
        visits_(size_t{1} * max_rows * top_k),
        gate_inputs_(visits_.size()),
        up_inputs_(visits_.size()),
        down_inputs_(visits_.size()) {
    for (const auto& expert : op.experts) {
      experts_.push_back({&weights.of(expert.gate), &weights.of(expert.up), &weights.of(expert.down)});
      const Expert& first = experts_.front();
      const Expert& last = experts_.back();
      if (last.gate->input != first.gate->input || last.up->input != first.up->input ||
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
    workspace.need_shared(visits_.size() * stride_);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    const int count = static_cast<int>(rows.size());
    sort_visits(count);
    add_products(&Expert::gate, gate_inputs_, 0);
    add_products(&Expert::up, up_inputs_, inner_bytes_);
    job_.run();
    workspace_.pool.run(count * top_k_, {}, [&](int first, int end, int) {
      for (int visit = first; visit < end; ++visit) gate(visit);
    });
    add_products(&Expert::down, down_inputs_, 0);
    job_.run();
    workspace_.pool.run(count, {}, [&](int first, int end, int) {
      for (int row = first; row < end; ++row) mix(row);
    });
  }

 private:
  struct Expert {
    const PackedProjection* gate;
    const PackedProjection* up;
    const PackedProjection* down;
  };

  // A visit's memory holds its gate and up, which its result later replaces, and then the input of `down`.
  uint8_t* bytes(int visit, size_t offset) const {
    return reinterpret_cast<uint8_t*>(workspace_.shared()) + visit * stride_ + offset;
  }
  float* floats(int visit, size_t offset) const { return reinterpret_cast<float*>(bytes(visit, offset)); }
  const float* route(int row) const { return operands_.inputs[2]->floats(row); }

  // A counting sort, which leaves expert e with the visits from first_visits_[e] to first_visits_[e + 1].
  void sort_visits(int rows) {
    const auto expert_of = [&](int choice) {
      return static_cast<size_t>(route(choice / top_k_)[choice % top_k_]);
    };
    std::ranges::fill(first_visits_, 0);
    for (int choice = 0; choice < rows * top_k_; ++choice) ++first_visits_.at(expert_of(choice) + 2);
    std::partial_sum(first_visits_.begin(), first_visits_.end(), first_visits_.begin());
    for (int choice = 0; choice < rows * top_k_; ++choice) {
      const int visit = visits_[choice] = first_visits_[expert_of(choice) + 1]++;
      gate_inputs_[visit] = operands_.inputs[0]->bytes(choice / top_k_);
      up_inputs_[visit] = operands_.inputs[1]->bytes(choice / top_k_);
      down_inputs_[visit] = bytes(visit, down_input_at_);
    }
  }

  void add_products(const PackedProjection* Expert::* part, std::span<const uint8_t* const> inputs,
                    size_t output_at) {
    for (size_t expert = 0; expert < experts_.size(); ++expert) {
      const int first = first_visits_[expert];
      const int count = first_visits_[expert + 1] - first;
      if (count > 0)
        job_.add(*(experts_[expert].*part), inputs.subspan(first, count), floats(first, output_at), stride_);
    }
  }

  void gate(int visit) const {
    const PackedProjection& down = *experts_.front().down;
    float* inner = floats(visit, 0);
    workspace_.kernels.glu(gating_, inner, floats(visit, inner_bytes_), down.matrix.columns, inner);
    down.input.convert(workspace_.kernels, inner, down.matrix.columns, bytes(visit, down_input_at_));
  }

  void mix(int row) const {
    const int width = experts_.front().down->matrix.rows;
    float* out = operands_.output->floats(row);
    std::fill_n(out, width, 0.0F);
    for (int rank = 0; rank < top_k_; ++rank) {
      workspace_.kernels.add_scaled(floats(visits_[row * top_k_ + rank], 0), route(row)[top_k_ + rank], width,
                                    out);
    }
  }

  Gating gating_;
  int top_k_;
  Operands operands_;
  Workspace& workspace_;
  ProductJob job_;
  std::vector<Expert> experts_;
  std::vector<int> first_visits_;
  std::vector<int> visits_;  // of each row's choices, in rank order
  std::vector<const uint8_t*> gate_inputs_;
  std::vector<const uint8_t*> up_inputs_;
  std::vector<const uint8_t*> down_inputs_;
  size_t inner_bytes_ = 0;
  size_t down_input_at_ = 0;
  size_t stride_ = 0;
};

}  // namespace

std::unique_ptr<Stage> experts_stage(const op::Experts& op, int top_k, const Operands& operands,
                                     const Weights& weights, Workspace& workspace, int max_rows) {
  return std::make_unique<ExpertsStage>(op, top_k, operands, weights, workspace, max_rows);
}

}  // namespace sluice::cpu
