// Who runs when, what speculation saves, and what one request's trouble does to the others.
#include <gmock/gmock.h>

#include <cmath>
#include <future>
#include <numeric>

#include "engine/rig.h"

namespace sluice::engine {
namespace {

using testing::HasSubstr;

const CacheLayout kFull = fake_layout({0}, false);

// The fake model mostly counts upward, so a prompt that counts is one that its reply repeats.
std::vector<Token> counting() {
  std::vector<Token> tokens(2 * kFakeVocab);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<Token>(i % kFakeVocab);
  return tokens;
}

Options speculating() {
  Options options = Rig::options();
  options.speculation.num_speculative_tokens = 5;
  return options;
}

TEST(Scheduler, SixteenRequestsShareTheirSteps) {
  Rig rig(kFull);
  for (int seed = 0; seed < 16; ++seed) rig.submit(make_request(random_tokens(8, seed), 20));
  rig.drain();
  EXPECT_EQ(rig.core.stats().steps, 20);
}

// On a clock that only the model moves, at about the speed of a small model on two cores.
class ChunkedPrefill : public testing::Test {
 protected:
  ChunkedPrefill() {
    rig.runner.after_run = [this](const StepInput& batch, auto) {
      double seconds = weight_seconds;
      for (const StepSequence& chunk : batch.sequences)
        seconds += chunk.rows * (0.004 + chunk.position * 2e-6);
      rig.now += seconds;
      longest = std::max(longest, seconds);
    };
  }

  void start_decoding() {
    rig.submit(make_request({1, 2, 3}, 8000));
    rig.step();
  }

  // Returns the steps that it took.
  int prefill(int length) {
    longest = 0;
    const auto reply = rig.submit(make_request(random_tokens(length, length), 1));
    int steps = 0;
    for (; !reply->outcome; ++steps) rig.step();
    return steps;
  }

