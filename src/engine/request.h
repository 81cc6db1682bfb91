// What the engine is asked for, and what it answers. It knows tokens only.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/guide.h"
#include "graph/batch.h"

namespace sluice::engine {

struct SamplingParams {
  float temperature = 1;  // 0 is greedy
  int top_k = 0;          // 0 keeps all
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;  // a draw depends on this and the position alone
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::vector<std::pair<Token, float>> logit_bias;
  std::vector<Token> stop_tokens;  // end the sequence, and cannot be drawn before `min_tokens`
  int min_tokens = 0;
  int max_tokens = 16;                 // 0 computes the prompt alone
  std::optional<int> logprobs;         // how many alternatives to give beside each sampled token
  std::optional<int> prompt_logprobs;  // likewise, for each prompt token after the first
};

// Log-probabilities are the model's own, before penalties, masks and temperature.
struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
  int rank = 0;  // 1 is the likeliest
};

struct PositionLogprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> top;  // likeliest first
};

enum class Finish { kStop, kLength, kCancelled, kFailed };

struct Outcome {
  Finish finish = Finish::kStop;
  std::string error;  // with kFailed
};

// Receives one sequence's results on the engine thread, so it must not block or throw.
class Listener {
 public:
  virtual ~Listener() = default;

  // Once, when the request leaves the queue.
  virtual void on_start() {}
  // Once, when the prompt is computed. `logprobs` has an entry for each prompt token after the first, if
  // asked.
  virtual void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) = 0;
  // After the guide has accepted the token. Returning false pauses this sequence until Engine::resume.
  virtual bool on_token(Token token, std::optional<PositionLogprobs> logprobs) = 0;
  // For each of Request::outputs in turn, before `on_prompt`.
  virtual void on_output(std::span<const float> /*row*/) {}
  // Once, and last. The engine then drops its references to the listener and the guide.
  virtual void on_finish(const Outcome& outcome) = 0;
};

// Positions of the prompt.
struct Outputs {
  int first = 0;
  int count = 0;
};

// The parts of a prompt that are numbers rather than tokens.
struct Media {
  std::vector<GivenSpan> spans;
  // For each span, bytes that no span with other values has. The prefix cache needs them.
  std::vector<std::string> keys;
  Token filler = 0;  // what the model reads as the token at their positions
};

struct Request {
  std::vector<Token> prompt;
  SamplingParams sampling;
  std::vector<int> checkpoint_hints;  // ascending prompt lengths that later prompts are likely to share
  std::string cache_salt;             // requests with different salts share no cache
  int priority = 0;                   // lower runs first
  std::shared_ptr<Guide> guide;       // may be null
  std::shared_ptr<Listener> listener;
  Media media;
  std::shared_ptr<const Adapter> adapter;  // may be null; `cache_salt` must tell it from others
  Outputs outputs;  // if there are any, the listener gets the model's rows for them, and nothing is generated
};

using RequestId = uint64_t;

}  // namespace sluice::engine
