#include "backends/cpu/stages/attention.h"

#include <numbers>
#include <numeric>

namespace sluice::cpu {
namespace {

// Split-KV, as in flash-decoding: a query takes a softmax over each partition of this many blocks, and merges
// them in order. Partitions are fixed, so the bits are the same whether they run on one thread or on many.
constexpr int kPartitionBlocks = 32;
// Queries that are run over a KV block while it is in L1.
constexpr int kTileQueries = 48;
// Room for the softmaxes of partitions that run on threads of their own.
constexpr size_t kSharedFloats = size_t{4} << 20;
constexpr size_t kMaxSplitPartitions = 1024;

using AttentionMask = op::MaskedAttention::AttentionMask;

// The positions that a row attends to: `window` of them up to `last`, or with no window all up to there.
struct KvRange {
  int last = 0;
  int window = 0;

  int first() const { return window == 0 ? 0 : std::max(0, last + 1 - window); }
};

KvRange kv_range_of(const Row& row, std::optional<AttentionMask> mask, int window) {
  const KvRange causal{row.position, window};
  const std::span<const InputEmbeds> embeds = row.sequence->inputs_embeds;
  if (!mask || embeds.empty()) return causal;
  const auto between = [](int first, int last) { return KvRange{last, first == 0 ? 0 : last + 1 - first}; };
  if (mask == AttentionMask::kCrossAttention)
    return between(embeds.front().position, embeds.front().end() - 1);
  if (mask == AttentionMask::kDecoderSelfAttention)
    return between(std::max(causal.first(), embeds.front().end()), row.position);
  const InputEmbeds* own = embeds_at(embeds, row.position);
  return own == nullptr ? causal : between(causal.first(), own->end() - 1);
}

class AttentionStage final : public Stage {
 public:
  AttentionStage(const op::Attention& op, std::optional<AttentionMask> mask, int width, Operands operands,
                 Workspace& workspace, int max_rows)
      : op_(op),
        mask_(mask),
        operands_(std::move(operands)),
        workspace_(workspace),
        layout_(workspace.cache.kv_layout(op.cache)),
        heads_(layout_.shape.heads),
        head_dim_(layout_.shape.head_dim),
        queries_per_kv_(width / (heads_ * head_dim_)),
        tile_rows_(std::max(1, kTileQueries / queries_per_kv_)),
        max_queries_(padded_length(tile_rows_ * queries_per_kv_)),
        stride_(layout_.padded_dim + kSoftmaxExtra) {
    workspace.need_scratch(max_queries_ * (2 * stride_ + layout_.padded_dim + 1) * sizeof(float));
    workspace.need_shared(kSharedFloats * sizeof(float));
    tiles_.reserve(max_rows);
    work_items_.reserve(max_rows + kMaxSplitPartitions);
    split_tiles_.reserve(max_rows);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    rows_ = rows;
    make_tiles();
    make_work_items();
    // A thread that goes on to the next head finds its first blocks prefetched.
    workspace_.pool.run(heads_ * static_cast<int>(work_items_.size()), {.most = heads_},
                        [&](int first, int end, int worker) {
                          for (int item = first; item < end; ++item)
                            run_work_item(work_items_[item / heads_], item % heads_, worker);
                        });
    workspace_.pool.run_each(heads_ * static_cast<int>(split_tiles_.size()), [&](int item, int worker) {
      const Tile& tile = *split_tiles_[item / heads_];
      combine(tile, item % heads_, worker,
              [&](int partition) { return shared_softmaxes(tile, item % heads_, partition); });
    });
  }

 private:
  // Neighbouring rows of one sequence, with windows of one size.
  struct Tile {
    int first_row = 0;
    int rows = 0;
    int window = 0;
    int first_block = 0;
    int end_block = 0;
    size_t shared_at = 0;

    int first_partition() const { return first_block / kPartitionBlocks; }
    int partitions() const { return divide_up(end_block, kPartitionBlocks) - first_partition(); }
    int block_of(int partition) const {
      return std::clamp((first_partition() + partition) * kPartitionBlocks, first_block, end_block);
    }
  };

