// What produces tokens: the engine over a model, or a replay script in its place.
#pragma once

#include <memory>

#include "engine/engine.h"

namespace sluice::llm {

// The methods are those of engine::Engine, but `pause` and `reset_prefix_cache` wait until they are done.
class EngineClient {
 public:
  virtual ~EngineClient() = default;

  virtual engine::RequestId submit(engine::Request request) = 0;
  virtual void cancel(engine::RequestId id) = 0;
  virtual void resume(engine::RequestId id) = 0;
  virtual void pause(engine::PauseMode mode) = 0;
  virtual void unpause() = 0;
  virtual void reset_prefix_cache() = 0;
  // Likewise, but what is on disk stays.
  virtual void reset_prefix_cache_in_memory() { reset_prefix_cache(); }
  virtual engine::Stats stats() const = 0;
};

std::unique_ptr<EngineClient> make_engine_client(std::unique_ptr<engine::Engine> engine);

// For a model that is loaded without its weights. It takes no request.
std::unique_ptr<EngineClient> make_idle_client();

}  // namespace sluice::llm
