// The KV cache events of several engines, as those of one cache that holds what any of them does.
#pragma once

#include <functional>
#include <memory>

#include "engine/kv_cache/observer.h"

namespace sluice::llm {

// The result makes an observer for each engine. When that is destroyed, its engine's blocks are removed.
std::function<std::shared_ptr<engine::CacheObserver>()> merge_cache_events(
    std::shared_ptr<engine::CacheObserver> merged);

}  // namespace sluice::llm
