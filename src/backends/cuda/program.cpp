#include "backends/cuda/program.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/lowering.h"
#include "graph/extensions.h"

namespace sluice::cuda {
namespace {

constexpr int kAlignment = 256;
// Each takes the inputs of all recurrent ops, which is about a thirtieth of a Gated DeltaNet state.
constexpr int kMaxDraftRows = 64;

// Largest first, each at the lowest offset that no buffer of an overlapping lifetime has. Returns the total.
size_t assign_offsets(std::deque<Buffer>& all, int device, bool on_host) {
  std::vector<Buffer*> buffers;
  for (Buffer& buffer : all) {
    if (buffer.device == device && buffer.on_host == on_host && !buffer.shared_offset &&
        buffer.last_stage >= 0)
      buffers.push_back(&buffer);
  }
  std::ranges::sort(buffers, std::greater(), &Buffer::bytes);
  std::vector<const Buffer*> placed;  // by offset
  size_t total = 0;
  for (Buffer* buffer : buffers) {
    for (const Buffer* other : placed) {
      if (other->last_stage < buffer->first_stage || other->first_stage > buffer->last_stage) continue;
      if (buffer->offset + buffer->bytes <= other->offset) break;
      buffer->offset = std::max(buffer->offset, round_up(other->offset + other->bytes, kAlignment));
    }
    placed.insert(std::ranges::upper_bound(placed, buffer->offset, {}, &Buffer::offset), buffer);
    total = std::max(total, buffer->offset + buffer->bytes);
  }
  return total;
}

ModelPart with_devices(ModelPart part, const Graph& graph) {
  part.node_devices.resize(graph.nodes().size());
  return part;
}

}  // namespace

Program::Program(const Graph& graph, const Limits& limits, const Precision& precision,
                 std::span<const DeviceInfo> targets, ModelPart model_part, Program* drafts_for)
    : part(with_devices(std::move(model_part), graph)),
      offloaded_experts(choose_offloaded_experts(graph, precision, part.node_devices, part.offload_bytes)),
      is_pipelined(part.node_devices.back() > 0 && std::ranges::is_sorted(part.node_devices)),
      cache(drafts_for != nullptr
                ? drafts_for->cache
                : CachePlan(graph, precision, part.node_devices, static_cast<int>(targets.size()))),
      max_rows{limits.max_batch_tokens, limits.max_logit_rows, limits.max_batch_tokens},
      max_draft_rows(std::min(kMaxDraftRows, limits.max_logit_rows)),
      devices(targets.size()) {
  using enum Extension;
  if (const auto refusal = require_extensions(
          graph,
          {kActivation, kClampedGating, kGateRuns, kRopeLayout, kValueDim, kChunkedAttention, kLatentCache,
           kSoftCap, kAttentionRadius, kPositionBias, kConvOptions, kChannelDecay, kRouterScoring,
           kHashRouting, kUngatedExperts, kWeightOnInput, kShard},
          "the CUDA backend"))
    throw Unsupported(*refusal);
  const auto swap_weights = [&] {
    const int device = part.node_devices.front();
    if (drafts_for != nullptr) std::swap(devices[device].weights, drafts_for->devices[device].weights);
  };
  swap_weights();
  Lowering(graph, limits, precision, targets, *this).run();
  swap_weights();
  for (int device = 0; device < std::ssize(devices); ++device) {
    devices[device].activation_bytes = assign_offsets(buffers, device, false);
    devices[device].pinned_bytes = assign_offsets(buffers, device, true);
  }
  if (const Graph* head = graph.draft_head()) {
    ModelPart of_head{part.rank, part.ranks, part.vocab_size,
                      std::vector(head->nodes().size(), place_draft_head(graph, part.node_devices))};
    draft_head = std::make_shared<Program>(*head, draft_head_limits(limits), precision, targets,
                                           std::move(of_head), this);
  }
}

}  // namespace sluice::cuda
