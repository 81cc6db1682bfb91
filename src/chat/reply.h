// Per-sequence output processing: the grammar bitmask for the next token, incremental detokenization, stop
// conditions, and reasoning and tool parsing. Tokens go in, and Events come out.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/guide.h"
#include "sluice/conversation.h"
#include "sluice/event.h"
#include "sluice/sampling_params.h"
#include "text/tokenizer.h"

namespace sluice::chat {

using text::Token;

struct ReplyOptions {
  SamplingParams sampling;  // `max_tokens` is needed to close reasoning in time for an answer
  OutputFormat format;
  std::vector<Token> model_stop_tokens;  // the model family's extra EOS tokens
};

// `accept` answers kStop at a stop token, a stop string or a detected repetition. One thread at a time.
class Reply : public Guide {
 public:
  // Moves out the events of the tokens accepted so far.
  virtual std::vector<Event> take_events() = 0;

  // Call once, when the sequence has ended with kStop, kLength, kCancelled or kFailed. The next
  // `take_events` then ends in Finished, whose reason may be a finer one: kToolCalls or kRepetition.
  virtual void finish(FinishReason reason, std::string error = {}) = 0;

  // Everything generated, including markers and the stop token.
  virtual const std::string& raw() const = 0;

  // The text that the reply forces next, if any. Lets a Script obey it without computing bitmasks.
  struct Forced {
    std::string text;
    std::string marker;     // the part of `text` that a recording would contain too
    bool inserted = false;  // the server inserts it regardless of the model's output
  };
  virtual std::optional<Forced> forced() const = 0;
  virtual bool may_stop() const = 0;
  // Whether `accept` has answered kStop.
  virtual bool has_stopped() const = 0;
};

}  // namespace sluice::chat
