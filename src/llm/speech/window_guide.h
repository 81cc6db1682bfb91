// Whisper's logits processors for one window: a language token, a task token, and then text between
// timestamps.
#pragma once

#include <optional>

#include "engine/guide.h"
#include "models/speech.h"

namespace sluice::llm {

// The prompt ends with SpeechRules::start. The rest of the header is generated, so that detecting the
// language needs no pass of its own over the audio.
class WindowGuide final : public Guide {
 public:
  // `rules` must outlive it. With no `language`, it takes the likeliest.
  WindowGuide(const models::SpeechRules& rules, std::optional<Token> language, bool translates,
              bool timestamps);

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
  void detect_language(std::span<const float> logits);
  void apply_timestamp_rules(std::span<float> logits) const;

  const models::SpeechRules& rules_;
  std::optional<Token> language_;
  bool timestamps_;
  std::vector<Token> header_;
  size_t taken_ = 0;
  std::vector<Token> tokens_;
  double no_speech_ = 0;
};

}  // namespace sluice::llm
