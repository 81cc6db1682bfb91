// Decodes audio files.
#pragma once

#include <string_view>
#include <vector>

#include "media/error.h"

namespace sluice::media {

// Downmixes to mono and resamples to `rate` Hz. Throws BadMedia as early as it can: from the header, or else
// at the first bad block.
std::vector<float> decode_audio(std::string_view file, int rate, int max_seconds);

}  // namespace sluice::media
