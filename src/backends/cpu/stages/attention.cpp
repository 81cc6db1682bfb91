#include "backends/cpu/stages/attention.h"

#include <numbers>
#include <numeric>

#include "backends/cpu/stages/kv_entries.h"
#include "backends/cpu/stages/kv_range.h"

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

// A latent cache has a single head, so its work is divided more finely: by shorter partitions, and by giving
// each thread only some of the query heads. More queries in a tile spread the cost of gathering a block.
constexpr int kGatheredPartitionBlocks = 16;
constexpr int kGatheredGroupSize = 32;
constexpr int kGatheredTileQueries = 96;
constexpr size_t kGatheredSplitPartitions = 256;

constexpr float kLog2E = std::numbers::log2e_v<float>;

// The query heads that are run together. They share a KV head.
int group_size(const KvLayerLayout& layer, int query_heads) {
  const int queries_per_kv = query_heads / layer.shape.heads;
  int size = layer.is_gathered ? std::min(queries_per_kv, kGatheredGroupSize) : queries_per_kv;
  while (queries_per_kv % size != 0) --size;
  return size;
}

class AttentionStage final : public Stage {
 public:
  AttentionStage(const Node& node, Operands operands, Workspace& workspace, int max_rows)
      : keys_(node, operands, workspace.cache),
        op_(keys_.attention()),
        operands_(std::move(operands)),
        workspace_(workspace),
        layout_(workspace.cache.kv_layout(op_.cache)),
        query_heads_(node.width / layout_.shape.value_dim),
        group_size_(group_size(layout_, query_heads_)),
        groups_(query_heads_ / group_size_),
        partition_blocks_(layout_.is_gathered ? kGatheredPartitionBlocks : kPartitionBlocks),
        tile_rows_(
            keys_.is_by_position()
                ? std::max(1, (layout_.is_gathered ? kGatheredTileQueries : kTileQueries) / group_size_)
                : 1),
        max_queries_(padded_length(tile_rows_ * group_size_)),
        stride_(layout_.padded_value_dim + kSoftmaxExtra),
        shared_floats_(std::max(
            kSharedFloats, layout_.is_gathered ? kGatheredSplitPartitions * query_heads_ * stride_ : 0)) {
    if (const auto* masked = std::get_if<op::MaskedAttention>(&node.op))
      position_bias_ = masked->position_bias;
    for (float& bias : position_bias_) bias *= kLog2E;
    workspace.need_scratch(entries_at() +
                           (layout_.is_gathered ? entries_bytes() + gathered_block_bytes(layout_) : 0));
    workspace.need_shared(shared_floats_ * sizeof(float));
    tiles_.reserve(max_rows);
    work_items_.reserve(max_rows + kMaxSplitPartitions);
    split_tiles_.reserve(max_rows);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    rows_ = rows;
    make_tiles();
    make_work_items();
    // A thread that goes on to the next head finds its first blocks prefetched.
    workspace_.pool.run(groups_ * static_cast<int>(work_items_.size()), {.most = groups_},
                        [&](int first, int end, int worker) {
                          for (int item = first; item < end; ++item)
                            run_work_item(work_items_[item / groups_], item % groups_, worker);
                        });
    workspace_.pool.run_each(groups_ * static_cast<int>(split_tiles_.size()), [&](int item, int worker) {
      const Tile& tile = *split_tiles_[item / groups_];
      combine(tile, item % groups_, worker,
              [&](int partition) { return shared_softmaxes(tile, item % groups_, partition); });
    });
  }

 private:
  // Neighbouring rows of one sequence.
  struct Tile {
    int first_row = 0;
    int rows = 0;
    KvRange keys;
    int partition_blocks = 0;
    size_t shared_at = 0;

    int first_block() const { return keys.first / kBlockTokens; }
    int end_block() const { return keys.last / kBlockTokens + 1; }
    int first_partition() const { return first_block() / partition_blocks; }
    int partitions() const { return divide_up(end_block(), partition_blocks) - first_partition(); }
    int block_of(int partition) const {
      return std::clamp((first_partition() + partition) * partition_blocks, first_block(), end_block());
    }
  };

