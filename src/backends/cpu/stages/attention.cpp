#include "backends/cpu/stages/attention.h"

#include <numbers>
#include <numeric>

namespace sluice::cpu {
namespace {

// Every query takes its softmax over each span of this many pages apart, and merges them in order. Whether
// the spans run on one thread or on many then makes no difference to the bits.
constexpr int kSpanPages = 32;
// Queries that meet a page while it is in the nearest cache.
constexpr int kTileQueries = 48;
// Room for the softmaxes of spans that run on threads of their own.
constexpr size_t kSharedFloats = size_t{4} << 20;
constexpr size_t kMaxSplitSpans = 1024;

using AttentionMask = op::MaskedAttention::AttentionMask;

// The positions that a row sees: `window` of them up to `last`, or with no window all up to there.
struct View {
  int last = 0;
  int window = 0;

  int first() const { return window == 0 ? 0 : std::max(0, last + 1 - window); }
};

View view_of(const Row& row, std::optional<AttentionMask> sight, int window) {
  const View causal{row.position, window};
  const std::span<const InputEmbeds> given = row.sequence->inputs_embeds;
  if (!sight || given.empty()) return causal;
  const auto between = [](int first, int last) { return View{last, first == 0 ? 0 : last + 1 - first}; };
  if (sight == AttentionMask::kFirstSpan) return between(given.front().position, given.front().end() - 1);
  if (sight == AttentionMask::kAfterFirstSpan)
    return between(std::max(causal.first(), given.front().end()), row.position);
  const InputEmbeds* span = embeds_at(given, row.position);
  return span == nullptr ? causal : between(causal.first(), span->end() - 1);
}

class AttentionStage final : public Stage {
 public:
  AttentionStage(const op::Attention& op, std::optional<AttentionMask> sight, int width, Operands operands,
                 Workspace& workspace, int max_rows)
      : op_(op),
        sight_(sight),
        operands_(std::move(operands)),
        workspace_(workspace),
        place_(workspace.cache.kv_place(op.cache)),
        heads_(place_.shape.heads),
        head_dim_(place_.shape.head_dim),
        group_size_(width / (heads_ * head_dim_)),
        tile_rows_(std::max(1, kTileQueries / group_size_)),
        max_queries_(padded_length(tile_rows_ * group_size_)),
        stride_(place_.padded_dim + kSoftmaxExtra) {
    workspace.need_scratch(max_queries_ * (2 * stride_ + place_.padded_dim + 1) * sizeof(float));
    workspace.need_shared(kSharedFloats * sizeof(float));
    tiles_.reserve(max_rows);
    pieces_.reserve(max_rows + kMaxSplitSpans);
    split_tiles_.reserve(max_rows);
  }

  void run(const StepInput&, std::span<const Row> rows) override {
    rows_ = rows;
    cut_tiles();
    cut_pieces();
    // A thread that goes on to the next head finds its first pages fetched.
    workspace_.pool.run(heads_ * static_cast<int>(pieces_.size()), {.most = heads_},
                        [&](int first, int end, int worker) {
                          for (int item = first; item < end; ++item)
                            run_piece(pieces_[item / heads_], item % heads_, worker);
                        });
    workspace_.pool.run_each(heads_ * static_cast<int>(split_tiles_.size()), [&](int item, int worker) {
      const Tile& tile = *split_tiles_[item / heads_];
      combine(tile, item % heads_, worker,
              [&](int span) { return shared_softmaxes(tile, item % heads_, span); });
    });
  }

 private:
  // Neighbouring rows of one sequence, with windows of one size.
  struct Tile {
    int first_row = 0;
    int rows = 0;
    int window = 0;
    int first_page = 0;
    int end_page = 0;
    size_t shared_at = 0;

    int first_span() const { return first_page / kSpanPages; }
    int spans() const { return divide_up(end_page, kSpanPages) - first_span(); }
    int page_of(int span) const {
      return std::clamp((first_span() + span) * kSpanPages, first_page, end_page);
    }
  };

