#include "executor/distribution.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numbers>

namespace sluice {
namespace {

// The width that every x86-64 and ARM64 CPU has, so that a draw is the same on all of them.
constexpr int kLanes = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
// A million tokens this far below the best weigh less, together, than a float can add to 1.
constexpr float kNegligibleLogWeight = -32;

Floats load_lanes(const float* from) {
  Floats lanes;
  std::memcpy(&lanes, from, sizeof lanes);
  return lanes;
}

Floats larger(Floats a, Floats b) { return a > b ? a : b; }
float sum_lanes(Floats lanes) { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]); }

// 2^x for x in [-126, 0], within a few roundings. Other lanes get rubbish.
Floats exp2_lanes(Floats x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  const Floats shifted = x + kRounder;
  const Floats f = x - (shifted - kRounder);
  // Taylor's series: the coefficients are ln(2)^n / n!.
  Floats power = f * 1.5403530e-4F + 1.3333558e-3F;
  power = power * f + 9.6181291e-3F;
  power = power * f + 5.5504109e-2F;
  power = power * f + 2.4022651e-1F;
  power = power * f + 6.9314718e-1F;
  power = power * f + 1.0F;
  using Bits = uint32_t __attribute__((vector_size(16)));
  return std::bit_cast<Floats>(std::bit_cast<Bits>(power) + (std::bit_cast<Bits>(shifted) << 23));
}

// For a logit `below` the best, which is 0 or negative.
float weight(float below, float temperature) {
  const float log_weight = below / temperature;
  return log_weight < kNegligibleLogWeight
             ? 0
             : exp2_lanes(Floats{} + log_weight * std::numbers::log2e_v<float>)[0];
}

}  // namespace

void Distribution::load(std::span<const float> logits) {
  logits_ = logits;
  maxima_.resize((logits.size() + kBlock - 1) / kBlock);
  tail_.fill(kImpossible);
  std::ranges::copy(logits.subspan((maxima_.size() - 1) * kBlock), tail_.begin());

  Ints is_number = ~Ints{};
  max_ = kImpossible;
  for (int index = 0; index < blocks(); ++index) {
    const float* values = block(index);
    Floats top = Floats{} + kImpossible;
    for (int i = 0; i < kBlock; i += 2 * kLanes) {
      const Floats a = load_lanes(values + i);
      const Floats b = load_lanes(values + i + kLanes);
      is_number &= (a >= kImpossible) & (b >= kImpossible);
      top = larger(top, larger(a, b));
    }
    maxima_[index] = std::max(std::max(top[0], top[1]), std::max(top[2], top[3]));
    max_ = std::max(max_, maxima_[index]);
  }
  has_nan_ = (is_number[0] & is_number[1] & is_number[2] & is_number[3]) == 0;
}

bool Distribution::is_valid() const { return !has_nan_ && std::isfinite(max_); }

Token Distribution::argmax() const {
  const auto index = static_cast<int>(std::ranges::find(maxima_, max_) - maxima_.begin());
  const float* values = block(index);
  return index * kBlock + static_cast<int>(std::find(values, values + kBlock, max_) - values);
}

int Distribution::count_above(float logit) const {
  Ints count{};
  for (int index = 0; index < blocks(); ++index) {
    if (maxima_[index] <= logit) continue;
    for (int i = 0; i < kBlock; i += kLanes) count -= load_lanes(block(index) + i) > logit;
  }
  return count[0] + count[1] + count[2] + count[3];
}

