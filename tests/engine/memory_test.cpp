// What stays cached, and who runs, when memory is short.
#include "engine/rig.h"

namespace sluice::engine {
namespace {

// A state takes as much as 320 tokens, and a window as 512: a fifth of what they do in published models.
const CacheLayout kFull = fake_layout({0}, false);
const CacheLayout kRecurrent = sized_layout({{0, 256}}, 2560);
const CacheLayout kWindowed = sized_layout({{0, 256}, {128, 1024}}, 0);

Options with_context(int tokens) {
  Options options = Rig::options();
  options.max_model_len = tokens;
  return options;
}

// Its replies never come back as they were generated, and a user's message strips the turns since the last.
class Agent {
 public:
  Agent(uint64_t seed, int system_length, int first_message)
      : seed_(seed * 1000),
        system_length_(system_length),
        tokens_(random_tokens(system_length, system_length)) {
    add_user_message(first_message);
  }

  void add_user_message(int length) {
    if (user_end_ > 0) tokens_.resize(user_end_ + (tokens_.size() - user_end_) * 3 / 4);
    if (user_end_ > 0) tokens_[user_end_] = (tokens_[user_end_] + 1) % kFakeVocab;
    add_tool_result(length);
    user_end_ = size();
  }
  void add_tool_result(int length) { tokens_ = tokens_ + random_tokens(length, ++seed_); }
  int size() const { return static_cast<int>(tokens_.size()); }

  // Returns the tokens that were cached.
  int take_turn(Rig& rig) const {
    Request request = make_request(tokens_ + std::vector{1, 2, 3}, 4, seed_);
    request.snapshot_hints = {system_length_, user_end_};
    if (size() > user_end_) request.snapshot_hints.push_back(size());
    const auto reply = rig.submit(request);
    rig.drain();
    EXPECT_EQ(reply->outcome->error, "");
    return reply->cached_tokens;
  }

 private:
  uint64_t seed_;
  int system_length_;
  std::vector<Token> tokens_;
  int user_end_ = 0;
};

class Hybrids : public testing::TestWithParam<CacheLayout> {};
INSTANTIATE_TEST_SUITE_P(, Hybrids, testing::Values(kRecurrent, kWindowed),
                         [](const auto& info) { return info.index == 0 ? "Recurrent" : "Windowed"; });

TEST_P(Hybrids, TheSmallestCacheKeepsAConversationThroughTitlesAndUserTurns) {
  const Options options = with_context(4096);
  Rig rig(GetParam(), options, min_cache_bytes(GetParam(), options));
  Agent agent(1, 300, 900);
  agent.take_turn(rig);
  for (int turn = 0; turn < 3; ++turn) {
    const int user_end = agent.size();
    for (int call = 0; call < 2; ++call) {
      Agent(10 + 2 * turn + call, 20, 100).take_turn(rig);
      const int before = agent.size();
      agent.add_tool_result(60);
      EXPECT_GE(agent.take_turn(rig), before - 60 * call);
    }
    agent.add_user_message(40);
    EXPECT_GE(agent.take_turn(rig), user_end);
  }
}

TEST_P(Hybrids, TheSmallestCacheRunsEightShortRequestsAtOnce) {
  const Options options = with_context(8192);
  Rig rig(GetParam(), options, min_cache_bytes(GetParam(), options));
  for (int seed = 0; seed < 8; ++seed) rig.submit(make_request(random_tokens(10, seed), 20));
  rig.step();
  EXPECT_EQ(rig.core.stats().running, 8);
}

TEST_P(Hybrids, ASubagentsTurnsDoNotEvictItsParent) {
  const Options options = with_context(4096);
  Rig rig(GetParam(), options, 2 * min_cache_bytes(GetParam(), options));
  Agent parent(1, 300, 1000);
  parent.add_tool_result(1100);
  parent.take_turn(rig);
  Agent subagent(2, 200, 50);
  for (int turn = 0; turn < 40; ++turn) {
    const int before = turn == 0 ? 0 : subagent.size();
    subagent.add_tool_result(40);
    EXPECT_GE(subagent.take_turn(rig), before);
  }
  const int before = parent.size();
  parent.add_tool_result(50);
  EXPECT_GE(parent.take_turn(rig), before);
}

TEST_P(Hybrids, ForksOfOneTurnAllResumeThere) {
  const Options options = with_context(4096);
  Rig rig(GetParam(), options, min_cache_bytes(GetParam(), options));
  Agent parent(1, 300, 400);
  parent.add_tool_result(600);
  parent.take_turn(rig);
  for (int fork = 0; fork < 8; ++fork) {
    Agent child = parent;
    for (int skipped = 0; skipped < fork; ++skipped) child.add_tool_result(0);
    child.add_tool_result(200);
    EXPECT_GE(child.take_turn(rig), parent.size());
  }
}

TEST_P(Hybrids, ConversationsThatHaveEndedMakeWayForALiveOne) {
  const Options options = with_context(2048);
  Rig rig(GetParam(), options, 3 * min_cache_bytes(GetParam(), options));
  for (int seed = 0; seed < 8; ++seed) Agent(seed, 100, 1200).take_turn(rig);
  Agent agent(50, 100, 300);
  agent.take_turn(rig);
  int missed = 0;
  for (int turn = 0; turn < 12; ++turn) {
    Agent(60 + turn, 20, 60).take_turn(rig);
    const int before = agent.size();
    agent.add_tool_result(80);
    missed += std::max(0, before - agent.take_turn(rig));
  }
  EXPECT_LT(missed, 12 * 80);
}

TEST_P(EveryFamily, NothingMovesWhileMemoryIsPlentiful) {
  Rig rig(layout());
  for (int seed = 0; seed < 4; ++seed)
    rig.complete(make_request(std::vector{seed} + random_tokens(300, seed), 1));
  EXPECT_EQ(rig.runner.copies, layout().state_bytes > 0 ? 4 : 0);  // of each prompt's snapshot
}

// Two of the huge requests do not fit together.
class Admission : public testing::Test {
 protected:
  std::shared_ptr<Reply> submit_huge(int max_tokens) {
    return rig.submit(make_request(random_tokens(600, ++seed), max_tokens));
  }
  std::shared_ptr<Reply> submit_small(int max_tokens) {
    return rig.submit(make_request(random_tokens(70, ++seed), max_tokens));
  }

