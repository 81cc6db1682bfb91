// The log-mel spectrogram that Whisper was trained on.
#pragma once

#include <span>
#include <vector>

namespace sluice::media {

inline constexpr int kSpeechRate = 16000;
inline constexpr int kFrameSamples = 160;

// [frames, bands], with a frame for each kFrameSamples. Silence is added to make up `least_frames`.
std::vector<float> log_mel(std::span<const float> samples, int bands, int least_frames);

}  // namespace sluice::media
