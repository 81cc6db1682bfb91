#include "backends/cuda/stages/attention_plan.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

using AttentionMask = op::MaskedAttention::AttentionMask;

int length_of(const AttentionWork& work) { return work.range.last + 1 - work.range.first; }

KvRange joined(KvRange a, KvRange b) { return {std::min(a.first, b.first), std::max(a.last, b.last)}; }

KvRange wanted_range(const AttentionPlan& plan, const StepRow& row) {
  const int window = plan.cache.window;
  const int first = window == 0          ? 0
                    : plan.cache.chunked ? row.position / window * window
                                         : std::max(0, row.position + 1 - window);
  const std::vector<InputEmbeds>& all = row.sequence->inputs_embeds;
  if (plan.mask == AttentionMask::kBidirectional) {
    const InputEmbeds* own = embeds_at(all, row.position);
    const int last = own != nullptr ? own->end() - 1 : row.position;
    if (plan.radius == 0) return {first, last};
    return {std::max(first, row.position - plan.radius), std::min(last, row.position + plan.radius)};
  }
  if (!plan.mask || all.empty()) return {first, row.position};
  if (plan.mask == AttentionMask::kCrossAttention) return {all.front().position, all.front().end() - 1};
  return {std::max(first, all.front().end()), row.position};
}

// The block table was checked only as far as the step reaches.
KvRange range_of(const AttentionPlan& plan, const StepRow& row) {
  const KvRange wanted = wanted_range(plan, row);
  const int last = std::min(wanted.last, row.sequence->position + row.sequence->rows - 1);
  return {std::min(wanted.first, last), last};
}

// Gives each split of the long pieces of work a block of its own, while there is room for their results. That
// changes no bit. Prefill has many more results to merge than decode, so it is split only to fill the SMs
// once.
std::vector<AttentionMerge> split_long_work(const AttentionPlan& plan, std::vector<AttentionWork>& all) {
  int64_t total = 0;
  for (const AttentionWork& work : all) total += int64_t{length_of(work)} * plan.cache.heads;
  std::vector<AttentionMerge> merges;
  int partial_rows = 0;
  for (size_t index = 0, count = all.size(); index < count; ++index) {
    const AttentionWork whole = all[index];
    const int first = plan.splits.index_of(whole.range.first);
    const int splits = plan.splits.index_of(whole.range.last) + 1 - first;
    const int blocks = plan.multiprocessors * (whole.queries <= 16 ? 4 : 1);
    if (splits == 1 || length_of(whole) <= total / blocks ||
        partial_rows + splits * whole.queries > plan.max_partial_rows)
      continue;
    for (int i = 0; i < whole.queries; ++i)
      merges.push_back({whole.first_query + i, partial_rows + i, whole.queries, splits});
    for (int split = first; split < first + splits; ++split, partial_rows += whole.queries) {
      AttentionWork& part = split == first ? all[index] : all.emplace_back(whole);
      part.range = {std::max(whole.range.first, plan.splits.start_of(split)),
                    std::min(whole.range.last, plan.splits.start_of(split + 1) - 1)};
      part.partial = partial_rows;
    }
  }
  return merges;
}

}  // namespace

void AttentionPlan::write(const StepRows& step, ListId first_list, StepLists& lists) const {
  const std::vector<StepRow>& rows = step.of[space];
  std::vector<KvRange> ranges;
  ranges.reserve(rows.size());
  for (const StepRow& row : rows) ranges.push_back(range_of(*this, row));
  const auto span_of = [&](int first, int end) {
    KvRange span = ranges[first];
    for (int row = first + 1; row < end; ++row) span = joined(span, ranges[row]);
    return span;
  };

  std::vector<int> pages;
  std::vector<AttentionWork> work;
  step.for_each_sequence(space, [&](int first, int end) {
    const KvRange span = span_of(first, end);
    const std::vector<BlockId>& table = rows[first].sequence->block_tables[pool];
    const int table_start = static_cast<int>(pages.size()) - span.first / kPageTokens;
    pages.insert(pages.end(), table.begin() + span.first / kPageTokens,
                 table.begin() + span.last / kPageTokens + 1);
    const int tile = end - first > kMaxShortChunk ? prefill_tile_queries : tile_queries;
    for (int query = first * group; query < end * group; query += tile) {
      const int count = std::min(tile, end * group - query);
      work.push_back(
          {query, count, span_of(query / group, (query + count - 1) / group + 1), table_start, -1});
    }
  });
  lists.write(first_list + kMerges, split_long_work(*this, work));
  // Blocks take the work in turn, so the longest goes first.
  std::ranges::sort(work, std::greater(), length_of);
  lists.write(first_list + kRanges, ranges);
  lists.write(first_list + kPages, pages);
  const auto is_large = [&](const AttentionWork& item) { return item.queries > tile_queries; };
  std::vector<AttentionWork> large;
  std::ranges::copy_if(work, std::back_inserter(large), is_large);
  std::erase_if(work, is_large);
  lists.write(first_list + kWork, work);
  lists.write(first_list + kPrefillWork, large);
}

std::string AttentionPlan::key() const {
  std::string text = "attention";
  for (const int number :
       {static_cast<int>(space), pool, cache.heads, static_cast<int>(cache.chunked), group,
        mask ? static_cast<int>(*mask) : -1, radius, tile_queries, prefill_tile_queries, max_partial_rows})
    text += " " + std::to_string(number);
  return text;
}

}  // namespace sluice::cuda