std::span<Token> Distribution::top_k(int count) {
  // At least `count` tokens reach the maximum of the block with that rank, and seldom many more.
  float floor = std::numeric_limits<float>::lowest();
  if (count <= blocks()) {
    ranked_maxima_ = maxima_;
    std::ranges::nth_element(ranked_maxima_, ranked_maxima_.begin() + count - 1, std::greater());
    floor = std::max(floor, ranked_maxima_[count - 1]);
  }
  candidates_.clear();
  for (int index = 0; index < blocks(); ++index) {
    if (maxima_[index] < floor) continue;
    const float* values = block(index);
    for (int i = 0; i < kBlock; ++i) {
      if (values[i] >= floor) candidates_.push_back(index * kBlock + i);
    }
  }
  const auto kept = std::min<ptrdiff_t>(count, std::ssize(candidates_));
  std::ranges::nth_element(candidates_, candidates_.begin() + kept - 1, [this](Token a, Token b) {
    return logits_[a] != logits_[b] ? logits_[a] > logits_[b] : a < b;
  });
  return std::span(candidates_).first(kept);
}

double Distribution::exponentiate(float temperature, float floor) {
  floor = std::max({floor, max_ + kNegligibleLogWeight * temperature, std::numeric_limits<float>::lowest()});
  const float scale = std::numbers::log2e_v<float> / temperature;
  const float top = max_;
  weights_.resize(maxima_.size() * kBlock);
  sums_.assign(maxima_.size(), 0);
  double total = 0;
  for (int index = 0; index < blocks(); ++index) {
    if (maxima_[index] < floor) continue;
    const float* values = block(index);
    float* weights = &weights_[index * kBlock];
    Floats sum{};
    for (int i = 0; i < kBlock; i += kLanes) {
      const Floats logits = load_lanes(values + i);
      const Floats lanes = logits >= floor ? exp2_lanes((logits - top) * scale) : Floats{};
      std::memcpy(weights + i, &lanes, sizeof lanes);
      sum += lanes;
    }
    total += sums_[index] = sum_lanes(sum);
  }
  return total;
}

double Distribution::keep_likelier_than(Token token) {
  const float pivot = weights_[token];
  double total = 0;
  for (int index = 0; index < blocks(); ++index) {
    if (sums_[index] == 0) continue;
    Floats sum{};
    float* weights = &weights_[index * kBlock];
    for (int i = 0; i < kBlock && maxima_[index] > logits_[token]; i += kLanes) {
      Floats lanes = load_lanes(weights + i);
      lanes = lanes > pivot ? lanes : Floats{};
      std::memcpy(weights + i, &lanes, sizeof lanes);
      sum += lanes;
    }
    total += sums_[index] = sum_lanes(sum);
  }
  return total;
}

// Rounding may carry `mass` past the end, and the last token with a weight then stands.
Token Distribution::inverse_cdf(double mass) const {
  int chosen = 0;
  double before = 0;
  double running = 0;
  for (int index = 0; index < blocks() && running <= mass; ++index) {
    if (sums_[index] == 0) continue;
    chosen = index;
    before = running;
    running += sums_[index];
  }
  Token token = 0;
  for (Token next = chosen * kBlock; next < (chosen + 1) * kBlock && before <= mass; ++next) {
    if (weights_[next] == 0) continue;
    token = next;
    before += weights_[next];
  }
  return token;
}

void Distribution::prepare_proposals(float temperature) {
  running_maxima_.resize(maxima_.size());
  double total = 0;
  for (int index = 0; index < blocks(); ++index)
    running_maxima_[index] = total += weight(maxima_[index] - max_, temperature);
}

std::optional<Token> Distribution::propose(float temperature, double where, double which) const {
  const auto index = static_cast<int>(
      std::ranges::upper_bound(running_maxima_, where * running_maxima_.back()) - running_maxima_.begin());
  if (index == blocks()) return std::nullopt;
  const auto offset = static_cast<int>(which * kBlock);
  const double chance = which * kBlock - offset;
  if (chance >= weight(block(index)[offset] - maxima_[index], temperature)) return std::nullopt;
  return index * kBlock + offset;
}

const float* Distribution::block(int index) const {
  return index + 1 == blocks() ? tail_.data() : &logits_[index * kBlock];
}

}  // namespace sluice
