#include "backends/cpu/stages/kv_range.h"

#include "backends/cpu/stages/kv_entries.h"

namespace sluice::cpu {
namespace {

using AttentionMask = op::MaskedAttention::AttentionMask;

const op::Attention& attention_of(const Op& op) {
  if (const auto* masked = std::get_if<op::MaskedAttention>(&op)) return masked->attention;
  if (const auto* sparse = std::get_if<op::SparseAttention>(&op)) return sparse->attention;
  return std::get<op::Attention>(op);
}

int window_start(const KvCache& cache, int position) {
  if (cache.window == 0) return 0;
  return cache.chunked ? position - position % cache.window : std::max(0, position + 1 - cache.window);
}

}  // namespace

KeySelection::KeySelection(const Node& node, const Operands& operands, const CacheStore& cache)
    : attention_(attention_of(node.op)), cache_(cache), layer_(cache.kv_layout(attention_.cache)) {
  if (const auto* masked = std::get_if<op::MaskedAttention>(&node.op)) {
    mask_ = masked->mask;
    radius_ = masked->radius;
  } else if (const auto* sparse = std::get_if<op::SparseAttention>(&node.op)) {
    is_sparse_ = true;
    block_size_ = sparse->block_size;
    if (sparse->window_cache) window_layer_ = &cache.kv_layout(*sparse->window_cache);
    if (node.inputs.size() > 1) {
      indices_ = operands.inputs[1];
      index_count_ = node.inputs[1].width;
    }
  }
}

KeySelection::SparseCounts KeySelection::sparse_counts(const Row& row, int index) const {
  const int window = window_layer_ == nullptr ? 0 : std::min(window_layer_->shape.window, row.position + 1);
  const int readable = readable_entries(layer_.shape, row);
  if (indices_ == nullptr) return {window, 0, readable};
  const float* indices = indices_->floats(index);
  const auto blocks =
      std::partition_point(indices, indices + index_count_, [](float i) { return i >= 0; }) - indices;
  return {window, static_cast<int>(blocks) * block_size_, readable % block_size_};
}

KvRange KeySelection::range(const Row& row, int index) const {
  if (is_sparse_) {
    const auto [window, chosen, rest] = sparse_counts(row, index);
    return {0, window + chosen + rest - 1};
  }
  const KvRange causal{window_start(layer_.shape, row.position), row.position};
  const std::span<const InputEmbeds> embeds = row.sequence->inputs_embeds;
  if (!mask_ || (embeds.empty() && mask_ != AttentionMask::kBidirectional)) return causal;
  if (mask_ == AttentionMask::kCrossAttention) return {embeds.front().position, embeds.front().end() - 1};
  if (mask_ == AttentionMask::kDecoderSelfAttention)
    return {std::max(causal.first, embeds.front().end()), row.position};
  const InputEmbeds* own = embeds_at(embeds, row.position);
  const int last = own == nullptr ? row.position : own->end() - 1;
  if (radius_ == 0) return {causal.first, last};
  return {std::max(causal.first, row.position - radius_), std::min(last, row.position + radius_)};
}

void KeySelection::list_entries(const Row& row, int index, int head, KvRange valid, int first,
                                std::span<const uint8_t*> entries) const {
  const EntryTable table(cache_, layer_, *row.sequence, head);
  const auto list = [&](auto entry_of) {
    for (const uint8_t*& entry : entries) entry = entry_of(std::clamp(first++, valid.first, valid.last));
  };
  if (!is_sparse_) return list([&](int key) { return table[key]; });

  const SparseCounts counts = sparse_counts(row, index);
  const EntryTable window(cache_, window_layer_ != nullptr ? *window_layer_ : layer_, *row.sequence, head);
  const int readable = readable_entries(layer_.shape, row);
  list([&](int key) {
    if (key < counts.window) return window[row.position + 1 - counts.window + key];
    key -= counts.window;
    if (key >= counts.chosen) return table[readable - counts.rest + key - counts.chosen];
    return table[static_cast<int>(indices_->floats(index)[key / block_size_]) * block_size_ +
                 key % block_size_];
  });
}

}  // namespace sluice::cpu
