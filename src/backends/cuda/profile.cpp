#include "backends/cuda/profile.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cuda/kernels/sampling.h"
#include "backends/cuda/partition.h"
#include "base/available_memory.h"
#include "executor/sharded_cache.h"

namespace sluice::cuda {
namespace {

// An estimate, which no GPU has confirmed.
constexpr size_t kNcclBytes = size_t{256} << 20;
// A Row, and its pages, ranges and attention work.
constexpr size_t kListBytesPerRow = 256;

// Staging grows to half as much again as it has to hold.
size_t with_slack(size_t bytes) { return bytes + bytes / 2; }

size_t list_bytes(const DeviceProgram& program, const CacheLayout& layout, const Limits& limits) {
  size_t embeddings = 0;
  for (const RowNeeds& needs : program.row_needs)
    embeddings = std::max<size_t>(embeddings, needs.embedding_width);
  const size_t block_tables =
      sizeof(BlockId) * limits.max_sequences * ceil_div(limits.max_context, kBlockTokens);
  return with_slack((embeddings * sizeof(float) + kListBytesPerRow) * limits.max_batch_tokens +
                    block_tables * layout.groups.size());
}

// A grammar's mask for each row, and a retained row for each sequence whose mask is late.
size_t sampler_bytes(size_t vocab_size, const Limits& limits) {
  const size_t row = vocab_size / 8 + sizeof(SampleTask) + sizeof(SampleResult);
  return with_slack(row * limits.max_logit_rows) + vocab_size * sizeof(float) * limits.max_sequences;
}

std::string division_note(const Partition& partition, const Parallelism& parallelism) {
  const Program& program = *partition.programs.front();
  const size_t stages = program.devices.size();
  std::string note;
  if (partition.why_unsharded)
    note = "there is no tensor parallelism, because " + *partition.why_unsharded + ", so ";
  if (program.part.ranks > 1) {
    note = fmt::format("tensor parallelism over {} ranks{}{}", program.part.ranks,
                       parallelism.expert_parallel ? ", with whole experts" : "", stages > 1 ? "; " : "");
  }
  if (stages == 1) return note;
  return note +
         fmt::format("the model is split by layers over {} {}", stages,
                     program.is_pipelined
                         ? "stages, which overlap in large steps"
                         : "devices, which take turns in each step: that adds their memory, not their speed");
}

std::string weights_text(const Weights& weights) {
  std::string formats;
  for (const auto& [name, bytes] : weights.formats())
    formats += (formats.empty() ? " (" : ", ") + bytes_text(bytes) + " as " + name;
  return bytes_text(weights.bytes()) + " of weights" + formats + (formats.empty() ? "" : ")");
}

}  // namespace

MemoryProfile profile_model(const Graph& graph, const Limits& limits, const RunnerOptions& options) {
  const Partition partition(graph, limits, options);
  MemoryProfile profile{.layout = partition.layout, .available_bytes = available_memory()};
  if (std::string note = division_note(partition, options.parallelism); !note.empty())
    profile.notes.push_back(std::move(note));
  const size_t ranks = partition.programs.size();
  profile.has_draft_head = std::ranges::all_of(
      partition.programs, [](const auto& program) { return program->draft_head != nullptr; });
  for (size_t index = 0; index < options.devices.size(); ++index) {
    const Program& program = *partition.programs[index % ranks];
    const int stage = static_cast<int>(index / ranks);
    const DeviceProgram& own = program.devices[stage];
    const Program::Output& logits = program.outputs.find(kMainOutput)->second;
    const bool samples = program.part.rank == 0 && logits.view.buffer->device == stage;
    size_t working = own.activation_bytes + list_bytes(own, partition.layout, limits) +
                     (samples ? sampler_bytes(logits.width, limits) : 0);
    if (program.draft_head) {
      const DeviceProgram& head = program.draft_head->devices[stage];
      const size_t previous_rows =
          sizeof(float) * program.outputs.find(kDraftHiddenStates)->second.width * limits.max_sequences;
      working += head.activation_bytes + list_bytes(head, partition.layout, draft_head_limits(limits)) +
                 with_slack(previous_rows);
    }
    const size_t nccl = program.part.ranks > 1 ? kNcclBytes : 0;
    const DeviceInfo& info = options.devices[index]->info();
    profile.weight_bytes += own.weights.bytes();
    profile.working_bytes += own.pinned_bytes;
    profile.devices.push_back({info.name, options.devices[index]->free_bytes(), info.total_bytes,
                               own.weights.bytes() + working + nccl,
                               cache_fraction(program.cache.parts[stage], partition.layout)});
    std::string note = fmt::format("{} ({}): {}, {} for activations", info.name, info.description,
                                   weights_text(own.weights), bytes_text(working));
    if (nccl > 0) note += fmt::format(", {} for NCCL", bytes_text(nccl));
    if (const double held = 100 * partition.layer_fractions[index]; held > 0 && held < 99.95)
      note += fmt::format(", {:.1f}% of the layers' weights", held);
    profile.notes.push_back(std::move(note));
  }

  for (const std::unique_ptr<Program>& program : partition.programs) {
    const MemoryProfile host =
        program->host_experts.profile(limits.max_batch_tokens, options.precision, options.pool);
    profile.offloaded_bytes += host.weight_bytes;
    profile.working_bytes += host.working_bytes;
  }
  profile.weight_bytes += profile.offloaded_bytes;
  if (profile.offloaded_bytes > 0) {
    profile.notes.push_back(fmt::format("{} of experts run on the CPU, on {} threads",
                                        bytes_text(profile.offloaded_bytes), options.pool->size()));
  }
  return profile;
}

}  // namespace sluice::cuda
