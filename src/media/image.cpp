#include "media/image.h"

#include <libexif/exif-data.h>
#include <png.h>
#include <turbojpeg.h>
#include <webp/decode.h>

#include <algorithm>
#include <memory>
#include <span>
#include <string>

namespace sluice::media {
namespace {

using Bytes = std::span<const uint8_t>;

constexpr int64_t kMaxPixels = 64'000'000;
constexpr int kMaxSide = 65535;
constexpr int kChannels = Pixels::kChannels;

bool fits(int64_t height, int64_t width) {
  return std::min(height, width) >= 1 && std::max(height, width) <= kMaxSide && height * width <= kMaxPixels;
}

Pixels allocate_pixels(int64_t height, int64_t width, int channels) {
  if (!fits(height, width)) {
    throw BadMedia("has " + std::to_string(width) + " by " + std::to_string(height) +
                   " pixels, but the limit is " + std::to_string(kMaxPixels) + " in all and " +
                   std::to_string(kMaxSide) + " on a side");
  }
  return {static_cast<int>(height), static_cast<int>(width), std::vector<uint8_t>(height * width * channels)};
}

// Converts RGBA to RGB.
Pixels composite_on_white(Pixels image) {
  std::vector<uint8_t>& bytes = image.rgb;
  size_t out = 0;
  for (size_t in = 0; in < bytes.size(); in += kChannels + 1) {
    const int alpha = bytes[in + kChannels];
    for (int channel = 0; channel < kChannels; ++channel)
      bytes[out++] = (bytes[in + channel] * alpha + 255 * (255 - alpha) + 127) / 255;
  }
  bytes.resize(out);
  return image;
}

uint32_t big_endian(std::string_view bytes) {
  uint32_t number = 0;
  for (const char byte : bytes.substr(0, 4)) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

bool has_png_header(std::string_view file) { return file.size() >= 24 && file.substr(12, 4) == "IHDR"; }

// libpng would inflate and keep up to 1,000 text chunks, each 8 MB from 8 kB of file. It would also apply
// gamma correction, which Pillow does not.
std::string strip_ancillary_chunks(std::string_view file) {
  constexpr size_t kSignatureBytes = 8;
  constexpr size_t kFrameBytes = 12;  // a chunk's length, type and checksum
  std::string kept(file.substr(0, kSignatureBytes));
  for (file.remove_prefix(kept.size()); file.size() >= kFrameBytes;) {
    const std::string_view chunk = file.substr(0, kFrameBytes + big_endian(file));
    const std::string_view type = chunk.substr(4, 4);
    const bool is_critical = (type.front() & 0x20) == 0;
    if (is_critical || type == "tRNS") kept += chunk;
    file.remove_prefix(chunk.size());
  }
  return kept;
}

Pixels decode_png(std::string_view whole_file) {
  if (!has_png_header(whole_file)) throw BadMedia("is a damaged PNG file: it does not begin with its header");
  const std::string file = strip_ancillary_chunks(whole_file);
  png_image png{.version = PNG_IMAGE_VERSION};
  const std::unique_ptr<png_image, decltype(&png_image_free)> owner(&png, png_image_free);
  const auto check = [&](int succeeded) {
    if (succeeded == 0) throw BadMedia(std::string("is a damaged PNG file: ") + png.message);
  };
  check(png_image_begin_read_from_memory(&png, file.data(), file.size()));
  Pixels image = allocate_pixels(png.height, png.width, kChannels + 1);
  png.format = PNG_FORMAT_RGBA;
  png.flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  check(png_image_finish_read(&png, nullptr, image.rgb.data(), 0, nullptr));
  return composite_on_white(std::move(image));
}

Pixels decode_webp(Bytes file) {
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(file.data(), file.size(), &features) != VP8_STATUS_OK)
    throw BadMedia("is a damaged WebP file");
  if (features.has_animation != 0) throw BadMedia("is an animation; send one frame of it");
  Pixels image = allocate_pixels(features.height, features.width, kChannels + 1);
  if (WebPDecodeRGBAInto(file.data(), file.size(), image.rgb.data(), image.rgb.size(),
                         image.width * (kChannels + 1)) == nullptr) {
    throw BadMedia("is a damaged WebP file");
  }
  return composite_on_white(std::move(image));
}

// The Exif orientation, from 1 to 8.
int orientation_of(Bytes file) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> exif(
      exif_data_new_from_data(file.data(), file.size()), exif_data_unref);
  const ExifEntry* entry =
      exif ? exif_content_get_entry(exif->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(exif.get()));
  return orientation >= 1 && orientation <= 8 ? orientation : 1;
}

Pixels exif_transpose(Pixels stored, int orientation) {
  if (orientation == 1) return stored;
  const bool swaps = orientation >= 5;
  const bool mirrors_columns = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool mirrors_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Pixels image =
      allocate_pixels(swaps ? stored.width : stored.height, swaps ? stored.height : stored.width, kChannels);
  uint8_t* out = image.rgb.data();
  for (int y = 0; y < image.height; ++y) {
    for (int x = 0; x < image.width; ++x) {
      const int row = swaps ? x : y;
      const int column = swaps ? y : x;
      const size_t at = static_cast<size_t>(mirrors_rows ? stored.height - 1 - row : row) * stored.width +
                        (mirrors_columns ? stored.width - 1 - column : column);
      out = std::copy_n(&stored.rgb[at * kChannels], kChannels, out);
    }
  }
  return image;
}

Pixels decode_jpeg(Bytes file) {
  const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
  const auto check = [&](int result) {
    const std::string message = result == 0 ? "" : tjGetErrorStr2(decoder.get());
    // Many cameras leave stray bytes between the segments of an otherwise valid file.
    const bool is_harmless =
        tjGetErrorCode(decoder.get()) == TJERR_WARNING && message.find("extraneous") != std::string::npos;
    if (result != 0 && !is_harmless) throw BadMedia("is a JPEG file that cannot be read: " + message);
  };
  int width = 0;
  int height = 0;
  int sampling = 0;
  int colours = 0;
  check(tjDecompressHeader3(decoder.get(), file.data(), file.size(), &width, &height, &sampling, &colours));
  Pixels image = allocate_pixels(height, width, kChannels);
  check(tjDecompress2(decoder.get(), file.data(), file.size(), image.rgb.data(), width, 0, height, TJPF_RGB,
                      TJFLAG_LIMITSCANS));
  return exif_transpose(std::move(image), orientation_of(file));
}

bool is_png(std::string_view file) { return file.starts_with("\x89PNG"); }
bool is_jpeg(std::string_view file) { return file.starts_with("\xFF\xD8\xFF"); }
bool is_webp(std::string_view file) {
  return file.starts_with("RIFF") && file.size() >= 12 && file.substr(8, 4) == "WEBP";
}

}  // namespace

int64_t count_pixels(std::string_view file) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(file.data());
  int width = 0;
  int height = 0;
  if (is_png(file) && has_png_header(file)) {
    width = static_cast<int>(big_endian(file.substr(16)));
    height = static_cast<int>(big_endian(file.substr(20)));
  } else if (is_jpeg(file)) {
    const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
    int sampling = 0;
    int colours = 0;
    tjDecompressHeader3(decoder.get(), bytes, file.size(), &width, &height, &sampling, &colours);
  } else if (is_webp(file)) {
    WebPGetInfo(bytes, file.size(), &width, &height);
  }
  return fits(height, width) ? int64_t{height} * width : 0;
}

Pixels decode_image(std::string_view file) {
  const Bytes bytes(reinterpret_cast<const uint8_t*>(file.data()), file.size());
  if (is_png(file)) return decode_png(file);
  if (is_jpeg(file)) return decode_jpeg(bytes);
  if (is_webp(file)) return decode_webp(bytes);
  throw BadMedia("is not a PNG, JPEG or WebP file");
}

}  // namespace sluice::media
