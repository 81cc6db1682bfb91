// One reply in the making: decides what may come next, and turns the tokens into Events.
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
  SamplingParams sampling;  // as given to the engine, so that reasoning can leave room within `max_tokens`
  OutputFormat format;
  std::vector<Token> model_stop_tokens;  // the model family's, which end the reply as the EOS token does
};

// `accept` answers kStop at a stop token, a stop string or a detected repetition. One thread at a time.
class Reply : public Guide {
 public:
  // Moves out the events of the tokens accepted so far.
  virtual std::vector<Event> take_events() = 0;

  // Call once, when the sequence has ended with kStop, kLength, kCancelled or kFailed. The next
  // `take_events` then ends in Finished, whose reason may be a finer one: kToolCalls or kRepetition.
  virtual void finish(FinishReason reason, std::string error = {}) = 0;

  // All that was generated, with every marker and the stop token.
  virtual const std::string& raw() const = 0;

  // What the reply insists on next, if anything. It lets a Script follow the guide without computing masks.
  struct Forced {
    std::string text;
    std::string marker;     // the part of `text` that recorded output would have too
    bool inserted = false;  // the server says it whether or not the model would
  };
  virtual std::optional<Forced> forced() const = 0;
  virtual bool may_stop() const = 0;
};

}  // namespace sluice::chat
