// A model that writes down speech.
#pragma once

#include <map>
#include <span>

#include "graph/inputs.h"
#include "models/model.h"

namespace sluice::models {

// A sequence is one window of sound, as a whole span of `audio_rows`, and then its text.
struct SpeechRules {
  static constexpr int kFramesPerRow = 2;

  int bands = 0;  // of the spectrogram
  int audio_rows = 0;
  int text_tokens = 0;

  Token end = 0;  // every token of text is below it
  Token start = 0;
  Token earlier_text = 0;
  Token no_timestamps = 0;
  Token transcribe = 0;
  Token translate = 0;
  std::map<std::string, Token> languages;  // by code; empty for a model that knows English alone
  std::vector<Token> suppressed;
  std::vector<Token> suppressed_first;
  int latest_first_time = 0;  // in rows

  int window_frames() const { return audio_rows * kFramesPerRow; }
  Token no_speech() const { return no_timestamps - 1; }
  // Each later token stands for one row more.
  Token first_time() const { return no_timestamps + 1; }

  // `frames` is [at most window_frames(), bands].
  InputEmbeds window(std::span<const float> frames) const;
};

struct SpeechModel {
  Model body;
  SpeechRules rules;
};

// Throws as models::load does.
SpeechModel load_speech(const std::filesystem::path& folder, const LoadOptions& options);

}  // namespace sluice::models
