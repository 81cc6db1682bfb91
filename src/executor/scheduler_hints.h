// The sizes and times that suit a backend's hardware. The engine has none of its own.
#pragma once

namespace sluice {

struct SchedulerHints {
  int step_tokens = 0;      // the default of --max-num-batched-tokens
  int max_step_tokens = 0;  // a larger step is no faster, and only takes memory
  // The longest that a step should take while some sequence is decoding. Prefill is chunked to fit.
  double max_pause_seconds = 0;
  // Up to this many rows, a step is bound by reading the weights, so a draft token costs little.
  int memory_bound_rows = 0;
  int first_draft_length = 0;  // later drafts grow or shrink with the acceptance rate
};

}  // namespace sluice
