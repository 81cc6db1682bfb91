#include "backends/cpu/stages/attention.h"

#include <bit>
#include <numbers>
#include <numeric>

#include "backends/cpu/stages/kv_entries.h"
#include "backends/cpu/stages/kv_range.h"

namespace sluice::cpu {
namespace {

// Split-KV, as in flash-decoding: a query takes a softmax over each partition, and merges them in order.
// Partitions are fixed, so the bits are the same whether they run on one thread or on many. They are short in
// a sliding window and at a sequence's start, where there would be too few, and longer beyond, to save
// merging.
constexpr int kShortPartitionBlocks = 8;
constexpr int kLongPartitionBlocks = 32;
constexpr int kLongestShortWindow = 4096;
// Queries that are run over a KV block while it is in L1.
constexpr int kTileQueries = 48;
// Room for the softmaxes of partitions that run on threads of their own. When it is full, they are merged.
constexpr size_t kSharedFloats = size_t{4} << 20;
// For each thread, so that all end at about the same time.
constexpr int kWorkItemsWanted = 8;

// A latent cache has a single head, so its work is divided more finely: by giving each thread only some of
// the query heads. More queries in a tile spread the cost of gathering a block.
constexpr int kGatheredPartitionBlocks = 16;
constexpr int kGatheredGroupSize = 32;
constexpr int kGatheredTileQueries = 96;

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
        tile_rows_(
            keys_.is_by_position()
                ? std::max(1, (layout_.is_gathered ? kGatheredTileQueries : kTileQueries) / group_size_)
                : 1),
        max_queries_(padded_length(tile_rows_ * group_size_)),
        stride_(layout_.padded_value_dim + kSoftmaxExtra),
        carry_floats_(groups_ * max_queries_ * stride_),
        shared_floats_(
            std::max(kSharedFloats,
                     carry_floats_ * (2 + divide_up(kWorkItemsWanted * workspace.pool.size(), groups_)))) {
    if (const auto* masked = std::get_if<op::MaskedAttention>(&node.op))
      position_bias_ = masked->position_bias;
    for (float& bias : position_bias_) bias *= kLog2E;
    workspace.need_scratch(entries_at() +
                           (layout_.is_gathered ? entries_bytes() + gathered_block_bytes(layout_) : 0));
    workspace.need_shared(shared_floats_ * sizeof(float));
    tiles_.reserve(max_rows);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    rows_ = rows;
    work_items_.clear();
    merges_.clear();
    shared_end_ = 2 * carry_floats_;
    // A short prompt gets tiles of fewer rows. That reads its keys more often, so splitting them comes first.
    const int threads = workspace_.pool.size();
    int height = tile_rows_;
    make_tiles(height);
    while (threads > 1 && height > 1 && tiles_.size() < rows.size() && !has_partitions(2 * threads))
      make_tiles(height /= 2);

    const int64_t total =
        groups_ * std::transform_reduce(tiles_.begin(), tiles_.end(), int64_t{0}, std::plus(),
                                        [](const Tile& tile) { return tile.cost(); });
    for (const Tile& tile : tiles_) {
      if (threads > 1 && partition_end(tile, tile.first_block()) < tile.end_block() &&
          tile.cost() * kWorkItemsWanted * threads > total) {
        add_partitions(tile);
      } else {
        work_items_.push_back({&tile, tile.first_block(), tile.end_block(), nullptr});
      }
    }
    run_work_items();
  }

 private:
  // Neighbouring rows of one sequence.
  struct Tile {
    int first_row = 0;
    int rows = 0;
    KvRange keys;

    int first_block() const { return keys.first / kBlockTokens; }
    int end_block() const { return keys.last / kBlockTokens + 1; }
    int64_t cost() const { return int64_t{rows} * (end_block() - first_block()); }
  };

  // For every group: either a whole tile, or one partition, whose softmaxes go to [group][query].
  struct WorkItem {
    const Tile* tile;
    int first_block;
    int end_block;
    float* softmaxes;
  };

