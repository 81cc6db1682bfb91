// Speech to text. Each 30-second window of the audio is a sequence of the engine, and starts where the one
// before left off.
#pragma once

#include <functional>

#include "llm/request_queue.h"
#include "models/speech.h"
#include "sluice/speech.h"
#include "text/tokenizer.h"

namespace sluice::llm {

// Both are called on the engine thread.
struct TranscriptionCallbacks {
  // May be empty. The pieces join to the whole text.
  std::function<void(std::string_view text, const TranscriptionOutput& so_far)> on_text;
  std::function<void(const TranscriptionOutput& output, const std::string& error)> on_end;
};

// Any thread may use it. It must outlive its jobs.
class Transcriber {
 public:
  Transcriber(const text::Tokenizer& tokenizer, RequestQueue& queue, models::SpeechRules rules,
              int max_seconds);

  // Decodes the audio, so it may take a while. Throws RequestError. Releasing the result cancels what is
  // left.
  std::shared_ptr<void> start(const TranscriptionRequest& speech, TranscriptionCallbacks listener) const;

 private:
  struct Model;
  class Transcription;

  std::shared_ptr<Model> model_;
};

}  // namespace sluice::llm
