// Lookup, the measurements and the plan, each alone and in the engine.
#include <gmock/gmock.h>

#include <limits>
#include <numeric>
#include <random>

#include "engine/rig.h"

namespace sluice::engine {
namespace {

using testing::AllOf;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::Ge;
using testing::IsEmpty;
using testing::Le;

const CacheLayout kFull = fake_layout({0}, false);
constexpr LookupOptions kLookup{.max_tokens = 31, .corpus_tokens = 4096, .max_cached_requests = 100};

std::vector<Token> range(Token first, int count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

LookupDraft look_up(SuffixLookup& lookup, const std::vector<Token>& tokens, std::string_view salt = "") {
  lookup.forget(1);
  return lookup.propose(1, salt, tokens, 4);
}

TEST(SuffixLookup, FollowsTheLongestMatchAndThenTheCommonestToken) {
  SuffixLookup lookup(kLookup);
  const LookupDraft longest = look_up(lookup, {1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4});
  EXPECT_THAT(longest.tokens, ElementsAre(50, 51, 9, 3));
  EXPECT_EQ(longest.match_length, 4);
  EXPECT_FALSE(longest.is_ambiguous);
  const LookupDraft commonest = look_up(lookup, {7, 1, 20, 7, 1, 21, 7, 2, 22, 7});
  EXPECT_THAT(commonest.tokens, ElementsAre(1, 21, 7, 2));
  EXPECT_TRUE(commonest.is_ambiguous);
  EXPECT_THAT(look_up(lookup, {1, 2, 3}).tokens, IsEmpty());
}

TEST(SuffixLookup, ContinuesALoopAndStopsAtAnImage) {
  SuffixLookup lookup(kLookup);
  EXPECT_THAT(look_up(lookup, {5, 6, 5, 6}).tokens, ElementsAre(5, 6, 5, 6));
  EXPECT_THAT(look_up(lookup, {5, 6, 7, -9, -8, 5, 6}).tokens, ElementsAre(7));
}

TEST(SuffixLookup, FindsAMatchFarBackWhileTheRequestGrows) {
  SuffixLookup lookup(kLookup);
  std::vector<Token> tokens = random_tokens(100, 1);
  for (int round = 0; round < 9; ++round) {
    lookup.propose(1, "", tokens, 4);
    tokens = tokens + random_tokens(static_cast<int>(tokens.size()), 2 + round);
  }
  const std::vector<Token> start(tokens.begin() + 20, tokens.begin() + 32);
  EXPECT_THAT(lookup.propose(1, "", tokens + start, 4).tokens,
              testing::ElementsAreArray(tokens.begin() + 32, tokens.begin() + 36));
}

TEST(SuffixLookup, AReplyServesOnlyItsOwnSalt) {
  // The smallest table, so that the salts' entries share its buckets.
  SuffixLookup lookup({.max_tokens = 4, .corpus_tokens = 64, .max_cached_requests = 100});
  lookup.add_reply("a", range(100, 20), 5);
  const LookupDraft own = look_up(lookup, range(108, 10), "a");
  EXPECT_THAT(own.tokens, ElementsAre(118, 119));
  EXPECT_TRUE(own.is_from_corpus);
  for (int salt = 0; salt < 200; ++salt)
    EXPECT_THAT(look_up(lookup, range(108, 10), std::string(salt, 'b')).tokens, IsEmpty());
}

TEST(SuffixLookup, ForgetsTheOldestRepliesAtEitherBound) {
  for (const auto& [tokens, replies] : {std::pair{300, 1000}, {100000, 6}, {100000, 1}}) {
    SuffixLookup lookup({.max_tokens = 4, .corpus_tokens = tokens, .max_cached_requests = replies});
    for (int reply = 0; reply < 40; ++reply) {
      lookup.add_reply("", range(100 * reply, 30), 1);
      EXPECT_LE(lookup.corpus_tokens(), std::min(tokens, 31 * replies));
      EXPECT_EQ(look_up(lookup, range(100 * reply, 9)).tokens, range(100 * reply + 9, 4));
    }
    EXPECT_THAT(look_up(lookup, range(0, 9)).tokens, IsEmpty());
    lookup.add_reply("", range(0, 200000), 1);
    EXPECT_LE(lookup.corpus_tokens(), tokens);
  }
}

TEST(StepCost, LearnsWhereRowsStopBeingFreeWhileTheMachineDrifts) {
  const auto truth = [](int rows) { return std::max(1 + 0.02 * (rows - 1), 0.25 * rows); };
  StepCost cost(32);
  std::mt19937 random(1);
  for (int step = 0; step < 400; ++step) {
    const int rows = std::array{1, 1, 2, 3, 4, 6, 9, 16}[random() % 8];
    const double load = (1 + step / 100.0) * (random() % 20 == 0 ? 3 : 1 + 0.001 * (random() % 100));
    cost.record(1, rows, 0.01 * load * truth(rows));
  }
  for (const int rows : {2, 4, 9, 16}) EXPECT_THAT(cost.of(rows) / truth(rows), DoubleNear(1, 0.15)) << rows;
}

std::vector<double> chances(double rate, int count) {
  std::vector<double> all;
  for (double chance = rate; std::ssize(all) < count; chance *= rate) all.push_back(chance);
  return all;
}

DraftCost linear(double row, double pass = 0) {
  return [=](int rows, int passes) { return 1 + row * rows + pass * passes; };
}

TEST(DraftPlan, TheLengthFollowsAcceptanceAndCost) {
  const auto length = [](double rate, double row) {
    return plan_drafts(std::array{DraftChances{chances(rate, 31)}}, linear(row)).front().length;
  };
  EXPECT_EQ(length(0.99, 0.1), 31);
  EXPECT_EQ(length(0.5, 0.1), 2);  // 1.75 / 1.2, against 1.5 / 1.1 and 1.875 / 1.3
  EXPECT_EQ(length(0.5, 0.6), 0);
}

TEST(DraftPlan, TakesTheBetterSource) {
  const auto choice = [](double lookup, double pass) {
    return plan_drafts(std::array{DraftChances{chances(lookup, 31), chances(0.8, 5)}}, linear(0.05, pass))
        .front();
  };
  EXPECT_FALSE(choice(0.95, 0.05).is_from_model);
  EXPECT_TRUE(choice(0.5, 0.05).is_from_model);
  EXPECT_FALSE(choice(0.5, 0.5).is_from_model);
  EXPECT_GT(choice(0.5, 0.5).length, 0);
}

TEST(DraftPlan, OneRequestThatCopiesSlowsTheOthersLittle) {
  std::vector<DraftChances> sequences(8);
  sequences[0].lookup = chances(0.99, 31);
  EXPECT_THAT(plan_drafts(sequences, linear(0.03)).front().length, AllOf(Ge(2), Le(5)));
}

TEST(DraftPlan, KeepsWithinTheRowsThatFit) {
  const std::vector<DraftChances> sequences(2, {chances(0.99, 31)});
  const std::vector<DraftChoice> choices = plan_drafts(
      sequences, [](int rows, int) { return rows <= 10 ? 1 : std::numeric_limits<double>::infinity(); });
  EXPECT_EQ(choices[0].length, 5);
  EXPECT_EQ(choices[1].length, 5);
}

Options with_lookup() {
  Options options = Rig::options();
  options.speculation.lookup = kLookup;
  return options;
}

// A reply of random tokens, which only an earlier reply can predict.
Request unpredictable(std::string salt = "") {
  Request request = make_request(random_tokens(30, 1), 200);
  request.sampling.temperature = 100;
  request.cache_salt = std::move(salt);
  return request;
}

uint64_t steps_for(Rig& rig, const Request& request) {
  const uint64_t before = rig.core.stats().steps;
  rig.complete(request);
  return rig.core.stats().steps - before;
}

TEST_P(EveryFamily, AnEarlierReplyIsDraftedFromWithinItsSalt) {
  Rig rig(layout(), with_lookup());
  EXPECT_GT(steps_for(rig, unpredictable()), 180);
  EXPECT_LT(steps_for(rig, unpredictable()), 25);
  EXPECT_GT(steps_for(rig, unpredictable("other")), 180);
  rig.core.reset_prefix_cache();
  EXPECT_GT(steps_for(rig, unpredictable()), 180);
}

TEST(Speculation, KeepsNoReplyWithoutPrefixCaching) {
  Options options = with_lookup();
  options.enable_prefix_caching = false;
  Rig rig(kFull, options);
  for (int turn = 0; turn < 2; ++turn) EXPECT_GT(steps_for(rig, unpredictable()), 180);
}

Request counting_on(int tokens) {
  Request request = make_request(range(0, kFakeVocab) + range(0, kFakeVocab), tokens);
  request.sampling.temperature = 0;
  return request;
}

TEST(Speculation, DraftsShrinkWhereRowsAreDear) {
  const auto draft_length = [](double row_seconds) {
    Rig rig(kFull, with_lookup());
    rig.runner.after_run = [&](const StepInput& batch, auto) {
      rig.now += 1 + row_seconds * static_cast<double>(batch.tokens.size() - 1);
    };
    rig.complete(counting_on(900));
    const Stats stats = rig.core.stats();
    return static_cast<double>(stats.speculation.draft_tokens) / static_cast<double>(stats.steps);
  };
  EXPECT_GT(draft_length(0.01), 8);
  EXPECT_LT(draft_length(0.9), 1.5);
}

TEST(Speculation, AMissOnRecurrentLayersRepeatsNoRowAndCopiesNoState) {
  Options options = with_lookup();
  options.enable_prefix_caching = false;
  Rig rig(fake_layout({0}, true), options);
  rig.runner.draft_rows = 32;
  rig.complete(counting_on(300));
  const SpeculationStats stats = rig.core.stats().speculation;
  EXPECT_GT(stats.accepted_tokens, 100);
  EXPECT_GT(stats.draft_tokens, stats.accepted_tokens + 100);
  EXPECT_EQ(rig.runner.rows_computed, 2 * kFakeVocab + 299 + stats.draft_tokens - stats.accepted_tokens);
  EXPECT_EQ(rig.runner.copies, 0);
}

// Allows odd tokens alone.
class OddGuide final : public Guide {
 public:
  bool mask(std::span<uint32_t> allowed) override {
    std::ranges::fill(allowed, 0xaaaaaaaa);
    return true;
  }
  size_t validate(std::span<const Token> draft) const override {
    return std::ranges::find_if(draft, [](Token token) { return token % 2 == 0; }) - draft.begin();
  }
  Verdict accept(Token) override { return Verdict::kGoOn; }
};

TEST(Speculation, NoRowIsSpentOnATokenThatTheGrammarForbids) {
  Rig rig(kFull, with_lookup());
  Request request = make_request(random_tokens(100, 1), 300);
  request.guide = std::make_shared<OddGuide>();
  rig.runner.after_run = [](const StepInput& batch, auto) {
    if (batch.sequences.front().position < 100) return;
    for (const Token token : batch.tokens) EXPECT_EQ(token % 2, 1);
  };
  rig.complete(request);
  EXPECT_GT(rig.core.stats().speculation.draft_tokens, 10);
}

}  // namespace
}  // namespace sluice::engine