  Rig rig{kFull, {.max_model_len = 9000, .max_num_batched_tokens = 512, .hints = Rig::kHints}, 400'000};
  double weight_seconds = 0.025;
  double longest = 0;
};

TEST_F(ChunkedPrefill, ALonePrefillTakesWholeChunks) { EXPECT_EQ(prefill(1024), 2); }

TEST_F(ChunkedPrefill, ADecodeNeverPausesForLongAndPrefillHardlyPays) {
  start_decoding();
  prefill(4096);
  EXPECT_LT(longest, 0.5);
  EXPECT_LT(rig.now, 1.15 * 4096 * (0.004 + 2048 * 2e-6));
  prefill(500);
  EXPECT_LT(longest, 0.5);
}

TEST_F(ChunkedPrefill, OneSlowStepDoesNotLiftTheLimit) {
  start_decoding();
  rig.step();
  weight_seconds = 3;
  rig.step();
  weight_seconds = 0.025;
  prefill(1000);
  EXPECT_LT(longest, 0.5);
}

TEST_F(ChunkedPrefill, AModelTooSlowForTheLimitStillPrefills) {
  weight_seconds = 1;
  start_decoding();
  EXPECT_LT(prefill(2000), 30);
}

TEST_F(ChunkedPrefill, ABurstOfShortPromptsIsNotSlowed) {
  for (int seed = 0; seed < 16; ++seed) rig.submit(make_request(random_tokens(256, seed), 10));
  rig.drain();
  EXPECT_LE(rig.core.stats().steps, 9 + 9);
}

TEST_F(ChunkedPrefill, ALongPromptInABurstIsStillCut) {
  rig.submit(make_request(random_tokens(512, 1), 8000));
  const auto reply = rig.submit(make_request(random_tokens(2048, 2), 1));
  rig.step();
  longest = 0;
  while (!reply->outcome) rig.step();
  EXPECT_LT(longest, 0.5);
}

TEST(Scheduler, AShortPromptDoesNotWaitForALongOne) {
  Rig rig(kFull);
  const auto slow = rig.submit(make_request(random_tokens(1000, 1), 1));
  rig.step();
  const auto quick = rig.submit(make_request(random_tokens(20, 2), 1));
  rig.step();
  rig.step();
  EXPECT_TRUE(quick->outcome);
  EXPECT_FALSE(slow->outcome);
}

TEST_P(EveryFamily, AnUrgentRequestTakesThePlaceOfAnother) {
  Options options = Rig::options();
  options.max_num_seqs = 1;
  Rig rig(layout(), options);
  const Request request = make_request(random_tokens(50, 1), 30);
  const auto ordinary = rig.submit(request);
  for (int step = 0; step < 5; ++step) rig.step();
  Request urgent = make_request(random_tokens(5, 2), 1);
  urgent.priority = -1;
  const auto first = rig.submit(urgent);
  rig.step();
  EXPECT_TRUE(first->outcome);
  rig.drain();
  rig.expect_exact(*ordinary, request);
  EXPECT_EQ(rig.core.stats().preemptions, 1);
  EXPECT_EQ(rig.runner.rows_computed, 79 + 5);
}

TEST(Scheduler, AClientThatStopsReadingHoldsUpNobody) {
  Options options = Rig::options();
  options.max_num_seqs = 1;
  Rig rig(kFull, options);
  const Request request = make_request(random_tokens(50, 1), 30);
  const auto slow = rig.submit(request);
  slow->is_reading = false;
  rig.complete(make_request(random_tokens(50, 2), 30));
  EXPECT_EQ(slow->tokens.size(), 1);
  slow->is_reading = true;
  rig.core.resume(slow->id);
  rig.drain();
  rig.expect_exact(*slow, request);
}

TEST(Scheduler, RequestsEndAtAStopTokenOrTheContext) {
  Rig rig(kFull);
  Request request = make_request({1, 2, 3}, 100);
  request.sampling.logit_bias = {{9, 100}};
  request.sampling.stop_token_ids = {9};
  request.sampling.min_tokens = 4;
  const Reply stopped = rig.complete(request);
  EXPECT_EQ(stopped.tokens.size(), 5);
  EXPECT_EQ(stopped.outcome->finish, Finish::kStop);

  const auto cut = rig.submit(make_request(random_tokens(1020, 1), 100));
  rig.drain();
  EXPECT_EQ(cut->tokens.size(), 4);
  EXPECT_EQ(cut->outcome->finish, Finish::kLength);
}

TEST(Failures, ABadRequestIsRefusedByFieldAndValue) {
  const auto refusal = [](const Request& request) -> std::string {
    try {
      Rig(kFull).submit(request);
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
    return "accepted";
  };
  EXPECT_EQ(refusal({.prompt = {1, 40}}), "a token id in prompt must be from 0 to 39, not 40");
  EXPECT_EQ(refusal({}), "prompt must be from 1 to 1023 tokens long, not 0");
  EXPECT_THAT(refusal({.prompt = random_tokens(1024, 1)}), HasSubstr("not 1024"));
  EXPECT_EQ(refusal({{1}, {.temperature = NAN}}), "temperature must be 0 or more, not nan");
  EXPECT_THAT(refusal({{1}, {.top_p = 1.5}}), HasSubstr("top_p"));
  EXPECT_THAT(refusal({{1}, {.repetition_penalty = 0}}), HasSubstr("repetition_penalty"));
  EXPECT_THAT(refusal({{1}, {.logit_bias = {{-1, 1}}}}), HasSubstr("logit_bias"));
  EXPECT_THAT(refusal({{1}, {.stop_token_ids = {99}}}), HasSubstr("stop_token_ids"));
  EXPECT_THAT(refusal({{1}, {.logprobs = -2}}), HasSubstr("logprobs"));
}

TEST(Failures, AGuideOrNanFailsOneSequenceAlone) {
  struct BrokenGuide final : Guide {
    bool mask(std::span<uint32_t> /*allowed*/) override { return false; }
    Verdict accept(int32_t /*token*/) override { throw std::runtime_error("no such rule"); }
  };
  Rig rig(kFull);
  const Request poisoned = make_request(random_tokens(10, 1), 5);
  Request guided = make_request(random_tokens(10, 2), 5);
  guided.guide = std::make_shared<BrokenGuide>();
  const Request good = make_request(random_tokens(10, 3), 5);
  const std::array replies{rig.submit(poisoned), rig.submit(guided), rig.submit(good)};
  rig.runner.after_run = [](const StepInput&, std::span<float> logits) { logits[5] = NAN; };
  rig.step();
  rig.runner.after_run = nullptr;
  rig.drain();
  EXPECT_THAT(replies[0]->outcome->error, HasSubstr("not finite"));
  EXPECT_EQ(replies[1]->outcome->error, "no such rule");
  rig.expect_exact(*replies[2], good);
  EXPECT_EQ(rig.complete(poisoned).cached_tokens, 0);
}

TEST(Failures, TheEngineOutlivesAStepThatThrows) {
  Rig rig(kFull);
  rig.runner.after_run = [](const StepInput&, auto) { throw std::runtime_error("device lost"); };
  const auto reply = rig.submit(make_request({1, 2}, 5));
  rig.drain();
  EXPECT_EQ(reply->outcome->error, "device lost");
  rig.runner.after_run = nullptr;
  rig.complete(make_request({1, 2}, 5));
}

TEST_P(EveryFamily, LookupDraftsSaveStepsAndChangeNothing) {
  Options options = Rig::options();
  options.speculation.lookup.max_tokens = 5;
  Rig rig(layout(), options);
  Request request = make_request(counting(), 300);
  request.sampling.temperature = 0;
  rig.complete(request);
  const Stats stats = rig.core.stats();
  EXPECT_LT(stats.steps, 200);
  const std::vector<uint64_t>& accepted = stats.speculation.accepted_per_position;
  EXPECT_EQ(std::reduce(accepted.begin(), accepted.end()), stats.speculation.accepted_tokens);
}

TEST_P(EveryFamily, AModelThatDraftsForItselfIsAlwaysRight) {
  const Limits limits = plan_limits(layout(), speculating(), Rig::kRoomy);
  Rig rig(layout(), speculating(), Rig::kRoomy, std::make_unique<FakeModelRunner>(layout(), limits));
  rig.complete(make_request(random_tokens(300, 1), 120));
  const Stats stats = rig.core.stats();
  EXPECT_EQ(stats.speculation.accepted_tokens, stats.speculation.draft_tokens);
  EXPECT_LT(stats.steps, 30);
}

TEST(Speculation, BacksOffWhenDraftsMiss) {
  auto draft = std::make_unique<FakeModelRunner>(kFull, plan_limits(kFull, speculating(), Rig::kRoomy));
  draft->after_run = [](const StepInput&, std::span<float> logits) {
    if (!logits.empty()) logits[0] = 100;
  };
  Rig rig(kFull, speculating(), Rig::kRoomy, std::move(draft));
  Request request = make_request({1, 2, 3}, 600);
  request.sampling.logit_bias = {{0, -100}};
  rig.complete(request);
  EXPECT_THAT(rig.core.stats().speculation.draft_tokens, testing::AllOf(testing::Gt(0), testing::Lt(30)));
}

TEST_P(EveryFamily, ForcedTokensTakeOneStep) {
  Rig rig(layout());
  Request request{
      .prompt = {1, 2, 3}, .sampling = {.max_tokens = 101}, .guide = std::make_shared<ForcingGuide>(10, 9)};
  const auto reply = rig.submit(request);
  rig.drain();
  request.guide = std::make_shared<ForcingGuide>(10, 9);
  rig.expect_exact(*reply, request);
  EXPECT_EQ(rig.core.stats().steps, 11);
}

class EngineThread : public testing::Test {
 protected:
  struct AwaitedReply final : Reply {
    bool on_token(Token token, std::optional<PositionLogprobs> scores) override {
      if (tokens.empty()) first_token.set_value();
      return Reply::on_token(token, std::move(scores)) && !(stalls && tokens.size() == 1);
    }
    void on_finish(const Outcome& result) override {
      Reply::on_finish(result);
      finished.set_value(result.finish);
    }
    Finish wait() { return finished.get_future().get(); }

    bool stalls = false;
    std::promise<void> first_token;
    std::promise<Finish> finished;
  };

  // With `stalls`, returns once the request has paused itself after one token.
  std::shared_ptr<AwaitedReply> submit(bool stalls = false) {
    auto reply = std::make_shared<AwaitedReply>();
    reply->stalls = stalls;
    Request copy = request;
    copy.listener = reply;
    reply->id = engine->submit(copy);
    if (stalls) reply->first_token.get_future().wait();
    return reply;
  }

  const Request request = make_request(random_tokens(100, 1), 20);
  std::optional<Engine> engine{
      std::in_place,
      std::make_unique<FakeModelRunner>(kFull, plan_limits(kFull, Rig::options(), Rig::kRoomy)),
      Rig::options()};
};

TEST_F(EngineThread, ServesManyThreadsAndThenIdles) {
  std::vector<std::future<std::shared_ptr<AwaitedReply>>> clients(8);
  for (auto& client : clients) client = std::async(std::launch::async, [this] { return submit(); });
  for (auto& client : clients) {
    const auto reply = client.get();
    EXPECT_EQ(reply->wait(), Finish::kLength);
    EXPECT_EQ(reply->logprobs, expected_reply(kFull, request).logprobs);
  }
  EXPECT_EQ(engine->stats().running + engine->stats().waiting, 0);
  engine->reset_prefix_cache().wait();
  const auto cold = submit();
  cold->wait();
  EXPECT_EQ(cold->cached_tokens, 0);
}

TEST_F(EngineThread, CancelsOnRequestOnAbortAndAtItsEnd) {
  const auto cancelled = submit(true);
  engine->cancel(cancelled->id);
  EXPECT_EQ(cancelled->wait(), Finish::kCancelled);
  const auto aborted = submit(true);
  engine->pause(PauseMode::kAbort).wait();
  EXPECT_EQ(aborted->outcome->finish, Finish::kCancelled);
  const auto queued = submit();
  engine.reset();
  EXPECT_EQ(queued->outcome->finish, Finish::kCancelled);
}

TEST_F(EngineThread, APauseFreezesOrWaitsForRunningRequests) {
  const auto running = submit(true);
  engine->pause(PauseMode::kKeep).wait();
  engine->resume(running->id);
  const auto queued = submit();
  engine->pause(PauseMode::kKeep).wait();
  EXPECT_EQ(running->tokens.size(), 1);

  engine->pause(PauseMode::kWait).wait();
  EXPECT_EQ(running->tokens.size(), 20);
  EXPECT_TRUE(engine->stats().paused);
  EXPECT_EQ(engine->stats().waiting, 1);
  engine->unpause();
  EXPECT_EQ(queued->wait(), Finish::kLength);
}

}  // namespace
}  // namespace sluice::engine
