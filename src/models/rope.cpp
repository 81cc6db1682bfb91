#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

namespace sluice::models {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;

// Versions of transformers keep the same setting under rope_scaling, under rope_parameters or at the top
// level.
class RopeParameters {
 public:
  RopeParameters(const Config& config, std::string_view layer_type) : config_(config) {
    const Config parameters = config.child("rope_parameters");
    const bool is_keyed = !layer_type.empty() && parameters.has(layer_type);
    // In models with both layer types, rope_scaling applies only to the full-attention layers.
    if (layer_type != "sliding_attention") sections_.push_back(config.child("rope_scaling"));
    sections_.push_back(is_keyed ? parameters.child(layer_type) : parameters);
    if (layer_type == "sliding_attention") theta_key_ = "rope_local_base_freq";
  }

  // The object that has the key, or else the one that should.
  const Config& section_with(std::string_view key) const {
    const auto found =
        std::ranges::find_if(sections_, [&](const Config& section) { return section.has(key); });
    if (found != sections_.end()) return *found;
    return sections_.front().keys().empty() ? sections_.back() : sections_.front();
  }

  bool has(std::string_view key) const { return section_with(key).has(key); }
  double positive(std::string_view key) const { return section_with(key).positive(key); }
  double positive(std::string_view key, double fallback) const {
    return section_with(key).positive(key, fallback);
  }

  std::string type() const {
    for (const Config& section : sections_) {
      for (const char* key : {"rope_type", "type"}) {
        if (section.has(key)) return section.word(key);
      }
    }
    return "default";
  }

  [[noreturn]] void refuse_type() const {
    const char* key = sections_.front().has("type") || !has("rope_type") ? "type" : "rope_type";
    section_with(key).refuse(key, "default, linear, dynamic, yarn, longrope, llama3 or proportional",
                             "choose one with --hf-overrides or use another model");
  }

  [[noreturn]] void refuse_extreme() const {
    config_.refuse(config_.has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                   "a scaling whose frequencies and gain stay below 1e6");
  }

  double theta() const {
    const bool is_nested = has("rope_theta");
    const Config& section = is_nested ? section_with("rope_theta") : config_;
    const std::string_view key = is_nested ? "rope_theta" : theta_key_;
    if (section.positive(key) <= 1) section.refuse(key, "above 1");
    return section.positive(key);
  }

  int rotary_dim(int head_dim) const {
    constexpr std::string_view kKey = "partial_rotary_factor";
    const Config& section = has(kKey) ? section_with(kKey) : config_;
    // The epsilon keeps a factor such as 0.3 from rounding down.
    const double width = std::floor(section.positive(kKey, 1) * head_dim + 1e-6);
    if (width < 2 || width > head_dim) section.refuse(kKey, "at most 1, and large enough to turn one pair");
    return static_cast<int>(width);
  }

  int original_max_position() const {
    constexpr std::string_view kKey = "original_max_position_embeddings";
    return config_.size(kKey, section_with(kKey).size(kKey, config_.size("max_position_embeddings")));
  }

