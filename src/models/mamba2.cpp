#include "models/mamba2.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "models/layer_settings.h"

namespace sluice::models {
namespace {

// Far above any model's, and low enough that no product of two overflows.
constexpr int kMaxSize = 1 << 12;

op::SelectiveScan scan_settings(const Config& config) {
  op::SelectiveScan scan{.heads = config.integer("mamba_num_heads", 1, kMaxSize),
                         .head_dim = config.integer("mamba_head_dim", 1, kMaxSize),
                         .groups = config.integer("n_groups", 1, kMaxSize),
                         .state_dim = config.integer("ssm_state_size", 1, kMaxSize)};
  if (scan.heads % scan.groups != 0)
    config.refuse("n_groups", "a divisor of the " + std::to_string(scan.heads) + " Mamba heads");
  if (!config.has("time_step_limit")) return scan;
  const std::vector<double> limits = config.numbers("time_step_limit");
  if (limits.size() != 2 || limits[0] < 0 || limits[0] > limits[1])
    config.refuse("time_step_limit", "a lower and an upper limit");
  scan.dt_min = static_cast<float>(std::min(limits[0], 1e30));
  scan.dt_max = static_cast<float>(std::min(limits[1], 1e30));
  return scan;
}

}  // namespace

op::CausalConv load_causal_conv(const Builder& b, const std::string& module, int channels,
                                std::string_view taps_key, Activation activation, bool has_bias) {
  const int taps = b.config.integer(taps_key, 2, op::CausalConv::kMaxTaps);
  op::CausalConv conv{.taps = taps,
                      .weight = b.weights.floats(module + ".weight", {channels, 1, taps}),
                      .activation = activation};
  // A GGUF file has no key for it.
  if (b.weights.is_gguf() ? b.weights.has(module + ".bias") : has_bias)
    conv.bias = b.weights.floats(module + ".bias", {channels});
  return conv;
}

std::vector<float> load_decay_rates(const Builder& b, const std::string& name, int heads) {
  std::vector<float> rates = b.weights.floats(name, {heads});
  // GGUF has -exp(A_log).
  for (float& rate : rates) rate = b.weights.is_gguf() ? std::abs(rate) : std::exp(rate);
  return rates;
}

Value mamba2_mixer(Builder& b, Value x, const std::string& prefix) {
  op::SelectiveScan scan = scan_settings(b.config);
  const int inner = scan.heads * scan.head_dim;
  const int channels = inner + 2 * scan.groups * scan.state_dim;
  const int groups = scan.groups;
  const LinearWeights in_proj = b.load_linear(prefix + "in_proj", inner + channels + scan.heads, x.width);
  const Value gate = b.apply(in_proj.select_outputs(0, inner), x);
  Value xbc = b.apply(in_proj.select_outputs(inner, channels), x);
  const Value dt = b.apply(in_proj.select_outputs(inner + channels, scan.heads), x);
  xbc = b.graph.add(load_causal_conv(b, prefix + "conv1d", channels, "conv_kernel",
                                     b.activation("mamba_hidden_act"), b.config.flag("use_conv_bias", true)),
                    {xbc});

  scan.decay_rate = load_decay_rates(b, prefix + "A_log", scan.heads);
  scan.dt_bias = b.weights.floats(prefix + "dt_bias", {scan.heads});
  scan.skip = b.weights.floats(prefix + "D", {scan.heads});
  Value y = b.glu(Activation::kSilu, gate, b.graph.add(std::move(scan), {xbc, dt}));
  // Each group is normalized alone, but every column has a weight of its own.
  y = b.graph.add(b.rms(inner / groups), {y});
  const Shape norm_shape = b.weights.is_gguf() ? Shape{groups, inner / groups} : Shape{inner};
  y = b.graph.add(op::Affine{b.weights.floats(prefix + "norm.weight", norm_shape)}, {y});
  return b.linear(y, prefix + "out_proj", x.width);
}

void translate_gguf_mamba2_config(Config& config) {
  config.copy("mamba_num_heads", config, "ssm.time_step_rank");
  config.set_number("mamba_head_dim", config.positive("ssm.inner_size") / config.size("ssm.time_step_rank"));
  config.copy("ssm_state_size", config, "ssm.state_size");
  config.copy("n_groups", config, "ssm.group_count");
  config.copy("conv_kernel", config, "ssm.conv_kernel");
}

void translate_gguf_layer_types(Config& config, std::string_view other_type) {
  std::vector<std::string> types;
  double kv_heads = 0;
  for (int i = 0; i < config.size("num_hidden_layers"); ++i) {
    const double own = layer_number(config, "attention.head_count_kv", i);
    if (own != 0 && kv_heads != 0 && own != kv_heads)
      config.refuse("attention.head_count_kv", "the same in all attention layers", "use another model");
    kv_heads = std::max(kv_heads, own);
    types.emplace_back(own != 0 ? "full_attention" : other_type);
  }
  config.set_number("num_key_value_heads", std::max(kv_heads, 1.0));
  config.set_words("layer_types", types);
}

}  // namespace sluice::models
