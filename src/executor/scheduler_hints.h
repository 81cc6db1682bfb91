// The sizes and times that suit a backend's hardware. The engine has none of its own.
#pragma once

namespace sluice {

struct SchedulerHints {
  int step_tokens = 0;      // the default of --max-num-batched-tokens
  int max_step_tokens = 0;  // a larger step is no faster, and only takes memory
  // The longest that a step should take while some sequence is decoding. Prefill is chunked to fit.
  double max_pause_seconds = 0;
  // Up to this many rows, a step is bound by reading the weights. Drafts assume so until they have measured
  // it.
  int memory_bound_rows = 0;
  // A row's logits do not depend on the other rows of its step, so drafts cannot change a reply.
  bool is_batch_invariant = false;
};

}  // namespace sluice
