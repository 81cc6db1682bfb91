#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <string>
#include <vector>

namespace sluice::models {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Generations of transformers keep the same setting in different places.
class Parameters {
 public:
  Parameters(const Config& config, std::string_view layer_type) : config_(config) {
    const Config parameters = config.child("rope_parameters");
    const bool is_keyed = !layer_type.empty() && parameters.has(layer_type);
    // Where layers differ, the older keys describe the full ones.
    if (layer_type != "sliding_attention") places_.push_back(config.child("rope_scaling"));
    places_.push_back(is_keyed ? parameters.child(layer_type) : parameters);
    if (layer_type == "sliding_attention") theta_key_ = "rope_local_base_freq";
  }

  // The object that has the key, or else the one that should.
  const Config& holder(std::string_view key) const {
    const auto found = std::ranges::find_if(places_, [&](const Config& place) { return place.has(key); });
    if (found != places_.end()) return *found;
    return places_.front().keys().empty() ? places_.back() : places_.front();
  }

  bool has(std::string_view key) const { return holder(key).has(key); }
  double positive(std::string_view key) const { return holder(key).positive(key); }
  double positive(std::string_view key, double fallback) const { return holder(key).positive(key, fallback); }

  std::string type() const {
    for (const Config& place : places_) {
      for (const char* key : {"rope_type", "type"}) {
        if (place.has(key)) return place.word(key);
      }
    }
    return "default";
  }

  [[noreturn]] void refuse_type() const {
    const char* key = places_.front().has("type") || !has("rope_type") ? "type" : "rope_type";
    holder(key).refuse(key, "default, linear, dynamic, yarn, longrope, llama3 or proportional",
                       "choose one with --hf-overrides or use another model");
  }

  [[noreturn]] void refuse_extreme() const {
    config_.refuse(config_.has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                   "a scaling whose frequencies and gain stay below 1e6");
  }

  double theta() const {
    const bool is_nested = has("rope_theta");
    const Config& place = is_nested ? holder("rope_theta") : config_;
    const std::string_view key = is_nested ? "rope_theta" : theta_key_;
    if (place.positive(key) <= 1) place.refuse(key, "above 1");
    return place.positive(key);
  }

  int turned_pairs(int head_dim) const {
    constexpr std::string_view kKey = "partial_rotary_factor";
    const Config& place = has(kKey) ? holder(kKey) : config_;
    // The small addition keeps a share such as 0.3 from rounding down.
    const double width = std::floor(place.positive(kKey, 1) * head_dim + 1e-6);
    if (width < 2 || width > head_dim) place.refuse(kKey, "at most 1, and large enough to turn one pair");
    return static_cast<int>(width) / 2;
  }

  int original_context() const {
    constexpr std::string_view kKey = "original_max_position_embeddings";
    return config_.size(kKey, holder(kKey).size(kKey, config_.size("max_position_embeddings")));
  }

