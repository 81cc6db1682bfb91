// The sampler against the definitions, worked out with a full sort in double precision.
#include "executor/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace sluice::engine {
namespace {

std::vector<float> random_logits(int count, float spread) {
  std::mt19937 random(count);
  std::normal_distribution<float> normal(3, spread);
  std::vector<float> logits(count);
  for (float& logit : logits) logit = normal(random);
  return logits;
}

std::vector<Token> by_rank(const std::vector<float>& logits) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](Token a, Token b) { return logits[a] != logits[b] ? logits[a] > logits[b] : a < b; });
  return order;
}

std::vector<double> probabilities(const std::vector<float>& logits, const SamplingParams& params) {
  const std::vector<Token> order = by_rank(logits);
  std::vector<double> weights(logits.size());
  for (int rank = 0; rank < (params.top_k > 0 ? *params.top_k : std::ssize(order)); ++rank) {
    const double weight =
        std::exp((1.0 * logits[order[rank]] - logits[order[0]]) / params.temperature.value_or(1));
    if (weight >= params.min_p.value_or(0)) weights[order[rank]] = weight;
  }
  const double nucleus = params.top_p.value_or(1) * std::reduce(weights.begin(), weights.end());
  double kept = 0;
  for (const Token token : order) {
    if (kept >= nucleus && params.top_p.value_or(1) < 1) weights[token] = 0;
    kept += weights[token];
  }
  for (double& weight : weights) weight /= kept;
  return weights;
}

Token choose(std::vector<float> logits, SamplingParams params, const std::vector<Token>& prompt = {},
             const std::vector<Token>& generated = {}, const std::vector<uint32_t>& mask = {}) {
  params.temperature = 0;
  TokenHistory history(params, prompt);
  for (const Token token : generated) history.add(token);
  return Sampler().sample(logits, params, history, mask, 0).token;
}

TEST(Sampler, DrawsEachTokenAsOftenAsItShould) {
  constexpr int kDraws = 40'000;
  const std::vector<float> logits = random_logits(333, 2);
  Sampler sampler;
  for (const SamplingParams& params :
       std::vector<SamplingParams>{{},
                                   {.temperature = 0.5},
                                   {.temperature = 3, .top_k = 4},
                                   {.top_k = 50},
                                   {.top_p = 0.3},
                                   {.temperature = 2, .top_p = 0.9},
                                   {.temperature = 1.5, .min_p = 0.1},
                                   {.top_k = 20, .top_p = 0.8, .min_p = 0.02}}) {
    std::vector<int> counts(logits.size());
    for (int position = 0; position < kDraws; ++position) ++counts.at(sampler.draw(logits, params, position));
    const std::vector<double> expected = probabilities(logits, params);
    for (size_t token = 0; token < logits.size(); ++token) {
      const double mean = expected[token] * kDraws;
      EXPECT_NEAR(counts[token], mean, mean == 0 ? 0 : 4.5 * std::sqrt(mean) + 2) << "token " << token;
    }
  }
}

TEST(Sampler, ADrawDependsOnSeedAndPositionAlone) {
  const std::vector<float> logits = random_logits(5000, 0.1);
  Sampler used;
  used.draw(random_logits(9000, 5), {.top_p = 0.5}, 3);
  EXPECT_EQ(used.draw(logits, {.seed = 1}, 7), Sampler().draw(logits, {.seed = 1}, 7));
  EXPECT_NE(used.draw(logits, {.seed = 1}, 7), used.draw(logits, {.seed = 2}, 7));
  EXPECT_NE(used.draw(logits, {.seed = 1}, 8), used.draw(logits, {.seed = 2}, 7));
}

TEST(Sampler, ExtremeSettingsAreGreedyOrUniform) {
  const std::vector<float> logits = random_logits(1000, 2);
  Sampler sampler;
  for (const SamplingParams& params : std::vector<SamplingParams>{{.temperature = 0},
                                                                  {.temperature = 1e-38F},
                                                                  {.top_k = 1},
                                                                  {.top_p = 0},
                                                                  {.top_p = 1e-9F},
                                                                  {.min_p = 1}}) {
    for (int position = 0; position < 50; ++position)
      EXPECT_EQ(sampler.draw(logits, params, position), by_rank(logits)[0]);
  }
  std::vector<int> counts(4);
  const std::vector<float> few{-INFINITY, 1, 900, -INFINITY};
  for (int position = 0; position < 200; ++position)
    ++counts.at(sampler.draw(few, {.temperature = 3e38F}, position));
  EXPECT_EQ(counts[1] + counts[2], 200);
  EXPECT_NEAR(counts[1], 100, 30);
}

