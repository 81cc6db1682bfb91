// The lightning indexer: scores a cache's entries for each row, and keeps the best.
#include <bit>
#include <numeric>

#include "backends/cpu/stages/attention.h"
#include "backends/cpu/stages/kv_entries.h"

namespace sluice::cpu {
namespace {

// Queries that are run over a block once it is gathered.
constexpr int kTileQueries = 96;
// A row's entries are divided among threads only in pieces of at least this many.
constexpr int kLeastPartEntries = 512;

// A score and an entry's number, such that the better of two is the larger. No two are equal, so the best k
// do not depend on how the entries were divided.
using Candidate = uint64_t;

Candidate candidate(float score, int entry) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // -0 ties with 0
  return uint64_t{bits >> 31 != 0 ? ~bits : bits | 1U << 31} << 32 | ~static_cast<uint32_t>(entry);
}

// Keeps the best k of the candidates that it is offered, in room for 2k.
class BestCandidates {
 public:
  BestCandidates() = default;
  BestCandidates(Candidate* room, int top_k) : room_(room), top_k_(top_k) {}

  void offer(Candidate offered) {
    if (offered < threshold_) return;
    room_[count_++] = offered;
    if (count_ == 2 * top_k_) best();
  }

  std::span<Candidate> best() {
    if (count_ > top_k_) {
      std::nth_element(room_, room_ + top_k_ - 1, room_ + count_, std::greater());
      count_ = top_k_;
      threshold_ = room_[top_k_ - 1];
    }
    return {room_, static_cast<size_t>(count_)};
  }

 private:
  Candidate* room_ = nullptr;
  int top_k_ = 0;
  int count_ = 0;
  Candidate threshold_ = 0;
};

class IndexerStage final : public Stage {
 public:
  IndexerStage(const Node& node, Operands operands, Workspace& workspace, int max_rows)
      : operands_(std::move(operands)),
        workspace_(workspace),
        layout_(workspace.cache.kv_layout(std::get<op::Indexer>(node.op).cache)),
        top_k_(node.width),
        first_entry_(std::get<op::Indexer>(node.op).first_entry),
        heads_(node.inputs[0].width / layout_.shape.head_dim),
        tile_rows_(std::clamp(kTileQueries / heads_, 1, kMaxTileRows)),
        max_parts_(2 * workspace.pool.size()) {
    workspace.need_scratch(candidates_at() + 2 * sizeof(Candidate) * tile_rows_ * top_k_);
    workspace.need_shared(sizeof(Candidate) * max_parts_ * tile_rows_ * top_k_);
    tiles_.reserve(max_rows);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    rows_ = rows;
    make_tiles();
    if (tiles_.empty()) return;
    const int tiles = static_cast<int>(tiles_.size());
    const int longest = std::ranges::max(tiles_, {}, &Tile::entries).entries;
    parts_ = std::max(1, std::min(max_parts_ / tiles, longest / kLeastPartEntries));
    workspace_.pool.run_each(tiles * parts_, [&](int item, int worker) { score_part(item, worker); });
    if (parts_ > 1) workspace_.pool.run_each(tiles, [&](int tile, int worker) { merge_parts(tile, worker); });
  }

 private:
  static constexpr int kMaxTileRows = 16;

  // Neighbouring rows of one sequence, which all have more than top_k entries to choose from.
  struct Tile {
    int first_row = 0;
    int rows = 0;
    int entries = 0;  // of the last row
  };

  int entries_of(int index) const { return readable_entries(layout_.shape, rows_[index]); }

  void make_tiles() {
    tiles_.clear();
    for (int index = 0; index < std::ssize(rows_); ++index) {
      const int entries = entries_of(index);
      if (const int choices = std::max(0, entries - first_entry_); choices <= top_k_) {
        float* out = operands_.output->floats(index);
        std::iota(out, out + choices, static_cast<float>(first_entry_));
        std::fill(out + choices, out + top_k_, -1.0F);
        continue;
      }
      if (tiles_.empty() || tiles_.back().rows == tile_rows_ ||
          rows_[tiles_.back().first_row].sequence != rows_[index].sequence)
        tiles_.push_back({.first_row = index});
      ++tiles_.back().rows;
      tiles_.back().entries = entries;
    }
  }

  // A worker's scratch is the queries, their scores, a block, and each row's candidates.
  size_t scores_at() const { return sizeof(float) * tile_rows_ * heads_ * layout_.padded_dim; }
  size_t block_at() const { return scores_at() + sizeof(float) * tile_rows_ * heads_ * kBlockTokens; }
  size_t candidates_at() const { return block_at() + gathered_block_bytes(layout_); }

