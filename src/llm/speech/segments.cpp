#include "llm/speech/segments.h"

#include <algorithm>

#include "media/mel.h"

namespace sluice::llm {

WindowSegments split_into_segments(std::span<const Token> tokens, Token first_time, int first_frame,
                                   int frames) {
  const auto is_time = [&](Token token) { return token >= first_time; };
  const auto frame_of = [&](Token time) {
    return std::max(0, time - first_time) * models::SpeechRules::kFramesPerRow;
  };
  WindowSegments cut;
  const auto add = [&](std::span<const Token> part, int start, int end) {
    constexpr double kFramesASecond = static_cast<double>(media::kSpeechRate) / media::kFrameSamples;
    cut.segments.push_back({.seek = first_frame,
                            .start = (first_frame + start) / kFramesASecond,
                            .end = (first_frame + end) / kFramesASecond,
                            .tokens = {part.begin(), part.end()}});
    cut.frames_done = end;
  };

  size_t first = 0;
  for (size_t next = 1; next < tokens.size(); ++next) {
    if (!is_time(tokens[next - 1]) || !is_time(tokens[next])) continue;
    add(tokens.subspan(first, next - first), frame_of(tokens[first]), frame_of(tokens[next - 1]));
    first = next;
  }
  const std::span<const Token> rest = tokens.subspan(first);
  if (cut.segments.empty()) {
    const auto last = std::find_if(rest.rbegin(), rest.rend(), is_time);
    add(rest, 0, last != rest.rend() && *last > first_time ? frame_of(*last) : frames);
  } else if (rest.size() > 1 && is_time(rest.back())) {
    add(rest, frame_of(rest.front()), frame_of(rest.back()));
  } else if (cut.frames_done > 0) {
    return cut;
  }
  cut.frames_done = frames;
  return cut;
}

int min_frames_done(int windows) {
  constexpr int kFreeWindows = 4;
  constexpr int kLeastMeanSeconds = 5;  // speech advances by some 25
  return (windows - kFreeWindows) * kLeastMeanSeconds * (media::kSpeechRate / media::kFrameSamples);
}

}  // namespace sluice::llm
