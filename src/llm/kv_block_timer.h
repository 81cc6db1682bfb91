// Times a sample of the prefix cache's blocks, for --kv-cache-metrics.
#pragma once

#include <memory>

#include "engine/kv_cache/observer.h"
#include "llm/stat_logger.h"

namespace sluice::llm {

// `sample` is the share of blocks. The logger must outlive the result, which passes KV events on to `next`,
// unless that is null.
std::shared_ptr<engine::CacheObserver> make_kv_block_timer(StatLogger& logger, double sample,
                                                           std::shared_ptr<engine::CacheObserver> next);

}  // namespace sluice::llm
