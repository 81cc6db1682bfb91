// Cuts what Whisper wrote for one window into timed segments.
#pragma once

#include "models/speech.h"
#include "sluice/speech.h"

namespace sluice::service {

struct CutWindow {
  std::vector<Segment> segments;  // with their times and tokens alone
  int frames_done = 0;            // above 0. A segment that was left open is heard again in the next window.
};

// The window starts at `first_frame`, and has `frames` of sound.
CutWindow cut_window(std::span<const Token> tokens, Token first_time, int first_frame, int frames);

// The frame that must have been reached after so many windows. A model that is made to close a segment just
// after each window's start would else hear a second of sound fifty times.
int least_frames_done(int windows);

}  // namespace sluice::service