  Rig rig{kFull, Rig::options(), min_cache_bytes(kFull, Rig::options())};
  int seed = 0;
};

TEST_F(Admission, PassesOverRequestsThatDoNotFit) {
  const auto running = submit_huge(100);
  std::vector<std::shared_ptr<Reply>> queued(50);
  for (auto& reply : queued) reply = submit_huge(1);
  for (int step = 0; step < 10; ++step) rig.step();
  submit_small(1);
  rig.step();
  EXPECT_EQ(rig.core.stats().running, 2);
  EXPECT_FALSE(running->outcome);
  EXPECT_EQ(rig.core.stats().waiting, 50);
}

TEST_F(Admission, AStreamOfSmallRequestsStarvesNobody) {
  submit_huge(20);
  const auto huge = submit_huge(1);
  int steps = 0;
  for (; !huge->outcome && steps < 1000; ++steps) {
    submit_small(15);
    rig.step();
  }
  EXPECT_LT(steps, 60);
}

TEST_F(Admission, NobodyIsPreemptedForARequestThatWouldStillNotFit) {
  Request urgent = make_request(random_tokens(600, 100), 30);
  urgent.priority = -1;
  rig.submit(urgent);
  const auto small = submit_small(10);
  rig.step();
  urgent.prompt = random_tokens(600, 101);
  rig.submit(urgent);
  for (int step = 0; step < 20; ++step) rig.step();
  EXPECT_TRUE(small->outcome);
  EXPECT_EQ(rig.core.stats().preemptions, 0);
}

TEST(Fairness, OneInputDoesNotWaitForAnotherClientsThousand) {
  Rig rig(kFull);
  const auto submit = [&](int index, int seed) {
    return rig.submit({.prompt = random_tokens(30, seed), .outputs = {29, 1}, .batch_index = index});
  };
  for (int index = 0; index < 1000; ++index) submit(index, index);
  for (int step = 0; step < 3; ++step) rig.step();
  const auto alone = submit(0, 5000);
  for (int step = 0; step < 3; ++step) rig.step();
  EXPECT_TRUE(alone->outcome);
}

TEST(Fairness, SingleRequestsKeepTheirOrderAndStarveNoBatch) {
  Options options = Rig::options();
  options.max_num_seqs = 1;
  Rig rig(kFull, options);
  const auto submit = [&](int index) {
    Request request = make_request({1, 2}, 1);
    request.batch_index = index;
    return rig.submit(request);
  };
  std::vector<std::shared_ptr<Reply>> batch(5);
  for (int index = 0; index < 5; ++index) batch[index] = submit(index);
  std::vector singles{submit(0), submit(0)};
  for (int step = 0; step < 40; ++step) {
    singles.push_back(submit(0));
    rig.step();
    EXPECT_TRUE(
        std::ranges::is_partitioned(singles, [](const auto& reply) { return reply->outcome.has_value(); }));
  }
  EXPECT_TRUE(batch.back()->outcome);
}

TEST_P(EveryFamily, ADraftModelResumesWhereItsTargetDoes) {
  Options options = Rig::options();
  options.speculation.num_speculative_tokens = 3;
  Rig rig(kFull, options, Rig::kRoomy,
          std::make_unique<FakeModelRunner>(layout(), plan_limits(layout(), options, Rig::kRoomy)));
  Agent agent(1, 200, 400);
  agent.take_turn(rig);
  for (int turn = 0; turn < 3; ++turn) {
    agent.add_tool_result(50);
    rig.draft->rows_computed = 0;
    agent.take_turn(rig);
    EXPECT_GE(rig.draft->rows_computed, 50);
    EXPECT_LT(rig.draft->rows_computed, 50 + 20);
  }
}

}  // namespace
}  // namespace sluice::engine
