#include "llm/data_parallel/total_stats.h"

#include <algorithm>

namespace sluice::llm {

void add_counters(engine::Stats& total, const engine::Stats& one) {
  using engine::SpeculationStats;
  using engine::Stats;
  for (const auto count : {&Stats::prefix_cache_queries, &Stats::prefix_cache_hits, &Stats::external_queries,
                           &Stats::external_hits, &Stats::preemptions, &Stats::steps, &Stats::step_tokens,
                           &Stats::prefill_tokens})
    total.*count += one.*count;
  for (size_t size = 0; size < one.steps_by_size.size(); ++size)
    total.steps_by_size[size] += one.steps_by_size[size];

  for (const auto count :
       {&SpeculationStats::drafts, &SpeculationStats::draft_tokens, &SpeculationStats::accepted_tokens})
    total.speculation.*count += one.speculation.*count;
  const std::vector<uint64_t>& more = one.speculation.accepted_per_position;
  std::vector<uint64_t>& accepted = total.speculation.accepted_per_position;
  accepted.resize(std::max(accepted.size(), more.size()));
  for (size_t position = 0; position < more.size(); ++position) accepted[position] += more[position];
}

void add_stats(engine::Stats& total, const engine::Stats& one) {
  using engine::Stats;
  add_counters(total, one);
  for (const auto gauge : {&Stats::running, &Stats::waiting, &Stats::deferred, &Stats::loading})
    total.*gauge += one.*gauge;
  total.prefill_tokens_pending += one.prefill_tokens_pending;
  total.seconds_stalled = std::max(total.seconds_stalled, one.seconds_stalled);
}

}  // namespace sluice::llm
