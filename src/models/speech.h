// Loads a speech-to-text model: Whisper.
#pragma once

#include <map>
#include <span>

#include "graph/inputs.h"
#include "models/model.h"

namespace sluice::models {

// A sequence is one window of audio, as bidirectional input embeddings, followed by the decoder's tokens.
struct SpeechRules {
  static constexpr int kFramesPerRow = 2;

  int bands = 0;        // of the log-mel spectrogram
  int audio_rows = 0;   // the encoder's length
  int text_tokens = 0;  // the decoder's length

  Token end = 0;           // every text token has a lower id
  Token start = 0;         // <|startoftranscript|>
  Token earlier_text = 0;  // <|startofprev|>, which precedes a prompt
  Token no_timestamps = 0;
  Token transcribe = 0;
  Token translate = 0;
  std::map<std::string, Token> languages;  // by language code; empty for an English-only model
  std::vector<Token> suppressed;
  std::vector<Token> suppressed_first;
  int latest_first_time = 0;  // in encoder positions

  int window_frames() const { return audio_rows * kFramesPerRow; }
  Token no_speech() const { return no_timestamps - 1; }
  // The token <|0.00|>. Each following id is one encoder position later.
  Token first_time() const { return no_timestamps + 1; }

  // The encoder's input for one window. `frames` is a spectrogram of at most window_frames() frames.
  InputEmbeds window(std::span<const float> frames) const;
};

struct SpeechModel {
  Model body;
  SpeechRules rules;
};

// Throws as models::load does.
SpeechModel load_speech(const std::filesystem::path& folder, const LoadOptions& options);

}  // namespace sluice::models