  struct Piece {
    static constexpr int kAllSpans = -1;
    const Tile* tile;
    int span;  // counted from the tile's first
  };

  View view(int index) const { return view_of(rows_[index], sight_, place_.shape.window); }

  void cut_tiles() {
    tiles_.clear();
    for (int index = 0; index < std::ssize(rows_); ++index) {
      const View seen = view(index);
      if (index == 0 || rows_[index].sequence != rows_[index - 1].sequence ||
          tiles_.back().rows == tile_rows_ || tiles_.back().window != seen.window) {
        tiles_.push_back(
            {.first_row = index, .window = seen.window, .first_page = seen.first() / kBlockTokens});
      }
      ++tiles_.back().rows;
      tiles_.back().end_page = seen.last / kBlockTokens + 1;
    }
  }

  // A tile that alone would be a large part of one thread's share has its spans run apart.
  void cut_pieces() {
    pieces_.clear();
    split_tiles_.clear();
    const auto cost = [](const Tile& tile) { return int64_t{tile.rows} * (tile.end_page - tile.first_page); };
    const int64_t total =
        heads_ * std::transform_reduce(tiles_.begin(), tiles_.end(), int64_t{0}, std::plus(), cost);
    size_t shared_floats = 0;
    size_t split_spans = 0;
    // Later rows see more, and the longest pieces should start first.
    for (auto tile = tiles_.rbegin(); tile != tiles_.rend(); ++tile) {
      const size_t floats = tile->spans() * heads_ * softmax_floats(*tile);
      const bool is_large = workspace_.pool.size() > 1 && tile->spans() > 1 &&
                            cost(*tile) * 16 * workspace_.pool.size() > total;
      if (!is_large || shared_floats + floats > kSharedFloats ||
          split_spans + tile->spans() > kMaxSplitSpans) {
        pieces_.push_back({&*tile, Piece::kAllSpans});
        continue;
      }
      tile->shared_at = shared_floats;
      shared_floats += floats;
      split_spans += tile->spans();
      split_tiles_.push_back(&*tile);
      for (int span = 0; span < tile->spans(); ++span) pieces_.push_back({&*tile, span});
    }
  }

  size_t softmax_floats(const Tile& tile) const { return stride_ * tile.rows * group_size_; }

  float* shared_softmaxes(const Tile& tile, int head, int span) const {
    return workspace_.shared() + tile.shared_at + (head * tile.spans() + span) * softmax_floats(tile);
  }

  // A worker's scratch is its total softmaxes, one span's, the queries, and their positions.
  float* total_softmaxes(int worker) const { return workspace_.scratch<float>(worker); }
  float* span_softmaxes(int worker) const { return total_softmaxes(worker) + max_queries_ * stride_; }

  float* head_in(const Buffer* buffer, const Tile& tile, int head, int query) const {
    return buffer->floats(tile.first_row + query / group_size_) + query_head(head, query) * head_dim_;
  }

  int query_head(int head, int query) const { return head * group_size_ + query % group_size_; }
  float shortfall() const { return place_.format == KvFormat::kE4M3 ? kE4M3Shortfall : 1; }

