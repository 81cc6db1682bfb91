// A request's state inside the engine.
#pragma once

#include <optional>
#include <vector>

#include "base/current_error.h"
#include "engine/grammar_mask.h"
#include "engine/kv_cache/cache.h"
#include "engine/media_encoder.h"
#include "engine/request.h"

namespace sluice::engine {

// The most tokens that a guide may force between two steps.
inline constexpr int kMaxForcedTokens = 64;

class Sequence {
 public:
  // Throws std::invalid_argument, naming the field and value, for a request that could never run.
  // `now` is in seconds, on the core's clock.
  Sequence(RequestId request_id, Request request, int vocab_size, int max_model_len, double now);

  int length() const { return static_cast<int>(tokens.size()); }
  int uncomputed() const { return length() - blocks.position; }
  int tokens_left() const { return *params.max_tokens - history_.generated(); }
  // False during a prefill, which includes recomputing after a preemption.
  bool is_decoding() const {
    return (history_.generated() > 0 || has_placeholder_) && uncomputed() <= 2 * kMaxForcedTokens;
  }
  bool is_pooling() const { return outputs.count > 0; }
  // Whether it has to wait for its client, its grammar or its last token before it can take another step.
  bool is_blocked() const { return paused || retained_logits || (has_placeholder_ && tokens_left() == 1); }
  // Whether the two arrived at about the same time, and before either had a token.
  bool arrived_with(const Sequence& other) const {
    return std::max(arrival, other.arrival) < std::min(burst_end, other.burst_end);
  }
  // The first position whose logits are still needed. What is before it may come from the prefix cache.
  int first_logit_position() const;
  int end_logit_position() const { return is_pooling() ? outputs.first + outputs.count : length(); }
  // How many positions, from that first one on, only give prompt logprobs.
  int unscored_positions() const { return is_pooling() ? 0 : length() - 1 - first_logit_position(); }
  // The fewest rows that its next chunk can have: bidirectional input embeddings are never split.
  int min_rows() const;
  // `rows`, or fewer if that chunk would end inside bidirectional input embeddings.
  int unsplit_rows(int rows) const;
  bool may_jump_forward() const;
  bool is_cacheable() const { return media.hashes.size() >= media.inputs_embeds.size(); }
  CacheRequest cache_request() const;

  // For async scheduling: `tokens` ends with a placeholder for the token that is being sampled, so that the
  // next step can be planned. It must be removed before that token is appended.
  void add_placeholder();
  void remove_placeholder();

  // The methods below call the guide and the listener, and throw what those throw. Those that return an
  // outcome do so when the sequence has ended.

  // Asks for the prompt logprobs of the position that is `offset` after first_logit_position.
  SampleRow score_row(int row, int offset) const;
  void add_prompt_logprobs(PositionLogprobs logprobs) { prompt_logprobs_.push_back(std::move(logprobs)); }
  // Tells the listener, the first time, that the prompt is computed.
  std::optional<Outcome> end_prompt();
  // Asks for the next token. The mask must be ready.
  SampleRow sample_row(int row) const;
  std::optional<Outcome> append(Sample sample);
  // Gives the listener a pooling model's row for first_logit_position.
  std::optional<Outcome> add_output(std::span<const float> row);

  const RequestId id;
  const double arrival;
  const int priority;
  const int batch_index;
  const std::string cache_salt;
  const std::vector<int> snapshot_hints;
  const int prompt_length;
  const SamplingParams params;  // `max_tokens` is set
  const std::shared_ptr<Listener> listener;
  const std::shared_ptr<Guide> guide;
  Media media;
  const std::shared_ptr<const Adapter> adapter;
  const Outputs outputs;
  const KvTransferParams kv_transfer_params;
  std::shared_ptr<KvConnector> kv_connector;  // for those, in place of the engine's; may be null
  // The prompt, then what was generated. Positions with input embeddings hold negative numbers made from
  // their hash, by which the prefix cache tells one image from another.
  std::vector<Token> tokens;
  bool paused = false;             // by its listener
  std::optional<Outcome> outcome;  // once it has ended

  GrammarMask mask;
  std::optional<StepId> retained_logits;  // of the next token, while its mask is late

  // Scheduler state.
  SequenceBlocks blocks;
  int64_t round = 0;  // its place in the queue, among those of its priority
  Lookup lookup;
  std::shared_ptr<const Encoding> encoding;  // of the images that it waits for
  uint64_t refused_at = 0;                   // the scheduler's count of releases when it last did not fit
  int stored_tokens = 0;                     // of its prefix, that came from the KvConnector
  double burst_end;  // a request that arrives before this time belongs to the same burst
  bool started = false;
  int cached_tokens = 0;
  int preemptions = 0;
  RequestId leader = 0;  // a running request that is computing this one's first `leader_length` tokens
  int leader_length = 0;

 private:
  void hash_inputs_embeds();

  TokenHistory history_;
  std::vector<Token> plain_prompt_;  // kept only where `tokens` differs from it
  int outputs_taken_ = 0;
  bool is_prompt_done_ = false;
  bool has_placeholder_ = false;
  std::vector<PositionLogprobs> prompt_logprobs_;
};

// Calls `action` unless the sequence has ended. The outcome that it returns, or its exception, ends the
// sequence.
template <typename Action>
void guarded(Sequence& sequence, const Action& action) {
  if (sequence.outcome) return;
  try {
    if constexpr (std::is_void_v<decltype(action())>) {
      action();
    } else {
      sequence.outcome = action();
    }
  } catch (...) {
    sequence.outcome = Outcome{Finish::kFailed, current_error()};
  }
}

// One sequence's part in a step.
struct ScheduledSequence {
  Sequence* sequence = nullptr;
  int rows = 0;              // of its known tokens
  bool is_first = false;     // this is the first step that it is in
  int max_draft_tokens = 0;  // that the Drafter is asked for
  std::vector<Token> draft;  // computed after the known tokens
  int first_row = 0;         // index into StepInput::tokens
  int first_logit = 0;       // index into StepInput::logit_rows
  int accepted = 0;          // draft tokens, once the step is sampled

  // The first of `rows` that needs logits, and how many do.
  int first_logit_row() const;
  int logit_rows() const;
  // Whether its last row gives the next token.
  bool reaches_end() const { return !sequence->is_pooling() && rows == sequence->uncomputed(); }
};

}  // namespace sluice::engine
