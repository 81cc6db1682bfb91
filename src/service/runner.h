// What produces tokens: the engine over a model, or a script in its place.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "chat/processor.h"
#include "engine/engine.h"

namespace sluice::service {

// The methods are those of engine::Engine, but `pause` and `reset_prefix_cache` wait until they are done.
class Runner {
 public:
  virtual ~Runner() = default;

  // `reply` is the request's guide.
  virtual engine::RequestId submit(engine::Request request, chat::Reply& reply) = 0;
  virtual void cancel(engine::RequestId id) = 0;
  virtual void resume(engine::RequestId id) = 0;
  virtual void pause(engine::PauseMode mode) = 0;
  virtual void unpause() = 0;
  virtual void reset_prefix_cache() = 0;
  virtual engine::Stats stats() const = 0;
};

std::unique_ptr<Runner> make_engine_runner(std::unique_ptr<engine::Engine> engine);

// `script` is the text of a --replay file. Throws std::runtime_error, naming the line, if it is malformed.
// The Processor must outlive the Runner.
std::unique_ptr<Runner> make_replay_runner(const chat::Processor& processor, std::string_view script);

}  // namespace sluice::service