  // Consecutive partitions of a tile. If they are not all, a total is carried from one merge to the next.
  struct Merge {
    const Tile* tile;
    const float* softmaxes;
    int partitions;
    const float* carry_in;
    float* carry_out;
    int end_query;  // counted over all groups and merges
  };

  KvRange kv_range(int index) const { return keys_.range(rows_[index], index); }

  int partition_end(const Tile& tile, int block) const {
    const int window = layout_.shape.window;
    const int blocks = layout_.is_gathered ? kGatheredPartitionBlocks
                       : window > 0 && window <= kLongestShortWindow
                           ? kShortPartitionBlocks
                           : std::clamp<int>(std::bit_floor<unsigned>(block / 8), kShortPartitionBlocks,
                                             kLongPartitionBlocks);
    return std::min((block / blocks + 1) * blocks, tile.end_block());
  }

  void make_tiles(int height) {
    tiles_.clear();
    for (int index = 0; index < std::ssize(rows_); ++index) {
      const KvRange range = kv_range(index);
      if (index == 0 || rows_[index].sequence != rows_[index - 1].sequence || tiles_.back().rows == height ||
          range.first > tiles_.back().keys.last) {
        tiles_.push_back({.first_row = index, .keys = range});
      }
      ++tiles_.back().rows;
      tiles_.back().keys.last = range.last;
    }
  }

  // At least `wanted`, over all tiles and groups.
  bool has_partitions(int wanted) const {
    for (const Tile& tile : tiles_) {
      for (int block = tile.first_block(); block < tile.end_block(); block = partition_end(tile, block)) {
        wanted -= groups_;
        if (wanted <= 0) return true;
      }
    }
    return false;
  }

  // Whenever the shared memory is full, it runs what has been added so far.
  void add_partitions(const Tile& tile) {
    const size_t floats = groups_ * softmax_floats(tile);
    const float* carry = nullptr;
    for (int block = tile.first_block(); block < tile.end_block();) {
      if (shared_end_ + floats > shared_floats_) run_work_items();
      Merge merge{&tile,   workspace_.shared() + shared_end_,          0, carry,
                  nullptr, merged_queries() + tile.rows * query_heads_};
      for (; block < tile.end_block() && shared_end_ + floats <= shared_floats_; shared_end_ += floats) {
        work_items_.push_back({&tile, block, partition_end(tile, block), workspace_.shared() + shared_end_});
        block = work_items_.back().end_block;
        ++merge.partitions;
      }
      // One job may read one tile's total and write another's, so they take turns between two places.
      if (block < tile.end_block()) {
        uses_second_carry_ = !uses_second_carry_;
        carry = merge.carry_out = workspace_.shared() + (uses_second_carry_ ? carry_floats_ : 0);
      }
      merges_.push_back(merge);
    }
  }

  int merged_queries() const { return merges_.empty() ? 0 : merges_.back().end_query; }

  void run_work_items() {
    // A thread that goes on to the next head finds its first blocks prefetched.
    workspace_.pool.run(groups_ * static_cast<int>(work_items_.size()), {.most = 1},
                        [&](int first, int end, int worker) {
                          for (int item = first; item < end; ++item)
                            run_work_item(work_items_[item / groups_], item % groups_, worker);
                        });
    const size_t bytes = (shared_end_ - 2 * carry_floats_) * sizeof(float);
    const int least = divide_up(merged_queries(), useful_items(bytes, workspace_.pool.size()));
    workspace_.pool.run(merged_queries(), {.least = least}, [&](int first, int end, int worker) {
      for (int item = first; item < end; ++item) {
        const Merge& merge = *std::ranges::upper_bound(merges_, item, {}, &Merge::end_query);
        merge_query(merge, item - merge.end_query + merge.tile->rows * query_heads_, worker);
      }
    });
    work_items_.clear();
    merges_.clear();
    shared_end_ = 2 * carry_floats_;
  }

  size_t softmax_floats(const Tile& tile) const { return stride_ * tile.rows * group_size_; }

