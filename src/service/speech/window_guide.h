// Holds Whisper to its form for one window of sound: a language, a task, and then text between times.
#pragma once

#include <optional>

#include "engine/guide.h"
#include "models/speech.h"

namespace sluice::service {

// The prompt ends with SpeechRules::start. The rest of the header is generated, so that detecting the
// language needs no pass of its own over the sound.
class WindowGuide final : public Guide {
 public:
  // `rules` must outlive it. With no `language`, it takes the likeliest.
  WindowGuide(const models::SpeechRules& rules, std::optional<Token> language, bool translates, bool timed);

  bool mask(std::span<uint32_t> /*allowed*/) override { return false; }
  void adjust(std::span<float> logits) override;
  bool adjusts_logits() const override { return true; }
  Verdict accept(Token token) override;

  int header_length() const { return static_cast<int>(header_.size()); }
  bool past_header() const { return taken_ > header_.size(); }  // as of the last token
  std::optional<Token> language() const { return language_; }
  double no_speech() const { return no_speech_; }
  // Those after the header, without the last stop.
  const std::vector<Token>& tokens() const { return tokens_; }

 private:
  void hear_first(std::span<const float> logits);
  void keep_times_in_order(std::span<float> logits) const;

  const models::SpeechRules& rules_;
  std::optional<Token> language_;
  bool timed_;
  std::vector<Token> header_;
  size_t taken_ = 0;
  std::vector<Token> tokens_;
  double no_speech_ = 0;
};

}  // namespace sluice::service
