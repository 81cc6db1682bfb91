// Divides the cache's memory among its pools.
#include <cmath>
#include <stdexcept>

#include "engine/cache/geometry.h"
#include "engine/engine.h"

namespace sluice::engine {
namespace {

// Spare memory is divided as conversations of this length, with this many checkpoints, would use it.
constexpr int kTypicalLength = 8192;
constexpr int kTypicalCheckpoints = 3;
constexpr int kMaxPoolSize = 1 << 20;
constexpr int kMinLogitRows = 64;

// The size of each pool for one sequence and its checkpoints. Resuming takes one block more, to copy from.
std::vector<int> sequence_blocks(const Geometry& geometry, int length, int chunk, int checkpoints) {
  std::vector<int> blocks;
  for (int group = 0; group < geometry.groups(); ++group) {
    const int windows = std::max(1, checkpoints) * geometry.span(group, length) + pages_for(chunk);
    blocks.push_back(std::min(pages_for(length), windows) + 1);
  }
  blocks.push_back(geometry.has_state() ? checkpoints + 2 : 0);
  return blocks;
}

size_t total_bytes(const Geometry& geometry, const std::vector<int>& blocks) {
  size_t bytes = 0;
  for (int pool = 0; pool < geometry.pools(); ++pool) bytes += blocks[pool] * geometry.block_bytes(pool);
  return bytes;
}

std::string size_text(size_t bytes) {
  if (bytes < size_t{10} << 20) return std::to_string(bytes) + " bytes";
  return std::to_string((bytes + (1 << 20) - 1) >> 20) + " MiB";
}

[[noreturn]] void throw_too_small(const CacheLayout& layout, int length, int chunk, size_t cache_bytes) {
  const auto needed = [&](int tokens) {
    const Geometry geometry(layout, tokens);
    return total_bytes(geometry, sequence_blocks(geometry, tokens, chunk, 0));
  };
  int fitting = length / kPageTokens * kPageTokens;
  while (fitting > 0 && needed(fitting) > cache_bytes) fitting -= kPageTokens;
  throw std::runtime_error("one sequence of " + std::to_string(length) + " tokens needs " +
                           size_text(needed(length)) + " of KV cache, and there are " +
                           size_text(cache_bytes) + "; raise --kv-cache-memory-bytes" +
                           (fitting > 0 ? " or lower --max-model-len to " + std::to_string(fitting) : ""));
}

}  // namespace

Limits plan_limits(const CacheLayout& layout, const Options& options, size_t cache_bytes) {
  const int length = options.max_model_len;
  const int chunk = options.max_num_batched_tokens;
  for (const auto& [flag, value] : {std::pair{"--max-model-len", length},
                                    {"--max-num-batched-tokens", chunk},
                                    {"--max-num-seqs", options.max_num_seqs}}) {
    if (value < 1) throw std::runtime_error(flag + (" must be at least 1, not " + std::to_string(value)));
  }
  const Geometry geometry(layout, length);
  std::vector<int> blocks = sequence_blocks(geometry, length, chunk, 0);
  const size_t least = total_bytes(geometry, blocks);
  if (least > cache_bytes) throw_too_small(layout, length, chunk, cache_bytes);

  const std::vector<int> typical =
      sequence_blocks(geometry, std::min(length, kTypicalLength), chunk, kTypicalCheckpoints);
  const double conversations = static_cast<double>(cache_bytes - least) /
                               static_cast<double>(std::max<size_t>(1, total_bytes(geometry, typical)));
  for (int pool = 0; pool < geometry.pools(); ++pool) {
    blocks[pool] += static_cast<int>(std::min<double>(conversations * typical[pool], kMaxPoolSize));
  }

  const int sequences = std::min(options.max_num_seqs, chunk);
  return {.max_batch_tokens = chunk,
          .max_sequences = sequences,
          .max_logit_rows = std::min(chunk, std::max(sequences, kMinLogitRows)),
          .max_context = length,
          .pages = {blocks.begin(), blocks.end() - 1},
          .state_slots = blocks.back()};
}

int64_t cache_tokens(const CacheLayout& layout, const Limits& limits) {
  const Geometry geometry(layout, limits.max_context);
  double sequences = geometry.has_state() ? limits.state_slots : kMaxPoolSize;
  for (int group = 0; group < geometry.groups(); ++group) {
    sequences = std::min(sequences, 1.0 * limits.pages[group] / geometry.span(group, limits.max_context));
  }
  return std::llround(sequences * limits.max_context);
}

}  // namespace sluice::engine
