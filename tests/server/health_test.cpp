#include <gtest/gtest.h>

#include "server/app.h"
#include "text/byte_tokenizer.h"

namespace sluice::server {
namespace {

class ReportingClient final : public llm::EngineClient {
 public:
  explicit ReportingClient(engine::Stats stats) : stats_(std::move(stats)) {}

  engine::RequestId submit(engine::Request /*request*/) override { return 0; }
  void cancel(engine::RequestId /*id*/) override {}
  void resume(engine::RequestId /*id*/) override {}
  void pause(engine::PauseMode /*mode*/) override {}
  void unpause() override {}
  void reset_prefix_cache() override {}
  engine::Stats stats() const override { return stats_; }

 private:
  engine::Stats stats_;
};

int health(App& app) {
  const auto request = std::make_shared<HttpRequest>(HttpRequest{.method = "GET", .path = "/health"});
  if (const std::optional<HttpResponse> refusal = app.screen(*request)) return refusal->status;
  int status = 0;
  app.handle(request, [&](const HttpResponse& response) { status = response.status; });
  return status;
}

void open(App& app, const engine::Stats& stats) {
  const auto load = [&](const EngineArgs& /*args*/, const llm::Hooks& hooks) {
    llm::LoadedTokenizer tokenizer{
        std::make_unique<chat::Processor>(chat::Assets{text::byte_tokenizer_json({})}, chat::Options())};
    return LLM(std::make_unique<llm::AsyncLLM>(EngineArgs(), std::move(tokenizer),
                                               llm::LoadedModel{std::make_unique<ReportingClient>(stats)},
                                               hooks.stat_logger));
  };
  app.open({{ModelSpec{.options = {.model_names = {"model"}}, .load = load}}});
}

int health_with(const engine::Stats& stats) {
  App app(Options{.model_names = {"model"}});
  open(app, stats);
  return health(app);
}

TEST(Health, FailsWhileLoadingAndDraining) {
  App app(Options{.model_names = {"model"}});
  EXPECT_EQ(health(app), 503);
  open(app, {});
  EXPECT_EQ(health(app), 200);
  app.drain();
  EXPECT_EQ(health(app), 503);
}

TEST(Health, FailsWhenStuckAndNotWhenBusyOrPaused) {
  EXPECT_EQ(health_with({.running = 256, .waiting = 3840, .seconds_stalled = 599}), 200);
  EXPECT_EQ(health_with({.waiting = 1, .paused = true}), 200);
  EXPECT_EQ(health_with({.running = 1, .seconds_stalled = 601}), 503);
  EXPECT_EQ(health_with({.running = 1, .paused = true, .seconds_stalled = 601}), 503);
}

}  // namespace
}  // namespace sluice::server
