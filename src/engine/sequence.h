// A request on its way through the engine.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "engine/cache/cache.h"
#include "engine/request.h"
#include "engine/sampling/sampler.h"
#include "engine/speculation/backoff.h"

namespace sluice::engine {

// The most tokens that a guide may force between two steps.
inline constexpr int kMaxForcedTokens = 64;

class Sequence {
 public:
  // Throws std::invalid_argument, naming the field and value, for a request that could never run.
  // `now` is in seconds, on the stepper's clock.
  Sequence(RequestId request_id, Request request, int vocab_size, int max_model_len, double now);

  int length() const { return static_cast<int>(tokens.size()); }
  int uncomputed() const { return length() - lease.position; }
  int tokens_left() const { return params.max_tokens - history_.generated(); }
  // Whether its client is being sent tokens, rather than waiting for a prefill.
  bool is_streaming() const { return history_.generated() > 0 && uncomputed() <= 2 * kMaxForcedTokens; }
  // Whether the two came at about the same time, and before either had a token.
  bool arrived_with(const Sequence& other) const {
    return std::max(arrival, other.arrival) < std::min(burst_end, other.burst_end);
  }
  // The first position whose logits are still needed. What is before it may come from the cache.
  int first_logit_position() const;
  int end_logit_position() const { return outputs.count > 0 ? outputs.first + outputs.count : length(); }
  // The fewest rows that its next run can have.
  int least_rows() const;
  // `rows` or fewer, so that its next run does not end inside a span that must be computed whole.
  int whole_rows(int rows) const;

  // The methods below call the guide and the listener, and throw what the guide throws.

  // Takes the logits of the first_logit_position. Returns the outcome if that ends the sequence.
  std::optional<Outcome> take_logits(std::span<float> logits, Sampler& sampler);
  // Appends the tokens that the guide leaves no choice about.
  std::optional<Outcome> take_forced_tokens();

  const RequestId id;
  const double arrival;
  const int priority;
  const std::string cache_salt;
  const std::vector<int> checkpoint_hints;
  const int prompt_length;
  const SamplingParams params;
  const std::shared_ptr<Listener> listener;
  const Media media;
  const std::shared_ptr<const Adapter> adapter;
  const Outputs outputs;
  // The prompt, then what was generated. In a span they are negative numbers made from its key, by which the
  // cache tells one image from another.
  std::vector<Token> tokens;
  bool paused = false;  // by its listener

  // The scheduler's.
  Lease lease;
  std::set<int> marks;  // positions at which to leave a checkpoint
  double burst_end;     // requests that arrive before this arrived with it
  bool started = false;
  int cached_tokens = 0;
  RequestId leader = 0;  // is computing this sequence's first `leader_length` tokens
  int leader_length = 0;
  Backoff backoff;

 private:
  void name_spans();
  std::span<const uint32_t> mask();
  std::optional<Outcome> append(Sample sample);

  const int vocab_size_;
  const std::shared_ptr<Guide> guide_;
  TokenHistory history_;
  std::vector<Token> plain_prompt_;  // kept only where `tokens` differs from it
  int outputs_taken_ = 0;
  std::vector<PositionLogprobs> prompt_logprobs_;
  std::vector<uint32_t> mask_;
  std::optional<bool> is_masked_;  // for the next token; unknown until the guide is asked
};

// One sequence's part in a step.
struct Run {
  Sequence* sequence = nullptr;
  int rows = 0;  // of its known tokens
  int draft_room = 0;
  std::vector<Token> draft;  // guesses that are computed after them
};

}  // namespace sluice::engine
