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

constexpr int kFftSize = 400;
constexpr int kBins = kFftSize / 2 + 1;
constexpr float kMinPower = 1e-10F;
constexpr float kDynamicRangeLog10 = 8;

// Slaney's scale is linear up to 1 kHz, which is 15 mels, and then has 27 steps to a factor of 6.4.
double mel_to_hertz(double mel) { return mel < 15 ? mel * 200 / 3 : 1000 * std::pow(6.4, (mel - 15) / 27); }

struct Filter {
  int first_bin = 0;
  std::vector<float> weights;
};

// Triangular filters with Slaney's normalisation.
std::vector<Filter> mel_filters(int num_mel_bins) {
  const double step = (15 + 27 * std::log(kSpeechRate / 2000.0) / std::log(6.4)) / (num_mel_bins + 1);
  std::vector<Filter> filters(num_mel_bins);
  for (int band = 0; band < num_mel_bins; ++band) {
    const double low = mel_to_hertz(band * step);
    const double peak = mel_to_hertz((band + 1) * step);
    const double high = mel_to_hertz((band + 2) * step);
    for (int bin = 0; bin < kBins; ++bin) {
      const double hertz = static_cast<double>(bin) * kSpeechRate / kFftSize;
      const double height = std::min((hertz - low) / (peak - low), (high - hertz) / (high - peak));
      if (height <= 0) continue;
      if (filters[band].weights.empty()) filters[band].first_bin = bin;
      filters[band].weights.push_back(static_cast<float>(height * 2 / (high - low)));
    }
  }
  return filters;
}

}  // namespace

std::vector<float> log_mel(std::span<const float> samples, int num_mel_bins, int min_frames) {
  const int64_t length = std::max<int64_t>(std::ssize(samples), int64_t{min_frames} * kFrameSamples);
  // Reflect padding at both ends, as in torch.stft.
  const auto sample = [&](int64_t at) {
    at = at < length ? std::abs(at) : 2 * (length - 1) - at;
    return at < std::ssize(samples) ? samples[at] : 0.0F;
  };
  std::array<float, kFftSize> hann{};
  for (int i = 0; i < kFftSize; ++i)
    hann[i] = static_cast<float>(0.5 - 0.5 * std::cos(2 * std::numbers::pi * i / kFftSize));
  const std::vector<Filter> filters = mel_filters(num_mel_bins);
  const std::unique_ptr<kiss_fftr_state, decltype(&std::free)> plan(
      kiss_fftr_alloc(kFftSize, 0, nullptr, nullptr), std::free);

  std::vector<float> values(length / kFrameSamples * num_mel_bins, std::log10(kMinPower));
  std::array<float, kFftSize> piece{};
  std::array<kiss_fft_cpx, kBins> spectrum{};
  std::array<float, kBins> power{};
  int64_t start = -kFftSize / 2;
  for (auto out = values.begin(); out != values.end() && start < std::ssize(samples);
       start += kFrameSamples) {
    for (int i = 0; i < kFftSize; ++i) piece[i] = sample(start + i) * hann[i];
    kiss_fftr(plan.get(), piece.data(), spectrum.data());
    for (int i = 0; i < kBins; ++i) power[i] = spectrum[i].r * spectrum[i].r + spectrum[i].i * spectrum[i].i;
    for (const auto& [first_bin, weights] : filters) {
      const float sum = std::inner_product(weights.begin(), weights.end(), &power[first_bin], 0.0F);
      *out++ = std::log10(std::max(sum, kMinPower));
    }
  }

  const float floor = std::ranges::max(values) - kDynamicRangeLog10;
  for (float& value : values) value = (std::max(value, floor) + 4) / 4;
  return values;
}

}  // namespace sluice::media
