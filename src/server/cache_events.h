// Publishes what the prefix cache holds as vLLM's KV events, for routers.
#pragma once

#include <memory>

#include "api/field.h"
#include "engine/kv_cache/observer.h"

namespace sluice::server {

// From vLLM's --kv-events-config; null if that asks for no events. Throws, naming the field or the endpoint.
std::shared_ptr<engine::CacheObserver> make_cache_event_publisher(const api::Field& config);

}  // namespace sluice::server