  struct WorkItem {
    static constexpr int kAllPartitions = -1;
    const Tile* tile;
    int partition;  // counted from the tile's first
  };

  KvRange kv_range(int index) const { return keys_.range(rows_[index], index); }

  void make_tiles() {
    tiles_.clear();
    for (int index = 0; index < std::ssize(rows_); ++index) {
      const KvRange range = kv_range(index);
      if (index == 0 || rows_[index].sequence != rows_[index - 1].sequence ||
          tiles_.back().rows == tile_rows_ || range.first > tiles_.back().keys.last) {
        tiles_.push_back({.first_row = index, .keys = range, .partition_blocks = partition_blocks_});
      }
      ++tiles_.back().rows;
      tiles_.back().keys.last = range.last;
    }
  }

  // A tile that would be a large part of one thread's work is split into a work item for each partition.
  void make_work_items() {
    work_items_.clear();
    split_tiles_.clear();
    const auto cost = [](const Tile& tile) {
      return int64_t{tile.rows} * (tile.end_block() - tile.first_block());
    };
    const int64_t total =
        groups_ * std::transform_reduce(tiles_.begin(), tiles_.end(), int64_t{0}, std::plus(), cost);
    size_t shared_floats = 0;
    size_t split_partitions = 0;
    // Later rows have longer contexts, and the longest work items should start first.
    for (auto tile = tiles_.rbegin(); tile != tiles_.rend(); ++tile) {
      const size_t floats = tile->partitions() * groups_ * softmax_floats(*tile);
      const bool is_large = workspace_.pool.size() > 1 && tile->partitions() > 1 &&
                            cost(*tile) * 16 * workspace_.pool.size() > total;
      if (!is_large || shared_floats + floats > shared_floats_ ||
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

  size_t softmax_floats(const Tile& tile) const { return stride_ * tile.rows * group_size_; }

  float* shared_softmaxes(const Tile& tile, int group, int partition) const {
    return workspace_.shared() + tile.shared_at +
           (group * tile.partitions() + partition) * softmax_floats(tile);
  }

  // A worker's scratch is its total softmaxes, one partition's, the queries, four numbers for each of those,
  // and for a gathered cache a partition's entries and one block.
  float* total_softmaxes(int worker) const { return workspace_.scratch<float>(worker); }
  float* partition_softmaxes(int worker) const { return total_softmaxes(worker) + max_queries_ * stride_; }
  size_t entries_at() const { return max_queries_ * (2 * stride_ + layout_.padded_dim + 4) * sizeof(float); }
  size_t entries_bytes() const { return sizeof(uint8_t*) * partition_blocks_ * kBlockTokens; }

  int row_of(const Tile& tile, int query) const { return tile.first_row + query / group_size_; }
  int query_head(int group, int query) const { return group * group_size_ + query % group_size_; }
  int kv_head(int group) const { return group / (groups_ / layout_.shape.heads); }

  AttentionTile gather_queries(const Tile& tile, int group, int worker) const {
    float* queries = partition_softmaxes(worker) + max_queries_ * stride_;
    auto* firsts = reinterpret_cast<int*>(queries + max_queries_ * layout_.padded_dim);
    int* lasts = firsts + max_queries_;
    int* positions = lasts + max_queries_;
    int* bias_rows = positions + max_queries_;
    const int count = tile.rows * group_size_;
    const int bias_length = static_cast<int>(position_bias_.size()) / query_heads_;
    KvRange range;
    for (int query = 0; query < count; ++query) {
      const int row = row_of(tile, query);
      const int head = query_head(group, query);
      prepare_query(workspace_.kernels, layout_,
                    operands_.inputs[0]->floats(row) + head * layout_.shape.head_dim, op_.scale * kLog2E,
                    queries + query * layout_.padded_dim);
      if (query % group_size_ == 0) range = kv_range(row);
      firsts[query] = range.first;
      lasts[query] = range.last;
      positions[query] = rows_[row].position;
      bias_rows[query] = head * bias_length + bias_length / 2;
    }
    const uint8_t* first_block = workspace_.cache.block(layout_.group, 0);
    return {.head = first_block + layout_.offset + kv_head(group) * layout_.head_bytes(),
            .scales = first_block + layout_.scales_offset + kv_head(group) * kBlockScaleBytes,
            .head_bytes = layout_.head_bytes(),
            .block_bytes = workspace_.cache.layout().groups[layout_.group].block_bytes,
            .block_table = rows_[tile.first_row].sequence->block_tables[layout_.group].data(),
            .format = layout_.format,
            .padded_dim = layout_.padded_dim,
            .padded_value_dim = layout_.padded_value_dim,
            .first_block = tile.first_block(),
            .end_block = tile.end_block(),
            .count = count,
            .queries = queries,
            .firsts = firsts,
            .lasts = lasts,
            .soft_cap = op_.soft_cap * kLog2E,
            .position_bias = position_bias_.empty() ? nullptr : position_bias_.data(),
            .bias_rows = bias_rows,
            .positions = positions,
            .bias_distance = bias_length / 2};
  }

  void run_partition(const Tile& tile, int partition, int group, int worker, AttentionTile& queries,
                     float* softmaxes) const {
    const int first = tile.block_of(partition);
    const int end = tile.block_of(partition + 1);
    if (layout_.is_gathered) {
      uint8_t* scratch = workspace_.scratch<uint8_t>(worker) + entries_at();
      const std::span entries(reinterpret_cast<const uint8_t**>(scratch), (end - first) * kBlockTokens);
      keys_.list_entries(rows_[tile.first_row], tile.first_row, kv_head(group), tile.keys,
                         first * kBlockTokens, entries);
      queries.gathered = gathered_entries(layout_, entries.data(), scratch + entries_bytes());
    }
    workspace_.kernels.paged_attention(queries, first, end, softmaxes);
  }

  void run_work_item(const WorkItem& work, int group, int worker) const {
    const Tile& tile = *work.tile;
    AttentionTile queries = gather_queries(tile, group, worker);
    if (work.partition != WorkItem::kAllPartitions) {
      queries.first_block = tile.block_of(work.partition);
      queries.end_block = tile.block_of(work.partition + 1);
      return run_partition(tile, work.partition, group, worker, queries,
                           shared_softmaxes(tile, group, work.partition));
    }
    combine(tile, group, worker, [&](int partition) {
      run_partition(tile, partition, group, worker, queries, partition_softmaxes(worker));
      return partition_softmaxes(worker);
    });
  }

  template <typename SoftmaxesOfPartition>
  void combine(const Tile& tile, int group, int worker, SoftmaxesOfPartition softmaxes_of_partition) const {
    const int count = tile.rows * group_size_;
    const int padded_dim = layout_.padded_value_dim;
    float* totals = total_softmaxes(worker);
    std::fill_n(totals, softmax_floats(tile), 0.0F);
    for (int query = 0; query < count; ++query) {
      float* sums = totals + query * stride_ + padded_dim;
      sums[0] = op_.sinks.empty() ? 0 : 1;
      sums[kMaxLanes] = op_.sinks.empty() ? kNoScore : op_.sinks[query_head(group, query)] * kLog2E;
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
      workspace_.kernels.scale(
          total, e4m3_correction(layout_) / sum, layout_.shape.value_dim,
          operands_.output->floats(row_of(tile, query)) + query_head(group, query) * layout_.shape.value_dim);
    }
  }

  KeySelection keys_;
  const op::Attention& op_;
  std::vector<float> position_bias_;
  Operands operands_;
  Workspace& workspace_;
  const KvLayerLayout& layout_;
  int query_heads_;
  int group_size_;
  int groups_;
  int partition_blocks_;
  int tile_rows_;
  size_t max_queries_;
  size_t stride_;  // floats in a softmax
  size_t shared_floats_;
  std::span<const Row> rows_;
  std::vector<Tile> tiles_;
  std::vector<WorkItem> work_items_;
  std::vector<const Tile*> split_tiles_;
};

}  // namespace

std::unique_ptr<Stage> attention_stage(const Node& node, const Operands& operands, Workspace& workspace,
                                       int max_rows) {
  return std::make_unique<AttentionStage>(node, operands, workspace, max_rows);
}

}  // namespace sluice::cpu
