// The log-mel spectrogram that Whisper was trained on.
#pragma once

#include <span>
#include <vector>

namespace sluice::media {

inline constexpr int kSpeechRate = 16000;
inline constexpr int kFrameSamples = 160;

// Returns [frames, num_mel_bins], with a hop length of kFrameSamples. Pads with silence to `min_frames`.
std::vector<float> log_mel(std::span<const float> samples, int num_mel_bins, int min_frames);

}  // namespace sluice::media
