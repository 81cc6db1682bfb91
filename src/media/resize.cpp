#include <algorithm>
#include <cmath>
#include <numeric>

#include "media/image.h"

namespace sluice::media {
namespace {

constexpr int kChannels = Pixels::kChannels;

double cubic(double distance) {
  const double x = std::abs(distance);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((x - 5) * x + 8) * x * -0.5 + 2 : 0;
}

// The bicubic weights for each output pixel along one axis. They are rounded to 16 bits as in torchvision,
// so that the results are identical.
class Filter {
 public:
  Filter(int from, int to) {
    const double scale = static_cast<double>(from) / to;
    const double spread = std::max(scale, 1.0);
    std::vector<std::vector<double>> exact(to);
    double highest = 0;
    for (int index = 0; index < to; ++index) {
      const double centre = (index + 0.5) * scale;
      const int first = firsts_.emplace_back(std::max(0, static_cast<int>(std::lround(centre - 2 * spread))));
      for (int at = first; at < std::min(from, static_cast<int>(std::lround(centre + 2 * spread))); ++at)
        exact[index].push_back(cubic((at + 0.5 - centre) / spread));
      const double sum = std::accumulate(exact[index].begin(), exact[index].end(), 0.0);
      for (double& weight : exact[index]) highest = std::max(highest, weight /= sum);
    }
    while (bits_ < 22 && std::lround(std::ldexp(highest, bits_ + 1)) <= INT16_MAX) ++bits_;
    for (const std::vector<double>& weights : exact) {
      std::vector<int>& rounded = weights_.emplace_back();
      for (const double weight : weights)
        rounded.push_back(static_cast<int>(std::lround(std::ldexp(weight, bits_))));
    }
  }

  uint8_t at(int index, const uint8_t* line, size_t stride) const {
    const uint8_t* value = line + firsts_[index] * stride;
    int sum = 1 << (bits_ - 1);
    for (size_t tap = 0; tap < weights_[index].size(); ++tap)
      sum += weights_[index][tap] * value[tap * stride];
    return std::clamp(sum >> bits_, 0, 255);
  }

 private:
  std::vector<int> firsts_;
  std::vector<std::vector<int>> weights_;
  int bits_ = 1;
};

}  // namespace

Pixels resized(const Pixels& source, int height, int width) {
  const size_t row_bytes = static_cast<size_t>(width) * kChannels;
  const Filter across(source.width, width);
  std::vector<uint8_t> narrowed(source.height * row_bytes);
  uint8_t* out = narrowed.data();
  for (size_t y = 0; y < static_cast<size_t>(source.height); ++y) {
    for (int x = 0; x < width; ++x) {
      for (int channel = 0; channel < kChannels; ++channel)
        *out++ = across.at(x, &source.rgb[y * source.width * kChannels + channel], kChannels);
    }
  }

  const Filter down(source.height, height);
  Pixels result{height, width, std::vector<uint8_t>(height * row_bytes)};
  out = result.rgb.data();
  for (int y = 0; y < height; ++y) {
    for (size_t at = 0; at < row_bytes; ++at) *out++ = down.at(y, &narrowed[at], row_bytes);
  }
  return result;
}

}  // namespace sluice::media