TEST(Sampler, LogprobsMatchTheDefinitionAtEveryVocabularySize) {
  for (const int size : {1, 5, 64, 65, 151'936}) {
    const std::vector<float> logits = random_logits(size, 4);
    const std::vector<Token> order = by_rank(logits);
    const std::vector<double> expected = probabilities(logits, {});
    const PositionLogprobs found = Sampler().logprobs(logits, order[size / 2], 20);
    EXPECT_NEAR(found.chosen.logprob, std::log(expected[order[size / 2]]), 1e-5);
    EXPECT_EQ(found.chosen.rank, size / 2 + 1);
    ASSERT_EQ(std::ssize(found.top), std::min(size, 20));
    for (const TokenLogprob& top : found.top) {
      EXPECT_EQ(top.token, order[top.rank - 1]);
      EXPECT_NEAR(top.logprob, std::log(expected[top.token]), 1e-5);
    }
  }
}

TEST(Sampler, LogprobsAreTheModelsOwn) {
  std::vector<float> logits{std::log(0.75F), std::log(0.25F)};
  const SamplingParams params{.temperature = 0.1, .logit_bias = {{1, 100}}, .logprobs = 2};
  const Sample sample = Sampler().sample(logits, params, TokenHistory(params, {}), {}, 0);
  EXPECT_EQ(sample.token, 1);
  EXPECT_NEAR(sample.logprobs->chosen.logprob, std::log(0.25), 1e-6);
  EXPECT_EQ(sample.logprobs->chosen.logprob, sample.logprobs->top[1].logprob);
}

TEST(Sampler, RepetitionCountsThePromptAndTheOtherPenaltiesDoNot) {
  EXPECT_EQ(choose({3, 2}, {.repetition_penalty = 1.6}, {0}), 1);
  EXPECT_EQ(choose({3, 2}, {.repetition_penalty = 1.4}, {0}, {0, 0}), 0);
  EXPECT_EQ(choose({-2, -3}, {.repetition_penalty = 1.6}, {}, {0}), 1);
  EXPECT_EQ(choose({3, 2}, {.presence_penalty = 2, .frequency_penalty = 2, .repetition_penalty = 1.01}, {0}),
            0);
  EXPECT_EQ(choose({3, 2}, {.presence_penalty = 0.9}, {}, {0, 0}), 0);
  EXPECT_EQ(choose({3, 2}, {.presence_penalty = 1.1}, {}, {0}), 1);
  EXPECT_EQ(choose({3, 2}, {.frequency_penalty = 0.6}, {}, {0}), 0);
  EXPECT_EQ(choose({3, 2}, {.frequency_penalty = 0.6}, {}, {0, 0}), 1);
  EXPECT_EQ(choose({2, 3}, {.repetition_penalty = 1e-44F}, {0}), 0);
}

TEST(Sampler, AMaskOutranksBiasAndMinTokens) {
  EXPECT_EQ(choose({3, 2, 1}, {.logit_bias = {{0, 100}}}, {}, {}, {0b110}), 1);
  EXPECT_EQ(choose({3, 2, 1}, {.stop_token_ids = {1}, .min_tokens = 1}, {}, {}, {0b110}), 2);
  EXPECT_EQ(choose({3, 2, 1}, {.stop_token_ids = {1, 2}, .min_tokens = 1}, {}, {}, {0b110}), 1);
}

TEST(Sampler, RefusesLogitsThatAreNotFinite) {
  for (const float bad : {NAN, INFINITY}) {
    for (const int place : {0, 70, 199}) {
      std::vector<float> logits = random_logits(200, 1);
      logits[place] = bad;
      EXPECT_THROW(Sampler().draw(logits, {}, 0), std::runtime_error);
    }
  }
}

}  // namespace
}  // namespace sluice::engine
