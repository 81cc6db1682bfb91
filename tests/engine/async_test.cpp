// Async scheduling. property_test.cpp runs it under random traffic too.
#include <stdexcept>

#include "engine/rig.h"

namespace sluice::engine {
namespace {

Options async_options() {
  Options options = Rig::options();
  options.async_scheduling = true;
  return options;
}

// As ForcingGuide, but on a worker, as a grammar is.
class CostlyGuide final : public ForcingGuide {
 public:
  CostlyGuide() : ForcingGuide(9, 4) {}
  bool mask_is_costly() const override { return true; }
};

TEST_P(EveryFamily, EveryStepButTheFirstIsSubmittedAhead) {
  Rig rig(layout(), async_options());
  Request request = make_request(random_tokens(300, 1), 40);
  request.sampling.frequency_penalty = 0.3F;
  rig.complete(request);
  EXPECT_EQ(rig.async_runner.overlapped_steps, rig.core.stats().steps - 1);
  // No row is computed for a token past max_tokens.
  EXPECT_EQ(rig.runner.rows_computed, 300 + 39);
}

TEST_P(EveryFamily, TheNextTurnResumesAfterAStopThatCameTooLateForTheNextStep) {
  Rig rig(layout(), async_options());
  Request first = make_request(random_tokens(70, 2), 200);
  first.sampling.stop_token_ids = {expected_reply(layout(), first).tokens[20]};
  const Reply reply = rig.complete(first);
  ASSERT_EQ(reply.outcome->finish, Finish::kStop);
  const std::vector<Token> history = first.prompt + reply.tokens;
  EXPECT_EQ(rig.runner.rows_computed, std::ssize(history));
  EXPECT_GE(rig.complete(make_request(history + random_tokens(9, 3), 5)).cached_tokens,
            std::ssize(history) - 1);
}

TEST(AsyncScheduling, APausedRequestGetsNoFurtherToken) {
  Rig rig(fake_layout({0}, true), async_options());
  const Request request = make_request(random_tokens(10, 4), 20);
  const std::shared_ptr<Reply> reply = rig.submit(request);
  reply->is_reading = false;
  rig.drain();
  EXPECT_EQ(reply->tokens.size(), 1);
  reply->is_reading = true;
  rig.core.resume(reply->id);
  rig.drain();
  rig.expect_exact(*reply, request);
}

TEST(AsyncScheduling, WaitsWhileAGrammarRuns) {
  Rig rig(fake_layout({0}, false), async_options());
  Request request = make_request(random_tokens(10, 5), 30);
  request.guide = std::make_shared<CostlyGuide>();
  const std::shared_ptr<Reply> reply = rig.submit(request);
  rig.drain();
  request.guide = std::make_shared<ForcingGuide>(9, 4);
  rig.expect_exact(*reply, request);
  EXPECT_EQ(rig.async_runner.overlapped_steps, 0);
}

TEST(AsyncScheduling, GivesWayToDraftsThatPay) {
  Options options = async_options();
  options.speculation.lookup = {8, 1, 64, 1000, 10};
  Rig rig(fake_layout({0}, false), options);
  Request request = make_request(random_tokens(10, 6), 300);
  request.sampling.temperature = 0;
  rig.complete(request);
  EXPECT_GT(rig.async_runner.overlapped_steps, 0);
  EXPECT_GT(rig.core.stats().speculation.accepted_tokens, 100);
}

TEST(AsyncScheduling, NothingOfAPassThatFailsLateStaysCached) {
  Rig rig(fake_layout({0}, false), async_options());
  const Request request = make_request(random_tokens(100, 7), 5);
  const std::shared_ptr<Reply> reply = rig.submit(request);
  rig.step();
  rig.async_runner.before_output = [] { throw std::runtime_error("lost"); };
  EXPECT_THROW(rig.step(), std::runtime_error);
  rig.core.fail_all("lost");
  rig.async_runner.before_output = {};
  EXPECT_EQ(rig.complete(request).cached_tokens, 0);
  EXPECT_EQ(reply->outcome->error, "lost");
}

}  // namespace
}  // namespace sluice::engine
