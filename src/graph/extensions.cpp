#include "graph/extensions.h"

#include <algorithm>
#include <vector>

#include "graph/op_info.h"

namespace sluice {
namespace {

using enum Extension;

struct Use {
  bool is_used;
  Extension extension;
  std::string_view name;
};

Use use_of(Activation activation) {
  return {activation >= Activation::kRelu2, kActivation,
          activation == Activation::kRelu2      ? "squared ReLU"
          : activation == Activation::kSoftplus ? "softplus"
          : activation == Activation::kIdentity ? "no activation"
                                                : "a signed square root"};
}

Use use_of(const Gating& gating) {
  return {gating.limit != 0 && gating.form != Gating::Form::kGptOss, kClampedGating, "a clamped gate"};
}

Use use_of(const op::Attention& op) { return {op.soft_cap != 0, kSoftCap, "a soft cap"}; }

struct Uses {
  using List = std::vector<Use>;

  List operator()(const op::Embed& op) const {
    return {{op.vocab_size != 0, kShard, "only some of its rows"}};
  }
  List operator()(const op::Activate& op) const { return {use_of(op.activation)}; }

  List operator()(const op::Glu& op) const {
    const int gates = node.inputs[0].width;
    return {use_of(op.gating.activation),
            use_of(op.gating),
            {gates != 1 && gates != node.width, kGateRuns, "a gate for each head"}};
  }

  List operator()(const op::RopeCosSin& op) const {
    return {{op.position_offset != 0, kRopeLayout, "shifted positions"}};
  }
  List operator()(const op::MRope& op) const { return (*this)(op.angles); }
  List operator()(const op::Rope& op) const {
    return {{op.first != 0, kRopeLayout, "unrotated first columns"},
            {op.interleaved, kRopeLayout, "interleaved pairs"}};
  }

  List operator()(const op::KvWrite& op) const {
    const KvCache& cache = graph.caches()[op.cache];
    return {{cache.values != KvCache::Values::kSeparate || cache.compress_ratio != 1, kLatentCache,
             "a latent cache (MLA)"},
            {cache.value_dim != cache.head_dim, kValueDim, "keys and values of different sizes"},
            {cache.chunked, kChunkedAttention, "chunked attention"}};
  }

  List operator()(const op::Attention& op) const { return {use_of(op)}; }
  List operator()(const op::SparseAttention& op) const { return {use_of(op.attention)}; }

  List operator()(const op::MaskedAttention& op) const {
    return {use_of(op.attention),
            {op.radius != 0, kAttentionRadius, "a bidirectional window"},
            {!op.position_bias.empty(), kPositionBias, "a relative position bias"}};
  }

  List operator()(const op::CausalConv& op) const {
    return {{!op.bias.empty(), kConvOptions, "a bias"},
            {op.activation != Activation::kSilu, kConvOptions, "no SiLU"},
            {op.dilation != 1, kConvOptions, "dilation"}};
  }

  List operator()(const op::GatedDelta& op) const {
    return {{op.channel_decay, kChannelDecay, "a decay for each channel"}};
  }

  List operator()(const op::TopKRouter& op) const {
    return {{op.scoring != op::TopKRouter::Scoring::kSoftmax, kRouterScoring, "scores other than a softmax"},
            {!op.correction_bias.empty(), kRouterScoring, "a correction bias"},
            {op.top_groups != op.groups, kRouterScoring, "expert groups"},
            {node.inputs.size() > 1, kHashRouting, "hash routing"}};
  }

  List operator()(const op::Experts& op) const {
    return {use_of(op.gating.activation),
            use_of(op.gating),
            {!op.experts.front().gate.weight, kUngatedExperts, "no gate"},
            {op.weight_on_input, kWeightOnInput, "router weights on its input"},
            {op.total_experts != 0, kShard, "only some of its experts"}};
  }

  template <typename Other>
  List operator()(const Other&) const {
    return {};
  }

  const Graph& graph;
  const Node& node;
};

}  // namespace

std::optional<std::string> require_extensions(const Graph& graph,
                                              std::initializer_list<Extension> implemented,
                                              std::string_view who) {
  for (const Node& node : graph.nodes()) {
    for (const Use& use : std::visit(Uses{graph, node}, node.op)) {
      if (use.is_used && std::ranges::find(implemented, use.extension) == implemented.end()) {
        return std::string(who) + " cannot run this model's " + std::string(info(node.op).name) +
               " op with " + std::string(use.name);
      }
    }
  }
  return std::nullopt;
}

}  // namespace sluice
