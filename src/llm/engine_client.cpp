#include "llm/engine_client.h"

#include <stdexcept>

namespace sluice::llm {
namespace {

class InprocClient final : public EngineClient {
 public:
  explicit InprocClient(std::unique_ptr<engine::Engine> engine) : engine_(std::move(engine)) {}

  engine::RequestId submit(engine::Request request) override { return engine_->submit(std::move(request)); }
  void cancel(engine::RequestId id) override { engine_->cancel(id); }
  void resume(engine::RequestId id) override { engine_->resume(id); }
  void pause(engine::PauseMode mode) override { engine_->pause(mode).wait(); }
  void unpause() override { engine_->unpause(); }
  void reset_prefix_cache() override { engine_->reset_prefix_cache().wait(); }
  void reset_prefix_cache_in_memory() override { engine_->reset_prefix_cache(false).wait(); }
  engine::Stats stats() const override { return engine_->stats(); }

 private:
  std::unique_ptr<engine::Engine> engine_;
};

class IdleClient final : public EngineClient {
 public:
  engine::RequestId submit(engine::Request /*request*/) override {
    throw std::invalid_argument("no weights are loaded");
  }
  void cancel(engine::RequestId /*id*/) override {}
  void resume(engine::RequestId /*id*/) override {}
  void pause(engine::PauseMode /*mode*/) override {}
  void unpause() override {}
  void reset_prefix_cache() override {}
  engine::Stats stats() const override { return {}; }
};

}  // namespace

std::unique_ptr<EngineClient> make_idle_client() { return std::make_unique<IdleClient>(); }

std::unique_ptr<EngineClient> make_engine_client(std::unique_ptr<engine::Engine> engine) {
  return std::make_unique<InprocClient>(std::move(engine));
}

}  // namespace sluice::llm