  AttentionTile gather_queries(const Tile& tile, int head, int worker) const {
    float* queries = span_softmaxes(worker) + max_queries_ * stride_;
    auto* positions = reinterpret_cast<int*>(queries + max_queries_ * place_.padded_dim);
    const int count = tile.rows * group_size_;
    const float scale = op_.scale * std::numbers::log2e_v<float> * shortfall();
    for (int query = 0; query < count; ++query) {
      float* scaled = queries + query * place_.padded_dim;
      workspace_.kernels.scale(head_in(operands_.inputs[0], tile, head, query), scale, head_dim_, scaled);
      std::fill(scaled + head_dim_, scaled + place_.padded_dim, 0.0F);
      if (place_.format == KvFormat::kInt16)
        scaled[place_.padded_dim / 2] =
            workspace_.kernels.to_int16(scaled, place_.padded_dim, Bound::kLength, scaled);
      positions[query] = view(tile.first_row + query / group_size_).last;
    }
    return {.head = workspace_.cache.page(place_.group, 0) + place_.offset + head * place_.head_bytes(),
            .scales = workspace_.cache.page(place_.group, 0) + place_.scales_offset + head * kPageScaleBytes,
            .head_bytes = place_.head_bytes(),
            .block_bytes = workspace_.cache.layout().groups[place_.group].block_bytes,
            .pages = rows_[tile.first_row].sequence->block_tables[place_.group].data(),
            .format = place_.format,
            .padded_dim = place_.padded_dim,
            .window = tile.window,
            .first_page = tile.first_page,
            .end_page = tile.end_page,
            .count = count,
            .queries = queries,
            .positions = positions};
  }

  void run_piece(const Piece& piece, int head, int worker) const {
    const Tile& tile = *piece.tile;
    AttentionTile queries = gather_queries(tile, head, worker);
    if (piece.span != Piece::kAllSpans) {
      queries.first_page = tile.page_of(piece.span);
      queries.end_page = tile.page_of(piece.span + 1);
      workspace_.kernels.attend(queries, queries.first_page, queries.end_page,
                                shared_softmaxes(tile, head, piece.span));
      return;
    }
    combine(tile, head, worker, [&](int span) {
      workspace_.kernels.attend(queries, tile.page_of(span), tile.page_of(span + 1), span_softmaxes(worker));
      return span_softmaxes(worker);
    });
  }

  template <typename SoftmaxesOfSpan>
  void combine(const Tile& tile, int head, int worker, SoftmaxesOfSpan softmaxes_of_span) const {
    const int count = tile.rows * group_size_;
    const int padded_dim = place_.padded_dim;
    float* totals = total_softmaxes(worker);
    std::fill_n(totals, softmax_floats(tile), 0.0F);
    for (int query = 0; query < count; ++query) {
      float* sums = totals + query * stride_ + padded_dim;
      sums[0] = op_.sinks.empty() ? 0 : 1;
      sums[kMaxLanes] =
          op_.sinks.empty() ? kNoScore : op_.sinks[query_head(head, query)] * std::numbers::log2e_v<float>;
    }
    for (int span = 0; span < tile.spans(); ++span) {
      const float* parts = softmaxes_of_span(span);
      for (int query = 0; query < count; ++query) {
        workspace_.kernels.merge_softmax(parts + query * stride_, padded_dim, totals + query * stride_);
      }
    }
    for (int query = 0; query < count; ++query) {
      const float* total = totals + query * stride_;
      const float sum = std::accumulate(total + padded_dim, total + padded_dim + kMaxLanes, 0.0F);
      workspace_.kernels.scale(total, shortfall() / sum, head_dim_,
                               head_in(operands_.output, tile, head, query));
    }
  }

  op::Attention op_;
  std::optional<AttentionMask> sight_;
  Operands operands_;
  Workspace& workspace_;
  const KvPlace& place_;
  int heads_;
  int head_dim_;
  int group_size_;  // query heads to a KV head
  int tile_rows_;
  size_t max_queries_;
  size_t stride_;  // floats in a softmax
  std::span<const Row> rows_;
  std::vector<Tile> tiles_;
  std::vector<Piece> pieces_;
  std::vector<const Tile*> split_tiles_;
};

}  // namespace

std::unique_ptr<Stage> attention_stage(const op::Attention& op, std::optional<AttentionMask> sight, int width,
                                       const Operands& operands, Workspace& workspace, int max_rows) {
  return std::make_unique<AttentionStage>(op, sight, width, operands, workspace, max_rows);
}

}  // namespace sluice::cpu
