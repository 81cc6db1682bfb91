#include "backends/cpu/stages/matmul.h"

namespace sluice::cpu {
namespace {

// A strip's inputs should stay in L2 while all the panels are multiplied by them.
constexpr size_t kStripBytes = size_t{256} << 10;
// But with fewer rows than this, fetching the weights again for each strip costs more.
constexpr int kLeastStripRows = 96;
// A multiple of every tile's height.
constexpr int kStripRowUnit = 24;

class LinearStage final : public Stage {
 public:
  LinearStage(std::vector<LinearPart> parts, Workspace& workspace, int max_rows)
      : parts_(std::move(parts)),
        job_(workspace, static_cast<int>(parts_.size()), static_cast<int>(parts_.size()) * max_rows),
        inputs_(parts_.size() * max_rows) {}

  void run(const StepInput&, std::span<const Row> rows) override {
    const uint8_t** inputs = inputs_.data();
    for (const LinearPart& part : parts_) {
      for (int row = 0; row < std::ssize(rows); ++row) inputs[row] = part.input->bytes(row);
      job_.add(*part.projection, {inputs, rows.size()}, part.output->floats(0), part.output->stride);
      inputs += rows.size();
    }
    job_.run();
  }

 private:
  std::vector<LinearPart> parts_;
  MatMulJob job_;
  std::vector<const uint8_t*> inputs_;
};

}  // namespace

MatMulJob::MatMulJob(Workspace& workspace, int max_matmuls, int max_rows) : workspace_(workspace) {
  strips_.reserve(max_matmuls + max_rows / kLeastStripRows);
}

void MatMulJob::add(const PackedProjection& projection, std::span<const uint8_t* const> inputs, float* output,
                    size_t output_stride) {
  const int rows = static_cast<int>(inputs.size());
  const int fitting = static_cast<int>(kStripBytes / projection.input.row_bytes(projection.matrix.columns));
  const int strips = divide_up(rows, std::max(fitting, kLeastStripRows));
  const size_t stride = output_stride / sizeof(float);
  for (int first = 0, height = 0; first < rows; first += height) {
    height = std::min(rows - first, round_up(divide_up(rows, strips), kStripRowUnit));
    const MatMul matmul{&projection.matrix, &inputs[first], height, output + first * stride, stride};
    strips_.push_back({matmul, (strips_.empty() ? 0 : strips_.back().end_item) + projection.matrix.panels});
  }
}

void MatMulJob::run() {
  workspace_.pool.run(strips_.back().end_item, {}, [&](int first, int end, int worker) {
    for (auto strip = std::ranges::upper_bound(strips_, first, {}, &Strip::end_item); first < end; ++strip) {
      const int first_item = strip->end_item - strip->matmul.matrix->panels;
      const int last = std::min(end, strip->end_item);
      workspace_.kernels.matmul(strip->matmul, first - first_item, last - first_item,
                                workspace_.scratch<uint8_t>(worker));
      first = last;
    }
  });
  strips_.clear();
}

std::unique_ptr<Stage> linear_stage(std::vector<LinearPart> parts, Workspace& workspace, int max_rows) {
  return std::make_unique<LinearStage>(std::move(parts), workspace, max_rows);
}

}  // namespace sluice::cpu
