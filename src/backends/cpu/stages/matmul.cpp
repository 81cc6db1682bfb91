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

class GroupedLinearStage final : public Stage {
 public:
  GroupedLinearStage(const op::GroupedLinear& op, Operands operands, const Weights& weights,
                     Workspace& workspace, int max_rows)
      : operands_(std::move(operands)),
        workspace_(workspace),
        job_(workspace, static_cast<int>(op.groups.size()), static_cast<int>(op.groups.size()) * max_rows) {
    for (const Projection& group : op.groups) {
      groups_.push_back(&weights.of(group));
      if (groups_.back()->input != InputFormat{})
        stride_ = std::max(
            stride_, round_up(groups_.back()->input.row_bytes(groups_.back()->matrix.columns), kCacheLine));
    }
    workspace.need_shared(groups_.size() * max_rows * stride_);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    const size_t count = rows.size();
    std::vector<const uint8_t*> inputs(groups_.size() * count);
    workspace_.pool.run(static_cast<int>(inputs.size()), {.least = 64}, [&](int first, int end, int) {
      for (int item = first; item < end; ++item)
        inputs[item] = input(item / count, static_cast<int>(item % count), item);
    });
    for (size_t group = 0; group < groups_.size(); ++group) {
      job_.add(*groups_[group], std::span(inputs).subspan(group * count, count),
               operands_.output->floats(0) + group * groups_[group]->matrix.rows, operands_.output->stride);
    }
    job_.run();
  }

 private:
  // A row's run of columns, in the format that its group takes.
  const uint8_t* input(size_t group, int row, size_t item) const {
    const PackedProjection& projection = *groups_[group];
    const float* x = operands_.inputs[0]->floats(row) + group * projection.matrix.columns;
    if (projection.input == InputFormat{}) return reinterpret_cast<const uint8_t*>(x);
    uint8_t* converted = reinterpret_cast<uint8_t*>(workspace_.shared()) + item * stride_;
    projection.input.convert(workspace_.kernels, x, projection.matrix.columns, converted);
    return converted;
  }

  Operands operands_;
  Workspace& workspace_;
  MatMulJob job_;
  std::vector<const PackedProjection*> groups_;
  size_t stride_ = 0;
};

}  // namespace

MatMulJob::MatMulJob(Workspace& workspace, int max_matmuls, int max_rows)
    : workspace_(workspace), nodes_(workspace.pool.nodes().size()) {
  for (NodeStrips& node : nodes_) node.strips.reserve(max_matmuls + max_rows / kLeastStripRows);
}

void MatMulJob::add_like(const PackedProjection& like, const PackedProjection& projection,
                         std::span<const uint8_t* const> inputs, float* output, size_t output_stride) {
  const int rows = static_cast<int>(inputs.size());
  const int fitting = static_cast<int>(kStripBytes / like.input.row_bytes(like.matrix.columns));
  const int strips = divide_up(rows, std::max(fitting, kLeastStripRows));
  const size_t stride = output_stride / sizeof(float);
  for (int first = 0, height = 0; first < rows; first += height) {
    height = std::min(rows - first, round_up(divide_up(rows, strips), kStripRowUnit));
    for (size_t index = 0; index < like.shards.size(); ++index) {
      const PackedProjection::Shard& shard = like.shards[index];
      const MatMul matmul{nullptr, &inputs[first], height, output + first * stride + shard.first_row, stride};
      NodeStrips& node = nodes_[shard.node];
      node.strips.push_back({&projection, index, matmul, node.items() + shard.matrix.panels});
    }
  }
}

void MatMulJob::run() {
  int items = 0;
  for (const NodeStrips& node : nodes_) items += node.items();
  workspace_.pool.run(items, {}, [&](int first, int end, int worker) {
    for (const NodeStrips& node : nodes_) {
      run_items(node.strips, std::max(first, 0), std::min(end, node.items()), worker);
      first -= node.items();
      end -= node.items();
    }
  });
  for (NodeStrips& node : nodes_) node.strips.clear();
}

void MatMulJob::run_items(const std::vector<Strip>& strips, int first, int end, int worker) const {
  if (first >= end) return;
  for (auto strip = std::ranges::upper_bound(strips, first, {}, &Strip::end_item); first < end; ++strip) {
    const PackedMatrix& matrix = strip->projection->shards[strip->shard].matrix;
    MatMul matmul = strip->matmul;
    matmul.matrix = &matrix;
    const int first_item = strip->end_item - matrix.panels;
    const int last = std::min(end, strip->end_item);
    workspace_.pool.count_bytes((last - first) * (matrix.header_bytes + matrix.streams * matrix.panel_bytes));
    workspace_.kernels.matmul(matmul, first - first_item, last - first_item,
                              workspace_.scratch<uint8_t>(worker));
    first = last;
  }
}

// A format with one scale for the whole row cannot be sliced.
int input_parts(InputFormat form, int columns) {
  using enum InputFormat::Kind;
  return form.kind == kF32 || form.kind == kBF16 || form.kind == kBlocks ? column_parts(columns) : 1;
}

void convert_slice(InputFormat form, const Kernels& kernels, const float* row, int columns, Slice slice,
                   uint8_t* out) {
  const int first = slice.start(columns);
  form.convert(kernels, row + first, slice.size(columns), out + (first == 0 ? 0 : form.row_bytes(first)));
}

std::unique_ptr<Stage> linear_stage(std::vector<LinearPart> parts, Workspace& workspace, int max_rows) {
  return std::make_unique<LinearStage>(std::move(parts), workspace, max_rows);
}

std::unique_ptr<Stage> grouped_linear_stage(const op::GroupedLinear& op, const Operands& operands,
                                            const Weights& weights, Workspace& workspace, int max_rows) {
  return std::make_unique<GroupedLinearStage>(op, operands, weights, workspace, max_rows);
}

}  // namespace sluice::cpu
