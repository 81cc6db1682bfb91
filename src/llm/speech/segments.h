// Splits Whisper's output for one window into segments, at its timestamp tokens.
#pragma once

#include "models/speech.h"
#include "sluice/speech.h"

namespace sluice::llm {

struct WindowSegments {
  std::vector<TranscriptionSegment> segments;  // with their times and tokens alone
  int frames_done = 0;  // above 0. A segment that was left open is decoded again in the next window.
};

// The window starts at `first_frame`, and has `frames` of audio.
WindowSegments split_into_segments(std::span<const Token> tokens, Token first_time, int first_frame,
                                   int frames);

// The frame that must have been reached after so many windows. A model that is made to close a segment just
// after each window's start would otherwise decode each second of audio fifty times.
int min_frames_done(int windows);

}  // namespace sluice::llm
