// KV cache events: tells a router which prefixes the cache holds.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "executor/step_input.h"

namespace sluice::engine {

enum class BlockEvent { kStored, kReused, kEvicted };

// It is told of full blocks only, parents first, and of none that has a cache salt. It is called on
// the engine's thread, so it must not wait. A hash stands for all the tokens up to the end of its block.
class CacheObserver {
 public:
  virtual ~CacheObserver() = default;

  virtual void on_stored(uint64_t hash, std::optional<uint64_t> parent, std::span<const Token> tokens) = 0;
  virtual void on_removed(uint64_t hash) = 0;
  virtual void on_cleared() = 0;
  // For metrics. Unlike the others, it is called for blocks with a cache salt too.
  virtual void on_block(BlockEvent /*event*/, uint64_t /*hash*/) {}
};

}  // namespace sluice::engine
