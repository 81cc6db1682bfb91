#include "engine/kv_transfer/layout_id.h"

#include <algorithm>
#include <array>
#include <utility>

namespace sluice::engine {
namespace {

// Every entry of a block table is the one block of its group.
void run_probe(ModelRunner& runner, const Pools& pools, const std::vector<BlockRef>& refs, int position,
               int rows) {
  StepInput input{.sequences = {{.rows = rows, .position = position}}};
  for (int row = position; row < position + rows; ++row)
    input.tokens.push_back((row * 37 + 11) % runner.vocab_size());
  StepSequence& sequence = input.sequences.front();
  for (const BlockRef& ref : refs) {
    const int address = pools.address(ref.pool, ref.id);
    if (is_state_pool(runner, ref.pool)) {
      sequence.state_slot = address;
    } else {
      sequence.block_tables.emplace_back(blocks_for(position + rows), address);
    }
  }
  runner.forward(std::move(input));
}

}  // namespace

LayoutId measure_layout_id(ModelRunner& runner, const KvCacheSpec& spec, Pools& pools,
                           std::string_view fingerprint) {
  Digest id = extend(Digest{}, fingerprint);
  for (const CacheLayout::KvGroup& group : runner.cache_layout().groups)
    id = extend(id, std::array{group.window});
  std::vector<BlockRef> refs;
  for (int pool = 0; pool < spec.pools(); ++pool) {
    if (spec.block_bytes(pool) > 0) refs.push_back({pool, 0, pools.take(pool)});
  }
  const auto hash_cache = [&] {
    for (const BlockRef& ref : refs) {
      std::vector<std::byte> bytes(spec.block_bytes(ref.pool));
      read_block(runner, ref.pool, pools.address(ref.pool, ref.id), bytes);
      id = digest(id, bytes);
    }
    return id;
  };

  // A prefill and then a decode step, which may take different kernels.
  const Limits& limits = runner.limits();
  const int last = std::min(kBlockTokens, limits.max_context) - 1;
  for (int position = 0; position < last; position += limits.max_batch_tokens)
    run_probe(runner, pools, refs, position, std::min(last - position, limits.max_batch_tokens));
  run_probe(runner, pools, refs, last, 1);
  LayoutId layout{hash_cache()};
  if (limits.max_context > kShortPrefix) run_probe(runner, pools, refs, kShortPrefix, 1);
  layout.of_long_prefixes = hash_cache();

  for (const BlockRef& ref : refs) pools.unuse(ref.pool, ref.id);
  return layout;
}

}  // namespace sluice::engine
