// Sizes the cache's pools.
#include <cmath>
#include <stdexcept>

#include "engine/engine.h"
#include "engine/kv_cache/arena.h"

namespace sluice::engine {
namespace {

// Pools that cannot share a buffer divide the spare memory as conversations of this length, with this many
// snapshots, would use it.
constexpr int kTypicalLength = 8192;
constexpr int kTypicalSnapshots = 3;
constexpr int kMaxPoolSize = 1 << 20;
constexpr size_t kMaxAddresses = size_t{1} << 30;
constexpr int kMinLogitRows = 64;

// The size of each pool for one sequence and its snapshots, plus one block as the source of a copy-on-write.
std::vector<int> pool_sizes(const KvCacheSpec& spec, int length, int chunk, int snapshots) {
  std::vector<int> sizes;
  for (int group = 0; group < spec.groups(); ++group) {
    const int windows = std::max(1, snapshots) * spec.window_blocks(group, length) + blocks_for(chunk);
    sizes.push_back(std::min(blocks_for(length), windows) + 1);
  }
  sizes.push_back(spec.has_state() ? snapshots + 2 : 0);
  return sizes;
}

size_t min_bytes(const CacheLayout& layout, int length, int chunk) {
  const KvCacheSpec spec(layout, length);
  const std::vector<int> sizes = pool_sizes(spec, length, chunk, 0);
  return layout.can_share ? Arena::buffer_bytes(spec, sizes) : spec.total_bytes(sizes);
}

// Each pool has an address for every place in the buffer.
std::vector<int> shared_sizes(const KvCacheSpec& spec, size_t& bytes) {
  std::vector<int> sizes(spec.pools());
  for (int pool = 0; pool < spec.pools(); ++pool) {
    if (spec.block_bytes(pool) > 0) bytes = std::min(bytes, kMaxAddresses * spec.block_bytes(pool));
  }
  for (int pool = 0; pool < spec.pools(); ++pool) {
    if (spec.block_bytes(pool) > 0) sizes[pool] = static_cast<int>(bytes / spec.block_bytes(pool));
  }
  return sizes;
}

std::vector<int> divided_sizes(const KvCacheSpec& spec, int length, int chunk, size_t bytes) {
  std::vector<int> sizes = pool_sizes(spec, length, chunk, 0);
  const std::vector<int> typical =
      pool_sizes(spec, std::min(length, kTypicalLength), chunk, kTypicalSnapshots);
  const double conversations = static_cast<double>(bytes - spec.total_bytes(sizes)) /
                               static_cast<double>(std::max<size_t>(1, spec.total_bytes(typical)));
  for (int pool = 0; pool < spec.pools(); ++pool) {
    sizes[pool] += static_cast<int>(std::min<double>(conversations * typical[pool], kMaxPoolSize));
  }
  return sizes;
}

std::string size_text(size_t bytes) {
  if (bytes < size_t{10} << 20) return std::to_string(bytes) + " bytes";
  return std::to_string((bytes + (1 << 20) - 1) >> 20) + " MiB";
}

[[noreturn]] void throw_too_small(const CacheLayout& layout, int length, int chunk, size_t cache_bytes) {
  const auto needed = [&](int tokens) { return min_bytes(layout, tokens, chunk); };
  int fitting = length / kBlockTokens * kBlockTokens;
  while (fitting > 0 && needed(fitting) > cache_bytes) fitting -= kBlockTokens;
  throw std::runtime_error("one sequence of " + std::to_string(length) + " tokens needs " +
                           size_text(needed(length)) + " of KV cache, and there are " +
                           size_text(cache_bytes) + "; raise --kv-cache-memory-bytes" +
                           (fitting > 0 ? " or lower --max-model-len to " + std::to_string(fitting) : ""));
}

}  // namespace

size_t min_cache_bytes(const CacheLayout& layout, const Options& options) {
  return min_bytes(layout, options.max_model_len, options.max_num_batched_tokens);
}

Limits plan_limits(const CacheLayout& layout, const Options& options, size_t cache_bytes) {
  const int length = options.max_model_len;
  const int chunk = options.max_num_batched_tokens;
  for (const auto& [flag, value] : {std::pair{"--max-model-len", length},
                                    {"--max-num-batched-tokens", chunk},
                                    {"--max-num-seqs", options.max_num_seqs}}) {
    if (value < 1) throw std::runtime_error(flag + (" must be at least 1, not " + std::to_string(value)));
  }
  const size_t least = min_bytes(layout, length, chunk);
  if (least > cache_bytes) throw_too_small(layout, length, chunk, cache_bytes);

  const KvCacheSpec spec(layout, length);
  size_t shared_bytes = layout.can_share && least > 0 ? cache_bytes : 0;
  const std::vector<int> sizes =
      shared_bytes > 0 ? shared_sizes(spec, shared_bytes) : divided_sizes(spec, length, chunk, cache_bytes);
  const int sequences = std::min(options.max_num_seqs, chunk);
  return {.max_batch_tokens = chunk,
          .max_sequences = sequences,
          .max_logit_rows = std::min(chunk, std::max(sequences, kMinLogitRows)),
          .max_context = length,
          .blocks = {sizes.begin(), sizes.end() - 1},
          .state_slots = sizes.back(),
          .shared_bytes = shared_bytes};
}

int64_t cache_tokens(const CacheLayout& layout, const Limits& limits) {
  const KvCacheSpec spec(layout, limits.max_context);
  std::vector<int> each(spec.pools(), 1);
  double sequences = spec.has_state() ? limits.state_slots : kMaxAddresses;
  for (int group = 0; group < spec.groups(); ++group) {
    each[group] = spec.window_blocks(group, limits.max_context);
    sequences = std::min(sequences, 1.0 * limits.blocks[group] / each[group]);
  }
  if (limits.shared_bytes > 0) {
    sequences = std::min(
        sequences, static_cast<double>(limits.shared_bytes) / static_cast<double>(spec.total_bytes(each)));
  }
  return std::llround(sequences * limits.max_context);
}

}  // namespace sluice::engine
