// Decodes and resizes images.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "media/error.h"

namespace sluice::media {

struct Pixels {
  static constexpr int kChannels = 3;

  int height = 0;
  int width = 0;
  std::vector<uint8_t> rgb;  // row by row
};

// Decodes PNG, JPEG or WebP, detected by content. Transparency is composited on white, and a JPEG's Exif
// orientation is applied. Throws BadMedia; the pixel limit is checked before decoding.
Pixels decode_image(std::string_view file);

// How many pixels `decode_image` would decode, from the header alone. 0 if it would refuse that.
int64_t count_pixels(std::string_view file);

// With the bicubic filter of Pillow and torchvision, which models were trained on.
Pixels resized(const Pixels& source, int height, int width);

}  // namespace sluice::media
