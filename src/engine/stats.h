// What the engine reports about itself. Counters run from its start.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace sluice::engine {

struct SpeculationStats {
  uint64_t drafts = 0;
  uint64_t draft_tokens = 0;
  uint64_t accepted_tokens = 0;
  std::vector<uint64_t> accepted_per_position;  // one for each token of the longest draft
};

struct Stats {
  int running = 0;
  int waiting = 0;
  int deferred = 0;  // of those waiting: for their client, the disk or another's prefix, rather than for room
  int loading = 0;   // of those deferred: their prefix is being read through the KvConnector
  bool paused = false;
  double cache_usage = 0;             // 0 to 1, held by running sequences
  uint64_t prefix_cache_queries = 0;  // in tokens
  uint64_t prefix_cache_hits = 0;
  uint64_t external_queries = 0;  // tokens that were not in memory, when there is a KvConnector
  uint64_t external_hits = 0;
  uint64_t preemptions = 0;
  uint64_t steps = 0;
  uint64_t step_tokens = 0;
  uint64_t prefill_tokens = 0;
  uint64_t prefill_tokens_pending = 0;       // of the running sequences
  std::array<uint64_t, 32> steps_by_size{};  // entry `i` counts those of over 2^(i-1), and up to 2^i, tokens
  double seconds_stalled = 0;                // by the step, or the image, that is being computed
  SpeculationStats speculation;
};

}  // namespace sluice::engine
