// A request to write down speech, and its result.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

struct TranscriptionRequest {
  std::string_view file;
  bool translates = false;  // into English
  std::string language;     // a code such as "de"; empty to have it detected
  std::string prompt;       // text that the speech follows
  bool wants_times = false;
  bool wants_scores = false;
  float temperature = 0;
  float top_p = 1;
  int top_k = 0;
  float min_p = 0;
  float repetition_penalty = 1;
  std::optional<int> seed;
  std::optional<int> max_tokens;  // for each window
};

// Times are in seconds. The scores are those of the window that it was in.
struct Segment {
  int window_frame = 0;
  double start = 0;
  double end = 0;
  std::string text;
  std::vector<int32_t> tokens;
  double mean_logprob = 0;
  double no_speech = 0;
  double compression_ratio = 0;
};

struct TranscriptionOutput {
  std::string language;
  double seconds = 0;
  std::vector<Segment> segments;
  int prompt_tokens = 0;
  int output_tokens = 0;
  bool cut = false;  // some window ran out of tokens
};

}  // namespace sluice
