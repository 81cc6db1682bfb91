// The step: masks beside the forward pass, parallel sampling, and exceptions on the engine thread.
#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <latch>
#include <semaphore>

#include <thread>

#include "engine/rig.h"
#include "support/temporary_folder.h"

namespace sluice::engine {
namespace {

using namespace std::chrono_literals;

const CacheLayout kFull = fake_layout({0}, false);

// A ForcingGuide whose masks are costly, and call `on_mask` first.
class CostlyGuide final : public ForcingGuide {
 public:
  explicit CostlyGuide(std::function<void()> on_mask) : ForcingGuide(9, 4), on_mask_(std::move(on_mask)) {}

  bool mask(std::span<uint32_t> allowed) override {
    on_mask_();
    return ForcingGuide::mask(allowed);
  }
  bool mask_is_costly() const override { return true; }

 private:
  std::function<void()> on_mask_;
};

Request guided(Request request, std::function<void()> on_mask = [] {}) {
  request.guide = std::make_shared<CostlyGuide>(std::move(on_mask));
  return request;
}

TEST(GrammarMasks, AreComputedWhileTheForwardPassRuns) {
  Rig rig(kFull);
  std::binary_semaphore in_forward(0);
  std::binary_semaphore in_mask(0);
  rig.runner.after_run = [&](const StepInput&, auto) {
    in_forward.release();
    EXPECT_TRUE(in_mask.try_acquire_for(30s));
  };
  const Request request = make_request({1, 2, 3}, 1);
  const auto reply = rig.submit(guided(request, [&] {
    EXPECT_TRUE(in_forward.try_acquire_for(30s));
    in_mask.release();
  }));
  rig.drain();
  rig.expect_exact(*reply, guided(request));
}

// More of them than there are cores, so that they would also occupy a fixed number of workers.
TEST_P(EveryFamily, SlowMasksDelayOnlyTheirOwnRequests) {
  Rig rig(layout());
  std::latch gate(1);
  const Request request = make_request(random_tokens(10, 1), 20);
  std::vector<std::shared_ptr<Reply>> slow(std::min(std::thread::hardware_concurrency() + 2, 20U));
  for (auto& reply : slow) reply = rig.submit(guided(request, [&] { gate.wait(); }));
  const auto plain = rig.submit(request);
  const auto quick = rig.submit(guided(request));
  while (!plain->outcome || !quick->outcome) rig.step();
  for (const auto& reply : slow) EXPECT_THAT(reply->tokens, testing::IsEmpty());

  gate.count_down();
  rig.drain();
  rig.expect_exact(*plain, request);
  rig.expect_exact(*quick, guided(request));
  for (const auto& reply : slow) rig.expect_exact(*reply, guided(request));
}

TEST_P(EveryFamily, LateMasksChangeNoReplyUnderDraftsAndPreemption) {
  Options options = Rig::options();
  options.max_model_len = 256;
  options.max_num_seqs = 3;
  options.speculation.lookup.max_tokens = 4;
  Rig rig(layout(), options, 2 * min_cache_bytes(layout(), options));
  std::vector<std::pair<Request, std::shared_ptr<Reply>>> open;
  for (int seed = 0; seed < 12; ++seed) {
    Request request = make_request(random_tokens(30 + 7 * seed, seed % 4), 100, seed);
    request.sampling.temperature = static_cast<float>(seed % 2);
    request.priority = -seed;
    if (seed % 3 == 0) request.sampling.logprobs.reset();
    if (seed % 5 == 0) request.sampling.prompt_logprobs = 0;
    open.emplace_back(request, rig.submit(guided(request, [count = seed]() mutable {
      if (++count % 7 == 0) std::this_thread::sleep_for(1ms);
    })));
    for (int step = 0; step < 5; ++step) rig.step();
  }
  // On a busy machine every costly mask can be late, which cuts every draft. A cheap one never is.
  Request cheap = make_request(random_tokens(100, 1), 100);
  cheap.guide = std::make_shared<ForcingGuide>(9, 4);
  const auto last = rig.submit(cheap);
  rig.drain();
  rig.expect_exact(*last, guided(cheap));
  for (const auto& [request, reply] : open) rig.expect_exact(*reply, guided(request));
  EXPECT_GT(rig.core.stats().preemptions, 0);
  EXPECT_GT(rig.core.stats().speculation.accepted_tokens, 0);
}

TEST(GrammarMasks, ACancelledRequestFinishesOnlyAfterItsMask) {
  Rig rig(kFull);
  std::latch gate(1);
  const auto reply = rig.submit(guided(make_request({1, 2, 3}, 5), [&] { gate.wait(); }));
  rig.step();
  rig.core.cancel(reply->id);
  rig.step();
  EXPECT_FALSE(reply->outcome);
  EXPECT_EQ(rig.core.stats().cache_usage, 0);
  gate.count_down();
  rig.drain();
  EXPECT_EQ(reply->outcome->finish, Finish::kCancelled);
}

TEST(GrammarMasks, OneThatThrowsFailsItsRequestAlone) {
  Rig rig(kFull);
  const Request request = make_request({1, 2, 3}, 5);
  const auto broken = rig.submit(guided(request, [] { throw std::runtime_error("too deep"); }));
  rig.complete(request);
  EXPECT_EQ(broken->outcome->error, "too deep");
}

TEST(Sampling, RowsAreSampledOnSeveralThreadsAtOnce) {
  FakeModelRunner runner(kFull, plan_limits(kFull, Rig::options(), Rig::kRoomy), 0, 2);
  const StepInput input{{1, 2}, {{0, 2, 0, {{0}}}}, {0, 1}};
  const SamplingParams params{.seed = 3, .logprobs = 2};
  const TokenHistory history(params, {});
  std::vector<SampleRow> rows{{.row = 0, .params = &params, .history = &history},
                              {.row = 1, .params = &params, .history = &history}};
  const StepId first = runner.forward(input);
  const std::array alone{runner.sample(first, {&rows[0], 1}).get()[0],
                         runner.sample(first, {&rows[1], 1}).get()[0]};

  std::array<std::promise<void>, 2> entered;
  for (SampleRow& row : rows) {
    row.logits_processor = [&, index = row.row](auto) {
      entered[index].set_value();
      EXPECT_EQ(entered[1 - index].get_future().wait_for(30s), std::future_status::ready);
    };
  }
  const StepOutput together = runner.sample(runner.forward(input), rows).get();
  for (const int row : {0, 1}) {
    EXPECT_EQ(together[row].token, alone[row].token);
    EXPECT_EQ(together[row].logprobs->chosen.logprob, alone[row].logprobs->chosen.logprob);
    EXPECT_EQ(together[row].logprobs->top.size(), 2);
  }
  EXPECT_THROW(runner.sample(first, rows), std::logic_error);
}

TEST(Failures, AListenerThatThrowsHarmsNoOtherRequest) {
  struct Throwing final : Reply {
    void on_start() override { fail_in("start"); }
    void on_prompt(int cached, std::vector<PositionLogprobs> scores) override {
      fail_in("prompt");
      Reply::on_prompt(cached, std::move(scores));
    }
    bool on_token(Token token, std::optional<PositionLogprobs> scores) override {
      fail_in("token");
      return Reply::on_token(token, std::move(scores));
    }
    void on_finish(const Outcome& result) override {
      Reply::on_finish(result);
      throw 1;
    }
    void fail_in(const std::string& call) const {
      if (call == failing_call) throw std::runtime_error(call);
    }
    std::string failing_call;
  };
  for (const std::string call : {"start", "prompt", "token", ""}) {
    Rig rig(kFull);
    const auto listener = std::make_shared<Throwing>();
    listener->failing_call = call;
    const Request request = make_request({1, 2, 3}, 5);
    rig.submit(request, listener);
    rig.complete(request);
    EXPECT_EQ(listener->outcome->error, call);
  }
}

class RunningEngine : public testing::Test {
 protected:
  struct AwaitedReply final : Reply {
    void on_finish(const Outcome& result) override {
      Reply::on_finish(result);
      finished.set_value();
    }
    std::promise<void> finished;
  };