  BestCandidates no_candidates(int row, int worker) const {
    return {reinterpret_cast<Candidate*>(workspace_.scratch<uint8_t>(worker) + candidates_at()) +
                size_t{2} * row * top_k_,
            top_k_};
  }

  // The best of one row in one part, padded with zeros.
  std::span<Candidate> shared_best(int item, int row) const {
    return {
        reinterpret_cast<Candidate*>(workspace_.shared()) + size_t{1} * (item * tile_rows_ + row) * top_k_,
        static_cast<size_t>(top_k_)};
  }

  void score_part(int item, int worker) const {
    const Tile& tile = tiles_[item / parts_];
    const Kernels& kernels = workspace_.kernels;
    auto* scratch = workspace_.scratch<uint8_t>(worker);
    auto* queries = workspace_.scratch<float>(worker);
    auto* scores = reinterpret_cast<float*>(scratch + scores_at());
    std::array<BestCandidates, kMaxTileRows> best;
    for (int row = 0; row < tile.rows; ++row) {
      best[row] = no_candidates(row, worker);
      for (int head = 0; head < heads_; ++head) {
        prepare_query(kernels, layout_,
                      operands_.inputs[0]->floats(tile.first_row + row) + head * layout_.shape.head_dim, 1,
                      queries + (row * heads_ + head) * layout_.padded_dim);
      }
    }

    std::array<const uint8_t*, kBlockTokens> entries{};
    const AttentionTile block{.format = layout_.format,
                              .gathered = gathered_entries(layout_, entries.data(), scratch + block_at()),
                              .padded_dim = layout_.padded_dim,
                              .count = tile.rows * heads_,
                              .queries = queries};
    const EntryTable table(workspace_.cache, layout_, *rows_[tile.first_row].sequence, 0);
    const int length = round_up(divide_up(tile.entries, parts_), kBlockTokens);
    const int end = std::min(tile.entries, (item % parts_ + 1) * length);
    for (int first = item % parts_ * length; first < end; first += kBlockTokens) {
      for (int slot = 0; slot < kBlockTokens; ++slot) entries[slot] = table[std::min(first + slot, end - 1)];
      kernels.score_keys(block, scores);
      kernels.activate(Activation::kRelu, scores, block.count * kBlockTokens, scores);
      for (int row = 0; row < tile.rows; ++row)
        offer_block(tile.first_row + row, first, scores + row * heads_ * kBlockTokens, best[row]);
    }

    for (int row = 0; row < tile.rows; ++row) {
      if (parts_ == 1) {
        write_numbers(best[row].best(), tile.first_row + row);
      } else {
        const std::span<Candidate> shared = shared_best(item, row);
        std::fill(std::ranges::copy(best[row].best(), shared.begin()).out, shared.end(), 0);
      }
    }
  }

  void offer_block(int index, int first, const float* scores, BestCandidates& best) const {
    const float* weights = operands_.inputs.size() > 1 ? operands_.inputs[1]->floats(index) : nullptr;
    std::array<float, kBlockTokens> totals{};
    for (int head = 0; head < heads_; ++head)
      workspace_.kernels.add_scaled(scores + head * kBlockTokens, weights != nullptr ? weights[head] : 1,
                                    kBlockTokens, totals.data());
    const int count = std::min(kBlockTokens, entries_of(index) - first);
    for (int slot = std::max(0, first_entry_ - first); slot < count; ++slot)
      best.offer(candidate(totals[slot], first + slot));
  }

  void merge_parts(int tile, int worker) const {
    for (int row = 0; row < tiles_[tile].rows; ++row) {
      BestCandidates best = no_candidates(row, worker);
      for (int part = 0; part < parts_; ++part) {
        for (const Candidate found : shared_best(tile * parts_ + part, row)) best.offer(found);
      }
      write_numbers(best.best(), tiles_[tile].first_row + row);
    }
  }

  void write_numbers(std::span<const Candidate> best, int index) const {
    float* out = operands_.output->floats(index);
    std::ranges::transform(best, out,
                           [](Candidate found) { return static_cast<float>(~static_cast<uint32_t>(found)); });
    std::sort(out, out + top_k_);
  }

  Operands operands_;
  Workspace& workspace_;
  const KvLayerLayout& layout_;
  int top_k_;
  int first_entry_;
  int heads_;
  int tile_rows_;
  int max_parts_;
  int parts_ = 1;  // of each tile, in this step
  std::span<const Row> rows_;
  std::vector<Tile> tiles_;
};

}  // namespace

std::unique_ptr<Stage> indexer_stage(const Node& node, const Operands& operands, Workspace& workspace,
                                     int max_rows) {
  return std::make_unique<IndexerStage>(node, operands, workspace, max_rows);
}

}  // namespace sluice::cpu
