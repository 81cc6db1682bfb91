// A speech-to-text request, and its result.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "sluice/sampling_params.h"

namespace sluice {

struct TranscriptionRequest {
  std::string_view file;   // the bytes of an audio file
  bool translate = false;  // into English
  std::string language;    // a code such as "de"; empty to have it detected
  std::string prompt;      // text that comes before the speech
  bool timestamps = false;
  bool segment_scores = false;  // fills avg_logprob and compression_ratio
  // Takes temperature (0 if unset), top_k, top_p, min_p, repetition_penalty, seed, and max_tokens for each
  // 30-second window.
  SamplingParams sampling;
  // Above 1, each window's text is the best beam's. Of `sampling`, only max_tokens then applies.
  int beam_width = 1;
  float length_penalty = 1;  // as in BeamSearchParams
};

// The names are Whisper's. Times are in seconds, and the scores are those of the segment's window.
struct TranscriptionSegment {
  int seek = 0;  // the window's first frame
  double start = 0;
  double end = 0;
  std::string text;
  std::vector<int32_t> tokens;
  double avg_logprob = 0;
  double no_speech_prob = 0;
  double compression_ratio = 0;
};

struct TranscriptionOutput {
  std::string text;
  std::string language;
  double seconds = 0;  // of audio
  std::vector<TranscriptionSegment> segments;
  int prompt_tokens = 0;
  int output_tokens = 0;
  bool truncated = false;  // some window reached its limit of tokens
};

}  // namespace sluice
