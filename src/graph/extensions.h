// Optional attributes of ops. A backend or a pass lists those that it implements, so that it cannot ignore
// one.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

#include "graph/graph.h"

namespace sluice {

enum class Extension {
  kActivation,        // kRelu2 and those after it
  kClampedGating,     // a Gating::Form other than kGptOss
  kGateRuns,          // Glu with a gate that is neither one column nor as wide as `up`
  kRopeLayout,        // Rope::first, Rope::interleaved and RopeCosSin::position_offset
  kValueDim,          // KvCache::value_dim
  kChunkedAttention,  // KvCache::chunked
  kLatentCache,       // KvCache::values and KvCache::compress_ratio
  kSoftCap,
  kAttentionRadius,
  kPositionBias,
  kConvOptions,  // CausalConv's bias, activation and dilation
  kChannelDecay,
  kRouterScoring,  // TopKRouter's scoring, correction bias and groups
  kHashRouting,
  kUngatedExperts,
  kWeightOnInput,
  kShard,  // Embed::vocab_size and Experts::total_experts, which only the sharding pass and backends set
};

// "`who` cannot run this model's ...", if the graph has an extension that is not among `implemented`.
std::optional<std::string> require_extensions(const Graph& graph,
                                              std::initializer_list<Extension> implemented,
                                              std::string_view who);

}  // namespace sluice
