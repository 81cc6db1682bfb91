// Sound files, as samples.
#pragma once

#include <string_view>
#include <vector>

#include "media/error.h"

namespace sluice::media {

// The mean of the channels, at `rate` samples a second. Throws BadMedia: from the header where that tells,
// and else as soon as the fault is reached.
std::vector<float> decode_audio(std::string_view file, int rate, int max_seconds);

}  // namespace sluice::media