 private:
  const Config& config_;
  std::vector<Config> sections_;
  std::string_view theta_key_ = "rope_theta";
};

// Kept in f64 until the scaling has been applied.
struct ScaledRope {
  std::vector<double> inv_freq;
  double scale = 1;
  double context = 0;
};

std::vector<double> default_inv_freq(double theta, int pairs, int width) {
  std::vector<double> inv_freq(pairs);
  for (int i = 0; i < pairs; ++i) inv_freq[i] = std::pow(theta, -2.0 * i / width);
  return inv_freq;
}

void scale_linear(double factor, ScaledRope& rope) {
  for (double& frequency : rope.inv_freq) frequency /= factor;
}

// Dynamic NTK. Cached keys cannot follow a base that grows with the sequence, so it is fixed for
// max_model_len.
void scale_dynamic(const RopeParameters& parameters, int max_model_len, ScaledRope& rope) {
  const double factor = parameters.positive("factor");
  const double trained = rope.context;
  rope.context = std::max(trained, std::min<double>(max_model_len, trained * factor));
  const int pairs = static_cast<int>(rope.inv_freq.size());
  const double growth =
      std::pow(factor * rope.context / trained - (factor - 1), pairs / std::max(pairs - 1.0, 1.0));
  rope.inv_freq = default_inv_freq(parameters.theta() * growth, pairs, 2 * pairs);
}

void scale_llama3(const RopeParameters& parameters, ScaledRope& rope) {
  const double factor = parameters.positive("factor");
  const double low = parameters.positive("low_freq_factor");
  const double high = parameters.positive("high_freq_factor");
  for (double& frequency : rope.inv_freq) {
    const double rotations = parameters.original_max_position() * frequency / kTwoPi;
    const double smooth = rotations <= low ? 0 : rotations >= high ? 1 : (rotations - low) / (high - low);
    frequency *= smooth + (1 - smooth) / factor;
  }
}

void scale_yarn(const RopeParameters& parameters, ScaledRope& rope) {
  const double original = parameters.original_max_position();
  const double factor = parameters.positive("factor", rope.context / original);
  const auto pairs = static_cast<double>(rope.inv_freq.size());
  const auto correction_dim = [&](double rotations) {
    return pairs * std::log(original / (rotations * kTwoPi)) / std::log(parameters.theta());
  };
  double low = correction_dim(parameters.positive("beta_fast", 32));
  double high = correction_dim(parameters.positive("beta_slow", 1));
  if (parameters.section_with("truncate").flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  if (low == high) high += 0.001;
  for (size_t i = 0; i < rope.inv_freq.size(); ++i) {
    const double ramp = std::clamp((i - low) / (high - low), 0.0, 1.0);
    rope.inv_freq[i] *= 1 - ramp + ramp / factor;
  }
  const auto yarn_mscale = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const double mscale = parameters.section_with("mscale").positive_or_zero("mscale");
  const double mscale_all_dim = parameters.section_with("mscale_all_dim").positive_or_zero("mscale_all_dim");
  rope.scale = parameters.positive("attention_factor", mscale > 0 && mscale_all_dim > 0
                                                           ? yarn_mscale(mscale) / yarn_mscale(mscale_all_dim)
                                                           : yarn_mscale(1));
  rope.context = std::max(rope.context, original * factor);
}

// As in scale_dynamic, the long or the short factors are chosen once, from max_model_len.
void scale_longrope(const RopeParameters& parameters, int max_model_len, ScaledRope& rope) {
  const double original = parameters.original_max_position();
  const char* key =
      (max_model_len > 0 ? max_model_len : rope.context) > original ? "long_factor" : "short_factor";
  const std::vector<double> factors = parameters.section_with(key).numbers(key);
  if (factors.size() != rope.inv_freq.size() || std::ranges::min(factors) <= 0) {
    parameters.section_with(key).refuse(
        key, "a list of " + std::to_string(rope.inv_freq.size()) + " positive numbers");
  }
  for (size_t i = 0; i < factors.size(); ++i) rope.inv_freq[i] /= factors[i];
  const double factor = parameters.positive("factor", rope.context / original);
  const double mscale = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(std::max(original, 2.0)));
  rope.scale = parameters.positive("attention_factor", mscale);
}

}  // namespace

RopeSettings read_rope(const Config& config, int head_dim, int max_model_len, std::string_view layer_type) {
  const RopeParameters parameters(config, layer_type);
  const std::string type = parameters.type();
  const int rotary_dim = parameters.rotary_dim(head_dim);
  // Proportional RoPE spaces its pairs and frequencies as if the whole head were rotated.
  const bool is_proportional = type == "proportional";
  const int width = is_proportional ? head_dim : rotary_dim;
  // Elsewhere transformers rounds an odd rotary_dim up to whole pairs.
  const int pairs = (rotary_dim + (is_proportional ? 0 : 1)) / 2;
  ScaledRope rope{.inv_freq = default_inv_freq(parameters.theta(), pairs, width),
                  .context = static_cast<double>(config.size("max_position_embeddings"))};
  if (type == "linear") {
    scale_linear(parameters.positive("factor"), rope);
    rope.context *= std::max(1.0, parameters.positive("factor"));
  } else if (is_proportional) {
    scale_linear(parameters.positive("factor", 1), rope);
  } else if (type == "dynamic") {
    scale_dynamic(parameters, max_model_len, rope);
  } else if (type == "llama3") {
    scale_llama3(parameters, rope);
  } else if (type == "yarn") {
    scale_yarn(parameters, rope);
  } else if (type == "longrope" || type == "su") {
    scale_longrope(parameters, max_model_len, rope);
  } else if (type != "default" && type != "mrope") {  // on text, M-RoPE equals plain RoPE
    parameters.refuse_type();
  }
  // Anything that overflows would make every logit NaN.
  const auto is_usable = [](double value) { return value >= 0 && value < 1e6; };
  if (!is_usable(rope.scale) || !std::ranges::all_of(rope.inv_freq, is_usable)) parameters.refuse_extreme();
  return {{{rope.inv_freq.begin(), rope.inv_freq.end()}, static_cast<float>(rope.scale)},
          {head_dim, (width + 1) / 2},
          static_cast<int>(std::min<double>(rope.context, Config::kMaxSize))};
}

Config rope_section(const Config& config, std::string_view key) {
  return RopeParameters(config, "").section_with(key);
}

}  // namespace sluice::models