  void start(const Options& options) {
    auto owned = std::make_unique<FakeModelRunner>(kFull, plan_limits(kFull, options, Rig::kRoomy));
    owned->before_block_access = [this] {
      if (is_broken) throw std::runtime_error("device lost");
    };
    engine.emplace(std::move(owned), options);
  }

  std::shared_ptr<Reply> complete(Request request) {
    const auto reply = std::make_shared<AwaitedReply>();
    std::future<void> finished = reply->finished.get_future();
    request.listener = reply;
    engine->submit(std::move(request));
    finished.wait();
    return reply;
  }

  void expect_recovered() {
    is_broken = false;
    const auto reply = complete(request);
    EXPECT_EQ(reply->logprobs, expected_reply(kFull, request).logprobs);
    EXPECT_EQ(engine->stats().cache_usage, 0);
  }

  const Request request = make_request(random_tokens(100, 1), 20);
  const TemporaryFolder folder;
  std::atomic<bool> is_broken = false;
  std::optional<Engine> engine;
};

TEST_F(RunningEngine, IsWokenByALateMask) {
  start(Rig::options());
  const auto reply = complete(guided(request, [] { std::this_thread::sleep_for(2ms); }));
  EXPECT_EQ(reply->logprobs, expected_reply(kFull, guided(request)).logprobs);
}

TEST_F(RunningEngine, OutlivesAnExceptionInTheScheduler) {
  start(Rig::options());
  complete(request);
  is_broken = true;  // the same prompt again has its last block copied on admission
  EXPECT_EQ(complete(request)->outcome->error, "device lost");
  expect_recovered();
}

TEST_F(RunningEngine, OutlivesAnExceptionInTheDiskCache) {
  Options options = Rig::options();
  options.disk_cache.directory = folder.path();
  start(options);
  is_broken = true;
  EXPECT_EQ(complete(request)->outcome->error, "device lost");
  expect_recovered();
}

TEST_F(RunningEngine, ReportsAnExceptionInACommand) {
  struct Observer final : CacheObserver {
    void on_stored(uint64_t /*hash*/, std::optional<uint64_t> /*parent*/, TokenSpan /*tokens*/) override {}
    void on_removed(uint64_t /*hash*/) override { throw std::runtime_error("no socket"); }
    void on_cleared() override { throw std::runtime_error("no socket"); }
  };
  Options options = Rig::options();
  options.cache_observer = std::make_shared<Observer>();
  start(options);
  complete(request);
  // This keeps the exception while it is read. TSan cannot see libstdc++ count its references.
  const std::shared_future<void> reset = engine->reset_prefix_cache();
  EXPECT_THAT([&] { reset.get(); }, testing::ThrowsMessage<std::runtime_error>(testing::StrEq("no socket")));
  expect_recovered();
}

}  // namespace
}  // namespace sluice::engine
