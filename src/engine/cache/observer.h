// Tells the world outside which prefixes the cache holds.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "graph/batch.h"

namespace sluice::engine {

// Hears of whole pages only, each after the one before it, and of none that has a cache salt. It is called on
// the engine's thread, so it must not wait. A hash stands for all the tokens up to the end of its page.
class CacheObserver {
 public:
  virtual ~CacheObserver() = default;

  virtual void on_stored(uint64_t hash, std::optional<uint64_t> parent, std::span<const Token> tokens) = 0;
  virtual void on_removed(uint64_t hash) = 0;
  virtual void on_cleared() = 0;
};

}  // namespace sluice::engine