 private:
  const Config& config_;
  std::vector<Config> places_;
  std::string_view theta_key_ = "rope_theta";
};

// Frequencies in f64, while a scaling works on them.
struct Spectrum {
  std::vector<double> frequencies;
  double scale = 1;
  double context = 0;
};

std::vector<double> geometric(double theta, int pairs, int width) {
  std::vector<double> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::pow(theta, -2.0 * i / width);
  return frequencies;
}

void slow_down(double factor, Spectrum& spectrum) {
  for (double& frequency : spectrum.frequencies) frequency /= factor;
}

// Cached keys cannot follow a base that grows with the sequence, so it is set once, for the context served.
void scale_dynamic(const Parameters& parameters, int asked, Spectrum& spectrum) {
  const double factor = parameters.positive("factor");
  const double trained = spectrum.context;
  spectrum.context = std::max(trained, std::min<double>(asked, trained * factor));
  const int pairs = static_cast<int>(spectrum.frequencies.size());
  const double growth =
      std::pow(factor * spectrum.context / trained - (factor - 1), pairs / std::max(pairs - 1.0, 1.0));
  spectrum.frequencies = geometric(parameters.theta() * growth, pairs, 2 * pairs);
}

void scale_llama3(const Parameters& parameters, Spectrum& spectrum) {
  const double factor = parameters.positive("factor");
  const double low = parameters.positive("low_freq_factor");
  const double high = parameters.positive("high_freq_factor");
  for (double& frequency : spectrum.frequencies) {
    const double turns = parameters.original_context() * frequency / kTurn;
    const double kept = turns <= low ? 0 : turns >= high ? 1 : (turns - low) / (high - low);
    frequency *= kept + (1 - kept) / factor;
  }
}

void scale_yarn(const Parameters& parameters, Spectrum& spectrum) {
  const double original = parameters.original_context();
  const double factor = parameters.positive("factor", spectrum.context / original);
  const auto pairs = static_cast<double>(spectrum.frequencies.size());
  const auto pair_with_turns = [&](double turns) {
    return pairs * std::log(original / (turns * kTurn)) / std::log(parameters.theta());
  };
  double low = pair_with_turns(parameters.positive("beta_fast", 32));
  double high = pair_with_turns(parameters.positive("beta_slow", 1));
  if (parameters.holder("truncate").flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  if (low == high) high += 0.001;
  for (size_t i = 0; i < spectrum.frequencies.size(); ++i) {
    const double slowed = std::clamp((i - low) / (high - low), 0.0, 1.0);
    spectrum.frequencies[i] *= 1 - slowed + slowed / factor;
  }
  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double above = parameters.holder("mscale").positive_or_zero("mscale");
  const double below = parameters.holder("mscale_all_dim").positive_or_zero("mscale_all_dim");
  spectrum.scale =
      parameters.positive("attention_factor", above > 0 && below > 0 ? gain(above) / gain(below) : gain(1));
  spectrum.context = std::max(spectrum.context, original * factor);
}

// Like scale_dynamic, this chooses once, for the context served.
void scale_longrope(const Parameters& parameters, int asked, Spectrum& spectrum) {
  const double original = parameters.original_context();
  const char* key = (asked > 0 ? asked : spectrum.context) > original ? "long_factor" : "short_factor";
  const std::vector<double> factors = parameters.holder(key).numbers(key);
  if (factors.size() != spectrum.frequencies.size() || std::ranges::min(factors) <= 0) {
    parameters.holder(key).refuse(
        key, "a list of " + std::to_string(spectrum.frequencies.size()) + " positive numbers");
  }
  for (size_t i = 0; i < factors.size(); ++i) spectrum.frequencies[i] /= factors[i];
  const double factor = parameters.positive("factor", spectrum.context / original);
  const double gain = factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(std::max(original, 2.0)));
  spectrum.scale = parameters.positive("attention_factor", gain);
}

}  // namespace

RopeSettings read_rope(const Config& config, int head_dim, int context, std::string_view layer_type) {
  const Parameters parameters(config, layer_type);
  const std::string type = parameters.type();
  const int pairs = parameters.turned_pairs(head_dim);
  // A proportional rope spaces its pairs and frequencies as if the whole head turned.
  const int width = type == "proportional" ? head_dim : 2 * pairs;
  Spectrum spectrum{.frequencies = geometric(parameters.theta(), pairs, width),
                    .context = static_cast<double>(config.size("max_position_embeddings"))};
  if (type == "linear") {
    slow_down(parameters.positive("factor"), spectrum);
    spectrum.context *= std::max(1.0, parameters.positive("factor"));
  } else if (type == "proportional") {
    slow_down(parameters.positive("factor", 1), spectrum);
  } else if (type == "dynamic") {
    scale_dynamic(parameters, context, spectrum);
  } else if (type == "llama3") {
    scale_llama3(parameters, spectrum);
  } else if (type == "yarn") {
    scale_yarn(parameters, spectrum);
  } else if (type == "longrope") {
    scale_longrope(parameters, context, spectrum);
  } else if (type != "default" && type != "mrope") {  // text moves all of mrope's axes together
    parameters.refuse_type();
  }
  // Anything that overflows would make every logit NaN.
  const auto is_usable = [](double value) { return value >= 0 && value < 1e6; };
  if (!is_usable(spectrum.scale) || !std::ranges::all_of(spectrum.frequencies, is_usable))
    parameters.refuse_extreme();
  return {{{spectrum.frequencies.begin(), spectrum.frequencies.end()}, static_cast<float>(spectrum.scale)},
          {head_dim, width / 2},
          static_cast<int>(std::min<double>(spectrum.context, Config::kMaxSize))};
}

}  // namespace sluice::models
