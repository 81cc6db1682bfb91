// CausalConv, GatedDelta and SelectiveScan.
#include <algorithm>
#include <limits>

#include "backends/cuda/stages/sequences.h"

namespace sluice::cuda {
namespace {

constexpr int kConvRowsPerBlock = 32;

void lower_conv(Lowering& lowering, int index, const op::CausalConv& conv) {
  const int channels = lowering.node(index).width;
  std::vector<float> by_tap(conv.weight.size());
  for (size_t i = 0; i < by_tap.size(); ++i)
    by_tap[i % conv.taps * channels + i / conv.taps] = conv.weight[i];
  const Constant weight = lowering.device().weights.add(by_tap);
  const Constant bias = lowering.device().weights.add(conv.bias);
  const View input = lowering.input(lowering.node(index).inputs[0]);
  const View output = lowering.output(index);
  add_recurrent_stage(lowering, index, {{input}, output},
                      [=, sequences = Sequences(lowering, index), taps = conv.taps, dilation = conv.dilation,
                       activation = gating_params({conv.activation}).activation](
                          const Launch& launch, const RecurrentOperands& operands) {
                        static const Kernel kernel{"recurrent", "causal_conv"};
                        const ConvParams params{sequences.list(launch),
                                                sequences.state(launch),
                                                launch.rows_of(operands.inputs[0]),
                                                launch.rows_of(operands.output),
                                                launch.constant(weight),
                                                launch.constant(bias),
                                                channels,
                                                taps,
                                                dilation,
                                                activation};
                        const int longest = std::max(1, launch.rows + 1 - launch.bounds.sequences);
                        launch.run({kernel,
                                    {ceil_div(channels, kConvThreads), launch.bounds.sequences,
                                     std::min(ceil_div(longest, kConvRowsPerBlock),
                                              std::max(4, 64 / launch.bounds.sequences))},
                                    kConvThreads,
                                    0,
                                    &params});
                      });
}

// `shape` has all but the addresses.
void lower_scan(Lowering& lowering, int index, const ScanParams& shape, const std::vector<float>& decay_rate,
                const std::vector<float>& dt_bias, const std::vector<float>& skip) {
  const auto* size = std::ranges::lower_bound(kScanKeyDims, shape.key_dim);
  if (size == std::end(kScanKeyDims))
    lowering.refuse("a state of " + std::to_string(shape.key_dim) + " columns");
  const Node& node = lowering.node(index);
  Weights& weights = lowering.device().weights;
  const std::array constants = {weights.add(decay_rate), weights.add(dt_bias), weights.add(skip)};
  const View input = lowering.input(node.inputs[0]);
  const View time_steps = lowering.input(node.inputs[1]);
  const View betas = node.inputs.size() > 2 ? lowering.input(node.inputs[2]) : View{};
  const View output = lowering.output(index);
  const auto* delta = std::get_if<op::GatedDelta>(&node.op);
  const bool in_chunks = delta != nullptr && is_chunked(*delta, lowering.precision);
  const Kernel kernel =
      in_chunks ? Kernel{"gated_delta", "gated_delta"} : Kernel{"recurrent", "scan_" + std::to_string(*size)};
  add_recurrent_stage(
      lowering, index, {{input, time_steps, betas}, output},
      [=, sequences = Sequences(lowering, index), heads = node.width / shape.value_dim](
          const Launch& launch, const RecurrentOperands& operands) {
        ScanParams params = shape;
        params.sequences = sequences.list(launch);
        params.state = sequences.state(launch);
        params.input = launch.rows_of(operands.inputs[0]);
        params.time_steps = launch.rows_of(operands.inputs[1]);
        params.betas = launch.rows_of(operands.inputs[2]);
        params.output = launch.rows_of(operands.output);
        params.decay_rate = launch.constant(constants[0]);
        params.dt_bias = launch.constant(constants[1]);
        params.skip = launch.constant(constants[2]);
        if (in_chunks)
          return launch.run({kernel, {heads, launch.bounds.sequences, 1}, kDeltaThreads, 0, &params});
        launch.run({kernel,
                    {ceil_div(shape.value_dim, kScanColumns), heads, launch.bounds.sequences},
                    kScanThreads,
                    0,
                    &params});
      });
}

}  // namespace

void lower_recurrent(Lowering& lowering, int index) {
  using enum ScanParams::Kind;
  const Op& op = lowering.node(index).op;
  if (const auto* conv = std::get_if<op::CausalConv>(&op)) {
    lower_conv(lowering, index, *conv);
  } else if (const auto* delta = std::get_if<op::GatedDelta>(&op)) {
    const int keys = delta->key_heads * delta->key_dim;
    lower_scan(lowering, index,
               {.kind = delta->channel_decay ? kChannelDelta : kGatedDelta,
                .keys_at = keys,
                .values_at = 2 * keys,
                .key_dim = delta->key_dim,
                .value_dim = delta->value_dim,
                .heads_per_key = delta->value_heads / delta->key_heads,
                .dt_max = std::numeric_limits<float>::infinity()},
               delta->decay_rate, delta->dt_bias, {});
  } else {
    const auto& scan = std::get<op::SelectiveScan>(op);
    const int values = scan.heads * scan.head_dim;
    lower_scan(lowering, index,
               {.kind = kSelectiveScan,
                .queries_at = values + scan.groups * scan.state_dim,
                .keys_at = values,
                .key_dim = scan.state_dim,
                .value_dim = scan.head_dim,
                .heads_per_key = scan.heads / scan.groups,
                .dt_min = scan.dt_min,
                .dt_max = scan.dt_max},
               scan.decay_rate, scan.dt_bias, scan.skip);
  }
}

}  // namespace sluice::cuda