  struct WorkItem {
    static constexpr int kAllPartitions = -1;
    const Tile* tile;
    int partition;  // counted from the tile's first
  };

  KvRange kv_range(int index) const { return kv_range_of(rows_[index], mask_, layout_.shape.window); }

  void make_tiles() {
    tiles_.clear();
    for (int index = 0; index < std::ssize(rows_); ++index) {
      const KvRange range = kv_range(index);
      if (index == 0 || rows_[index].sequence != rows_[index - 1].sequence ||
          tiles_.back().rows == tile_rows_ || tiles_.back().window != range.window) {
        tiles_.push_back(
            {.first_row = index, .window = range.window, .first_block = range.first() / kBlockTokens});
      }
      ++tiles_.back().rows;
      tiles_.back().end_block = range.last / kBlockTokens + 1;
    }
  }

  // A tile that would be a large part of one thread's work is split into a work item for each partition.
  void make_work_items() {
    work_items_.clear();
    split_tiles_.clear();
    const auto cost = [](const Tile& tile) {
      return int64_t{tile.rows} * (tile.end_block - tile.first_block);
    };
    const int64_t total =
        heads_ * std::transform_reduce(tiles_.begin(), tiles_.end(), int64_t{0}, std::plus(), cost);
    size_t shared_floats = 0;
    size_t split_partitions = 0;
    // Later rows have longer contexts, and the longest work items should start first.
    for (auto tile = tiles_.rbegin(); tile != tiles_.rend(); ++tile) {
      const size_t floats = tile->partitions() * heads_ * softmax_floats(*tile);
      const bool is_large = workspace_.pool.size() > 1 && tile->partitions() > 1 &&
                            cost(*tile) * 16 * workspace_.pool.size() > total;
      if (!is_large || shared_floats + floats > kSharedFloats ||
          split_partitions + tile->partitions() > kMaxSplitPartitions) {
        work_items_.push_back({&*tile, WorkItem::kAllPartitions});
        continue;
      }
      tile->shared_at = shared_floats;
      shared_floats += floats;
      split_partitions += tile->partitions();
      split_tiles_.push_back(&*tile);
      for (int partition = 0; partition < tile->partitions(); ++partition)
        work_items_.push_back({&*tile, partition});
    }
  }

  size_t softmax_floats(const Tile& tile) const { return stride_ * tile.rows * queries_per_kv_; }

  float* shared_softmaxes(const Tile& tile, int head, int partition) const {
    return workspace_.shared() + tile.shared_at +
           (head * tile.partitions() + partition) * softmax_floats(tile);
  }

  // A worker's scratch is its total softmaxes, one partition's, the queries, and their positions.
  float* total_softmaxes(int worker) const { return workspace_.scratch<float>(worker); }
  float* partition_softmaxes(int worker) const { return total_softmaxes(worker) + max_queries_ * stride_; }

  float* head_in(const Buffer* buffer, const Tile& tile, int head, int query) const {
    return buffer->floats(tile.first_row + query / queries_per_kv_) + query_head(head, query) * head_dim_;
  }

  int query_head(int head, int query) const { return head * queries_per_kv_ + query % queries_per_kv_; }
  float e4m3_correction() const { return layout_.format == KvFormat::kE4M3 ? kE4M3Correction : 1; }

