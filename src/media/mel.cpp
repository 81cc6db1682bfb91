#include "media/mel.h"

#include <kiss_fftr.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numbers>
#include <numeric>

namespace sluice::media {
namespace {

constexpr int kWindow = 400;
constexpr int kBins = kWindow / 2 + 1;
constexpr float kLeastPower = 1e-10F;
constexpr float kDecadesKept = 8;

// Slaney's scale is linear up to 1 kHz, which is 15 mels, and then has 27 steps to a factor of 6.4.
double hertz_of(double mel) { return mel < 15 ? mel * 200 / 3 : 1000 * std::pow(6.4, (mel - 15) / 27); }

struct Filter {
  int first_bin = 0;
  std::vector<float> weights;
};

// Triangles of equal area.
std::vector<Filter> mel_filters(int bands) {
  const double step = (15 + 27 * std::log(kSpeechRate / 2000.0) / std::log(6.4)) / (bands + 1);
  std::vector<Filter> filters(bands);
  for (int band = 0; band < bands; ++band) {
    const double low = hertz_of(band * step);
    const double peak = hertz_of((band + 1) * step);
    const double high = hertz_of((band + 2) * step);
    for (int bin = 0; bin < kBins; ++bin) {
      const double hertz = static_cast<double>(bin) * kSpeechRate / kWindow;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      if (height <= 0) continue;
      if (filters[band].weights.empty()) filters[band].first_bin = bin;
      filters[band].weights.push_back(static_cast<float>(height * 2 / (high - low)));
    }
  }
  return filters;
}

}  // namespace

std::vector<float> log_mel(std::span<const float> samples, int bands, int least_frames) {
  const int64_t length = std::max<int64_t>(std::ssize(samples), int64_t{least_frames} * kFrameSamples);
  // The sound is mirrored at both ends.
  const auto sample = [&](int64_t at) {
    at = at < length ? std::abs(at) : 2 * (length - 1) - at;
    return at < std::ssize(samples) ? samples[at] : 0.0F;
  };
  std::array<float, kWindow> hann{};
  for (int i = 0; i < kWindow; ++i)
    hann[i] = static_cast<float>(0.5 - 0.5 * std::cos(2 * std::numbers::pi * i / kWindow));
  const std::vector<Filter> filters = mel_filters(bands);
  const std::unique_ptr<kiss_fftr_state, decltype(&std::free)> plan(
      kiss_fftr_alloc(kWindow, 0, nullptr, nullptr), std::free);

  std::vector<float> values(length / kFrameSamples * bands, std::log10(kLeastPower));
  std::array<float, kWindow> piece{};
  std::array<kiss_fft_cpx, kBins> spectrum{};
  std::array<float, kBins> power{};
  int64_t start = -kWindow / 2;
  for (auto out = values.begin(); out != values.end() && start < std::ssize(samples);
       start += kFrameSamples) {
    for (int i = 0; i < kWindow; ++i) piece[i] = sample(start + i) * hann[i];
    kiss_fftr(plan.get(), piece.data(), spectrum.data());
    for (int i = 0; i < kBins; ++i) power[i] = spectrum[i].r * spectrum[i].r + spectrum[i].i * spectrum[i].i;
    for (const auto& [first_bin, weights] : filters) {
      const float sum = std::inner_product(weights.begin(), weights.end(), &power[first_bin], 0.0F);
      *out++ = std::log10(std::max(sum, kLeastPower));
    }
  }

  const float floor = std::ranges::max(values) - kDecadesKept;
  for (float& value : values) value = (std::max(value, floor) + 4) / 4;
  return values;
}

}  // namespace sluice::media