  // A worker's scratch is its total softmaxes, one partition's, the queries, four numbers for each of those,
  // and for a gathered cache a partition's entries and one block.
  float* total_softmaxes(int worker) const { return workspace_.scratch<float>(worker); }
  float* partition_softmaxes(int worker) const { return total_softmaxes(worker) + max_queries_ * stride_; }
  size_t entries_at() const { return max_queries_ * (2 * stride_ + layout_.padded_dim + 4) * sizeof(float); }
  size_t entries_bytes() const { return sizeof(uint8_t*) * kGatheredPartitionBlocks * kBlockTokens; }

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

  void run_partition(const Tile& tile, int first, int group, int worker, AttentionTile& queries,
                     float* softmaxes) const {
    const int end = partition_end(tile, first);
    workspace_.pool.count_bytes((end - first) * layout_.head_bytes());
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
    queries.first_block = work.first_block;
    queries.end_block = work.end_block;
    if (work.softmaxes != nullptr)
      return run_partition(tile, work.first_block, group, worker, queries,
                           work.softmaxes + group * softmax_floats(tile));

    float* totals = total_softmaxes(worker);
    float* parts = partition_softmaxes(worker);
    for (int query = 0; query < queries.count; ++query) start_total(group, query, totals + query * stride_);
    for (int block = work.first_block; block < work.end_block; block = partition_end(tile, block)) {
      run_partition(tile, block, group, worker, queries, parts);
      for (size_t at = 0; at < softmax_floats(tile); at += stride_)
        workspace_.kernels.merge_softmax(parts + at, layout_.padded_value_dim, totals + at);
    }
    for (int query = 0; query < queries.count; ++query)
      write_output(tile, group, query, totals + query * stride_);
  }

  // `index` counts the tile's queries, group after group.
  void merge_query(const Merge& merge, int index, int worker) const {
    const Tile& tile = *merge.tile;
    const int group = index / (tile.rows * group_size_);
    const int query = index % (tile.rows * group_size_);
    const size_t at = index * stride_;
    float* total = total_softmaxes(worker);
    if (merge.carry_in == nullptr) {
      start_total(group, query, total);
    } else {
      std::copy_n(merge.carry_in + at, stride_, total);
    }
    for (size_t partition = 0; partition < static_cast<size_t>(merge.partitions); ++partition) {
      workspace_.kernels.merge_softmax(merge.softmaxes + partition * groups_ * softmax_floats(tile) + at,
                                       layout_.padded_value_dim, total);
    }
    if (merge.carry_out == nullptr) return write_output(tile, group, query, total);
    std::copy_n(total, stride_, merge.carry_out + at);
  }

  void start_total(int group, int query, float* total) const {
    std::fill_n(total, stride_, 0.0F);
    float* sums = total + layout_.padded_value_dim;
    sums[0] = op_.sinks.empty() ? 0 : 1;
    sums[kMaxLanes] = op_.sinks.empty() ? kNoScore : op_.sinks[query_head(group, query)] * kLog2E;
  }

  void write_output(const Tile& tile, int group, int query, const float* total) const {
    const float* sums = total + layout_.padded_value_dim;
    const float sum = std::accumulate(sums, sums + kMaxLanes, 0.0F);
    workspace_.kernels.scale(
        total, e4m3_correction(layout_) / sum, layout_.shape.value_dim,
        operands_.output->floats(row_of(tile, query)) + query_head(group, query) * layout_.shape.value_dim);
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
  int tile_rows_;
  size_t max_queries_;
  size_t stride_;        // floats in a softmax
  size_t carry_floats_;  // the shared memory starts with two carried totals of this size
  size_t shared_floats_;
  size_t shared_end_ = 0;
  bool uses_second_carry_ = false;
  std::span<const Row> rows_;
  std::vector<Tile> tiles_;
  std::vector<WorkItem> work_items_;
  std::vector<Merge> merges_;
};

}  // namespace

std::unique_ptr<Stage> attention_stage(const Node& node, const Operands& operands, Workspace& workspace,
                                       int max_rows) {
  return std::make_unique<AttentionStage>(node, operands, workspace, max_rows);
}

}  // namespace sluice::cpu
