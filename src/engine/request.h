// The engine's requests and results. They are in tokens: the engine never sees text.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "engine/guide.h"
#include "executor/step_input.h"
#include "executor/step_output.h"
#include "sluice/kv_transfer.h"
#include "sluice/sampling_params.h"

namespace sluice::engine {

enum class Finish { kStop, kLength, kCancelled, kFailed };

struct Outcome {
  Finish finish = Finish::kStop;
  std::string error;  // with kFailed
  int preemptions = 0;
};

// Receives one sequence's results on the engine thread, so it must not block. An exception fails that
// sequence.
class Listener {
 public:
  virtual ~Listener() = default;

  // Once, when the request leaves the queue.
  virtual void on_start() {}
  // Once, when the prompt is computed. `logprobs` has an entry for each prompt token after
  // prompt_logprob_start, if asked.
  virtual void on_prompt(int cached_tokens, std::vector<PositionLogprobs> logprobs) = 0;
  // After the guide has accepted the token. Returning false pauses this sequence until Engine::resume.
  virtual bool on_token(Token token, std::optional<PositionLogprobs> logprobs) = 0;
  // For each of Request::outputs in turn, before `on_prompt`.
  virtual void on_output(std::span<const float> /*row*/) {}
  // Once, and last. The engine then drops its references to the listener and the guide.
  virtual void on_finish(const Outcome& outcome) = 0;
};

// The positions of the prompt whose output rows a pooling request needs.
struct Outputs {
  int first = 0;
  int count = 0;
};

// The parts of a prompt that are input embeddings rather than tokens.
struct Media {
  using Values = std::shared_ptr<const std::vector<float>>;
  using Encoder = std::function<Values()>;

  std::vector<InputEmbeds> inputs_embeds;
  // A hash of each one's content, for the prefix cache. Without them the request does not use that cache.
  std::vector<std::string> hashes;
  Token placeholder_token = 0;  // what the model reads as the token at their positions
  // Empty, or one for each. It is called, on the engine's encoder thread, only if the embeddings have no
  // values and their positions are not cached. An exception fails the request.
  std::vector<Encoder> encoders;
  // The first positions, if they are the input of an encoder-decoder model. Its encoder keeps no keys and
  // values of its own, so a cached prefix must hold all of them or none.
  int encoder_rows = 0;
};

struct Request {
  std::vector<Token> prompt;
  // The guide decides where to stop. The engine only keeps `stop_token_ids` from being drawn before
  // `min_tokens`, so they should include the model's own.
  SamplingParams sampling;
  std::vector<int> snapshot_hints;  // ascending prompt lengths that later prompts are likely to share
  std::string cache_salt;           // requests with different salts share no cache
  int priority = 0;                 // lower runs first
  std::shared_ptr<Guide> guide;     // may be null
  std::shared_ptr<Listener> listener;
  Media media;
  std::shared_ptr<const Adapter> adapter;  // may be null; `cache_salt` must tell it from others
  Outputs outputs;                         // if there are any, nothing is generated
  // Its place among the sequences that one client submitted together. Such batches take turns.
  int batch_index = 0;
  KvTransferParams kv_transfer_params;
  std::optional<int> data_parallel_rank;  // for whatever chooses among several engines
};

using RequestId = uint64_t;

}  // namespace sluice::engine
