// A test engine on a fake model, stepped by the test and audited after every step.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/async_runner.h"
#include "engine/engine.h"
#include "engine/engine_core.h"
#include "engine/fake_model_runner.h"

namespace sluice::engine {

struct Family {
  std::string name;
  CacheLayout layout;
};
void PrintTo(const Family& family, std::ostream* out);

// Full attention alone comes first, then the mixtures of windows and recurrent layers.
std::vector<Family> families();

std::vector<Token> random_tokens(int count, uint64_t seed);
std::vector<Token> operator+(std::vector<Token> head, const std::vector<Token>& tail);

// Samples at temperature 1, with log-probabilities.
Request make_request(std::vector<Token> prompt, int max_tokens, uint64_t seed = 0);

struct Reply : Listener {
  void on_prompt(int cached, std::vector<PositionLogprobs> scores) override;
  bool on_token(Token token, std::optional<PositionLogprobs> scores) override;
  void on_finish(const Outcome& result) override;

  RequestId id = 0;
  bool is_reading = true;
  int cached_tokens = -1;
  std::vector<Token> tokens;
  std::vector<float> logprobs;
  std::vector<float> prompt_logprobs;
  std::optional<Outcome> outcome;
};

// Forces the token 7 for `run` tokens in every `period`, and otherwise allows odd tokens alone.
class ForcingGuide : public Guide {
 public:
  ForcingGuide(int period, int run) : period_(period), run_(run) {}
  bool mask(std::span<uint32_t> allowed) override;
  Verdict accept(int32_t token) override;

 private:
  int period_;
  int run_;
  int masks_ = 0;
  int accepted_ = 0;
};

// What the request must give, worked out token by token with no scheduler and no cache.
Reply expected_reply(const CacheLayout& layout, const Request& request);

class Rig {
 public:
  static constexpr size_t kRoomy = 200'000;
  static constexpr SchedulerHints kHints{.max_pause_seconds = 0.35, .memory_bound_rows = 32};
  static Options options();  // 1,024 tokens of context, in chunks of 128

  explicit Rig(const CacheLayout& layout, const Options& options = Rig::options(),
               size_t cache_bytes = kRoomy, std::unique_ptr<FakeModelRunner> draft_model = nullptr);

  std::shared_ptr<Reply> submit(Request request, std::shared_ptr<Reply> reply = std::make_shared<Reply>());
  bool step();
  void drain();
  // Runs the request to its end, and checks it against expected_reply.
  Reply complete(const Request& request);
  void expect_exact(const Reply& reply, const Request& request) const;

  double now = 0;
  bool waits_for_jobs = true;  // after each step, which keeps a test from depending on other threads
  FakeModelRunner runner;
  AsyncRunner async_runner{runner};  // what the engine gets with Options::async_scheduling
  std::unique_ptr<FakeModelRunner> draft;
  EngineCore core;

 private:
  RequestId last_id_ = 0;
};

class EveryFamily : public testing::TestWithParam<Family> {
 protected:
  static const CacheLayout& layout() { return GetParam().layout; }
};

}  // namespace sluice::engine