  AttentionTile gather_queries(const Tile& tile, int head, int worker) const {
    float* queries = partition_softmaxes(worker) + max_queries_ * stride_;
    auto* positions = reinterpret_cast<int*>(queries + max_queries_ * layout_.padded_dim);
    const int count = tile.rows * queries_per_kv_;
    const float scale = op_.scale * std::numbers::log2e_v<float> * e4m3_correction();
    for (int query = 0; query < count; ++query) {
      float* scaled = queries + query * layout_.padded_dim;
      workspace_.kernels.scale(head_in(operands_.inputs[0], tile, head, query), scale, head_dim_, scaled);
      std::fill(scaled + head_dim_, scaled + layout_.padded_dim, 0.0F);
      if (layout_.format == KvFormat::kInt16)
        scaled[layout_.padded_dim / 2] =
            workspace_.kernels.to_int16(scaled, layout_.padded_dim, Bound::kLength, scaled);
      positions[query] = kv_range(tile.first_row + query / queries_per_kv_).last;
    }
    return {
        .head = workspace_.cache.block(layout_.group, 0) + layout_.offset + head * layout_.head_bytes(),
        .scales = workspace_.cache.block(layout_.group, 0) + layout_.scales_offset + head * kBlockScaleBytes,
        .head_bytes = layout_.head_bytes(),
        .block_bytes = workspace_.cache.layout().groups[layout_.group].block_bytes,
        .block_table = rows_[tile.first_row].sequence->block_tables[layout_.group].data(),
        .format = layout_.format,
        .padded_dim = layout_.padded_dim,
        .window = tile.window,
        .first_block = tile.first_block,
        .end_block = tile.end_block,
        .count = count,
        .queries = queries,
        .positions = positions};
  }

  void run_work_item(const WorkItem& work, int head, int worker) const {
    const Tile& tile = *work.tile;
    AttentionTile queries = gather_queries(tile, head, worker);
    if (work.partition != WorkItem::kAllPartitions) {
      queries.first_block = tile.block_of(work.partition);
      queries.end_block = tile.block_of(work.partition + 1);
      workspace_.kernels.paged_attention(queries, queries.first_block, queries.end_block,
                                         shared_softmaxes(tile, head, work.partition));
      return;
    }
    combine(tile, head, worker, [&](int partition) {
      workspace_.kernels.paged_attention(queries, tile.block_of(partition), tile.block_of(partition + 1),
                                         partition_softmaxes(worker));
      return partition_softmaxes(worker);
    });
  }

  template <typename SoftmaxesOfPartition>
  void combine(const Tile& tile, int head, int worker, SoftmaxesOfPartition softmaxes_of_partition) const {
    const int count = tile.rows * queries_per_kv_;
    const int padded_dim = layout_.padded_dim;
    float* totals = total_softmaxes(worker);
    std::fill_n(totals, softmax_floats(tile), 0.0F);
    for (int query = 0; query < count; ++query) {
      float* sums = totals + query * stride_ + padded_dim;
      sums[0] = op_.sinks.empty() ? 0 : 1;
      sums[kMaxLanes] =
          op_.sinks.empty() ? kNoScore : op_.sinks[query_head(head, query)] * std::numbers::log2e_v<float>;
    }
    for (int partition = 0; partition < tile.partitions(); ++partition) {
      const float* parts = softmaxes_of_partition(partition);
      for (int query = 0; query < count; ++query) {
        workspace_.kernels.merge_softmax(parts + query * stride_, padded_dim, totals + query * stride_);
      }
    }
    for (int query = 0; query < count; ++query) {
      const float* total = totals + query * stride_;
      const float sum = std::accumulate(total + padded_dim, total + padded_dim + kMaxLanes, 0.0F);
      workspace_.kernels.scale(total, e4m3_correction() / sum, head_dim_,
                               head_in(operands_.output, tile, head, query));
    }
  }

  op::Attention op_;
  std::optional<AttentionMask> mask_;
  Operands operands_;
  Workspace& workspace_;
  const KvLayerLayout& layout_;
  int heads_;
  int head_dim_;
  int queries_per_kv_;  // the size of a GQA group
  int tile_rows_;
  size_t max_queries_;
  size_t stride_;  // floats in a softmax
  std::span<const Row> rows_;
  std::vector<Tile> tiles_;
  std::vector<WorkItem> work_items_;
  std::vector<const Tile*> split_tiles_;
};

}  // namespace

std::unique_ptr<Stage> attention_stage(const op::Attention& op, std::optional<AttentionMask> mask, int width,
                                       const Operands& operands, Workspace& workspace, int max_rows) {
  return std::make_unique<AttentionStage>(op, mask, width, operands, workspace, max_rows);
}

}  // namespace sluice::cpu
