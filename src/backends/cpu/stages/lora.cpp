#include "backends/cpu/stages/lora.h"

#include <stdexcept>
#include <utility>

#include "backends/cpu/packing.h"

namespace sluice::cpu {
namespace {

constexpr int kTileRows = 24;

// Its matmuls are in f32, whatever the model's are in.
class PackedAdapter final : public Adapter {
 public:
  struct Site {
    PackedMatrix down;
    PackedMatrix up;
  };

  PackedAdapter(const std::vector<LowRank>& sites, const Kernels& kernels) : sites_(sites.size()) {
    std::vector<std::pair<MatrixPtr, PackedMatrix*>> parts;
    for (size_t index = 0; index < sites.size(); ++index) {
      const auto& [down, up] = sites[index];
      if (!down) continue;
      if (down->rows() != up->columns() || down->rows() > LowRank::kMaxRank)
        throw std::invalid_argument("an adapter's two matrices must share a rank of at most 512");
      parts.emplace_back(widened(down), &sites_[index].down);
      parts.emplace_back(widened(up), &sites_[index].up);
    }
    size_t bytes = 0;
    for (const auto& [source, packed] : parts) {
      *packed = plan_packing(*source, kernels, false);
      bytes += packed_bytes(*packed);
    }
    memory_ = Memory(bytes);
    uint8_t* next = memory_.data();
    for (const auto& [source, packed] : parts) {
      packed->data = std::exchange(next, next + packed_bytes(*packed));
      pack_panels(*source, *packed, kernels, 0, packed->panels);
    }
  }

  // Null where it adds nothing.
  const Site* site(int index) const {
    return index < std::ssize(sites_) && sites_[index].down.rows > 0 ? &sites_[index] : nullptr;
  }

 private:
  std::vector<Site> sites_;
  Memory memory_;
};

class LoraStage final : public Stage {
 public:
  LoraStage(const op::Lora& op, int width, Operands operands, int input_width, Workspace& workspace,
            int max_rows)
      : site_(op.site),
        width_(width),
        input_width_(input_width),
        stride_(round_up(std::max({width, input_width, LowRank::kMaxRank}), kQuantBlock)),
        operands_(std::move(operands)),
        workspace_(workspace) {
    workspace.need_scratch(2 * sizeof(float) * kTileRows * stride_);
    tiles_.reserve(max_rows);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    tiles_.clear();
    const bool in_place = operands_.output->data == operands_.inputs[0]->data;
    for (int index = 0; index < std::ssize(rows); ++index) {
      const PackedAdapter::Site* site = site_of(rows[index]);
      if (site == nullptr && in_place) continue;
      if (tiles_.empty() || tiles_.back().site != site || tiles_.back().rows == kTileRows ||
          tiles_.back().first + tiles_.back().rows != index) {
        tiles_.push_back({site, index, 0});
      }
      ++tiles_.back().rows;
    }
    workspace_.pool.run_each(static_cast<int>(tiles_.size()),
                             [&](int item, int worker) { run_tile(tiles_[item], worker); });
  }

 private:
  // Neighbouring rows with one adapter.
  struct Tile {
    const PackedAdapter::Site* site;
    int first;
    int rows;
  };

  const PackedAdapter::Site* site_of(const Row& row) const {
    if (row.sequence->adapter == nullptr) return nullptr;
    const PackedAdapter::Site* site = dynamic_cast<const PackedAdapter&>(*row.sequence->adapter).site(site_);
    if (site != nullptr && (site->down.columns != input_width_ || site->up.rows != width_))
      throw std::out_of_range("an adapter was made for a model of other sizes");
    return site;
  }

  // Both arrays have rows of `stride_` floats. The kernels read inputs in whole blocks.
  void matmul(const PackedMatrix& matrix, float* inputs, int rows, float* outputs) const {
    std::array<const uint8_t*, kTileRows> starts{};
    for (int row = 0; row < rows; ++row, inputs += stride_) {
      std::fill(inputs + matrix.columns, inputs + matrix.blocks * kQuantBlock, 0.0F);
      starts[row] = reinterpret_cast<const uint8_t*>(inputs);
    }
    workspace_.kernels.matmul({&matrix, starts.data(), rows, outputs, stride_}, 0, matrix.panels, nullptr);
  }

  void run_tile(const Tile& tile, int worker) const {
    const Buffer& y = *operands_.inputs[0];
    const Buffer& out = *operands_.output;
    if (tile.site == nullptr) {
      for (int row = tile.first; row < tile.first + tile.rows; ++row)
        std::copy_n(y.floats(row), width_, out.floats(row));
      return;
    }
    auto* wide = workspace_.scratch<float>(worker);
    float* narrow = wide + kTileRows * stride_;
    for (int row = 0; row < tile.rows; ++row)
      std::copy_n(operands_.inputs[1]->floats(tile.first + row), input_width_, wide + row * stride_);
    matmul(tile.site->down, wide, tile.rows, narrow);
    matmul(tile.site->up, narrow, tile.rows, wide);
    for (int row = 0; row < tile.rows; ++row)
      workspace_.kernels.add(y.floats(tile.first + row), wide + row * stride_, width_,
                             out.floats(tile.first + row));
  }

  int site_;
  int width_;
  int input_width_;
  size_t stride_;
  Operands operands_;
  Workspace& workspace_;
  std::vector<Tile> tiles_;
};

}  // namespace

std::shared_ptr<const Adapter> packed_adapter(const std::vector<LowRank>& sites, const Kernels& kernels) {
  return std::make_shared<PackedAdapter>(sites, kernels);
}

std::unique_ptr<Stage> lora_stage(const op::Lora& op, int width, const Operands& operands, int input_width,
                                  Workspace& workspace, int max_rows) {
  return std::make_unique<LoraStage>(op, width, operands, input_width, workspace, max_rows);
}

}  // namespace sluice::cpu
