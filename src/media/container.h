// Audio in WebM and MP4 files, which browsers and phones record. FFmpeg's libraries are opened at run time,
// as they and their dependencies are larger than this whole program.
#pragma once

#include <functional>
#include <span>
#include <string_view>

namespace sluice::media {

bool is_webm_or_mp4(std::string_view file);

// Takes a block of frames whose channels are interleaved, and may change it.
using SampleSink = std::function<void(std::span<float> samples, int channels, int rate)>;

// Gives the first audio track to `sink`, whose exceptions propagate. Throws BadMedia.
void decode_container(std::string_view file, const SampleSink& sink);

}  // namespace sluice::media
