// A speech request's life. Each window of its sound is a sequence of the engine, and starts where the one
// before left off.
#pragma once

#include <functional>

#include "models/speech.h"
#include "service/submitter.h"
#include "sluice/speech.h"

namespace sluice::service {

// Both are called on the engine thread.
struct SpeechListener {
  std::function<void(std::string_view text)> on_text;  // the pieces join to the segments' texts
  std::function<void(const TranscriptionOutput& heard, const std::string& error)> on_end;
};

// Any thread may use it. It must outlive its jobs.
class Transcriber {
 public:
  Transcriber(Submitter submitter, models::SpeechRules rules, int max_seconds);

  // Decodes the sound, so it may take a while. Throws RequestError. Letting go of the result cancels what is
  // left.
  std::shared_ptr<void> start(const TranscriptionRequest& speech, SpeechListener listener) const;

 private:
  struct Model;
  class Hearing;

  std::shared_ptr<Model> model_;
};

}  // namespace sluice::service
