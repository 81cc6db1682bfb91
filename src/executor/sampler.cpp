#include "executor/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

namespace sluice {
namespace {

constexpr float kImpossible = -std::numeric_limits<float>::infinity();
constexpr float kLargestLogit = 1e30F;
constexpr float kGreedyBelow = 1e-5F;

// SplitMix64's step.
uint64_t mix(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// In [0, 1). It has no state, so batching, preemption and speculation cannot change a draw.
double uniform(uint64_t seed, int position, int attempt) {
  return static_cast<double>(mix(mix(mix(seed) + position) + attempt) >> 11) * 0x1p-53;
}

// An extreme penalty or bias must not turn a logit into infinity.
float bounded(float logit) { return std::clamp(logit, -kLargestLogit, kLargestLogit); }

void apply_mask(std::span<const uint32_t> mask, std::span<float> logits) {
  for (size_t word = 0; word < mask.size(); ++word) {
    const std::span<float> some = logits.subspan(word * 32, std::min<size_t>(32, logits.size() - word * 32));
    if (mask[word] == 0) {
      std::ranges::fill(some, kImpossible);
      continue;
    }
    for (uint32_t banned = ~mask[word]; banned != 0; banned &= banned - 1) {
      const auto bit = static_cast<size_t>(std::countr_zero(banned));
      if (bit < some.size()) some[bit] = kImpossible;
    }
  }
}

// A grammar that is complete outranks min_tokens: nothing else could follow.
void ban_stop_tokens(const std::vector<Token>& stop_tokens, std::span<float> logits) {
  std::vector<std::pair<Token, float>> banned;
  for (const Token token : stop_tokens) {
    if (logits[token] != kImpossible) banned.emplace_back(token, std::exchange(logits[token], kImpossible));
  }
  if (std::ranges::any_of(logits, [](float logit) { return logit != kImpossible; })) return;
  for (const auto& [token, logit] : banned) logits[token] = logit;
}

bool gives_logits(const SamplingParams& params) {
  return params.logprobs_mode == LogprobsMode::kRawLogits ||
         params.logprobs_mode == LogprobsMode::kProcessedLogits;
}

bool gives_processed(const SamplingParams& params) {
  return params.logprobs_mode == LogprobsMode::kProcessedLogprobs ||
         params.logprobs_mode == LogprobsMode::kProcessedLogits;
}

// The least logit in the nucleus of those from `floor` up.
float nucleus_floor(std::span<const float> logits, float floor, float temperature, float top_p) {
  std::vector<float> kept;
  std::ranges::copy_if(logits, std::back_inserter(kept), [&](float logit) { return logit >= floor; });
  std::ranges::sort(kept, std::greater());
  const auto weight = [&](float logit) {
    return std::exp(static_cast<double>(logit - kept.front()) / temperature);
  };
  double mass = 0;
  for (const float logit : kept) mass += weight(logit);
  mass *= top_p;
  for (const float logit : kept) {
    mass -= weight(logit);
    if (mass <= 0) return logit;
  }
  return floor;
}

void penalize(const SamplingParams& params, const TokenHistory& history, std::span<float> logits) {
  const float repetition = params.repetition_penalty.value_or(1);
  const float frequency = params.frequency_penalty.value_or(0);
  const float presence = params.presence_penalty.value_or(0);
  for (const auto& [token, count] : history.counts()) {
    float logit = logits[token];
    logit = bounded(logit > 0 ? logit / repetition : logit * repetition);
    if (count > 0) logit -= frequency * static_cast<float>(count) + presence;
    logits[token] = bounded(logit);
  }
}

}  // namespace

Sample Sampler::sample(std::span<float> logits, const SampleRow& row) {
  const SamplingParams& params = *row.params;
  if (row.mode == SampleRow::Mode::kScore) return score(logits, row);
  if (row.mode == SampleRow::Mode::kDraft)
    return {draw(logits.first(std::min<size_t>(row.vocab_size, logits.size())), params, row.position)};
  if (row.logits_processor) row.logits_processor(logits);
  return sample(logits, params, *row.history, row.grammar_bitmask, row.position);
}

Sample Sampler::sample(std::span<float> logits, const SamplingParams& params, const TokenHistory& history,
                       std::span<const uint32_t> mask, int position) {
  if (params.logprobs) raw_.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : params.logit_bias) logits[token] = bounded(logits[token] + bias);
  penalize(params, history, logits);
  apply_mask(mask, logits);
  if (history.generated() < params.min_tokens) ban_stop_tokens(params.stop_token_ids, logits);

  Sample sample{.token = draw(logits, params, position)};
  if (!params.logprobs) return sample;
  if (gives_processed(params) || params.return_sampling_mask) process(logits, params, sample.token);
  sample.logprobs = logprobs(gives_processed(params) ? logits : std::span(raw_), sample.token,
                             *params.logprobs, params.logprob_token_ids, gives_logits(params));
  if (!params.return_sampling_mask) return sample;
  const bool is_greedy = params.temperature.value_or(1) < kGreedyBelow;
  for (Token token = 0; token < std::ssize(logits); ++token) {
    if (is_greedy ? token == sample.token : logits[token] != kImpossible)
      sample.logprobs->sampling_mask.push_back(token);
  }
  return sample;
}

Sample Sampler::score(std::span<const float> logits, const SampleRow& row) {
  const bool as_logits = gives_logits(*row.params);
  PositionLogprobs result =
      logprobs(logits, row.token, row.params->prompt_logprobs.value_or(0), {}, as_logits);
  if (row.listed.empty()) return {row.token, std::move(result)};
  const double log_total =
      as_logits ? 0 : distribution_.max() + std::log(distribution_.exponentiate(1, kImpossible));
  for (const Token token : row.listed)
    result.listed_logprobs.push_back(token < 0 ? kImpossible : static_cast<float>(logits[token] - log_total));
  return {row.token, std::move(result)};
}

// The least logit that min_p and top_k keep. The logits must be loaded.
float Sampler::floor_of(std::span<const float> logits, const SamplingParams& params) {
  const float floor =
      distribution_.max() + params.temperature.value_or(1) * std::log(params.min_p.value_or(0));
  const int top_k = params.top_k.value_or(0);
  return top_k > 0 && top_k < std::ssize(logits) ? std::max(floor, logits[distribution_.top_k(top_k).back()])
                                                 : floor;
}

// Turns the logits into those of the distribution that `draw` took its token from. As in vLLM, greedy
// sampling leaves them as they are.
void Sampler::process(std::span<float> logits, const SamplingParams& params, Token drawn) {
  const float temperature = params.temperature.value_or(1);
  if (temperature < kGreedyBelow) return;
  load(logits);
  float floor = floor_of(logits, params);
  // `draw` sums in another order, which may round a token at the edge into the nucleus.
  if (params.top_p.value_or(1) < 1)
    floor = std::min(nucleus_floor(logits, floor, temperature, *params.top_p), logits[drawn]);
  for (float& logit : logits)
    logit = logit >= floor && logit != kImpossible ? bounded(logit / temperature) : kImpossible;
}

Token Sampler::draw(std::span<const float> logits, const SamplingParams& params, int position) {
  const float temperature = params.temperature.value_or(1);
  const int top_k = params.top_k.value_or(0);
  const float top_p = params.top_p.value_or(1);
  const float min_p = params.min_p.value_or(0);
  const uint64_t seed = params.seed.value_or(0);
  load(logits);
  if (temperature < kGreedyBelow || top_k == 1) return distribution_.argmax();

  const bool has_top_k = top_k > 0 && top_k < std::ssize(logits);
  if (!has_top_k && min_p == 0 && top_p >= 1) return draw_from_all(temperature, seed, position);

  double mass = distribution_.exponentiate(temperature, floor_of(logits, params));
  const double nucleus = top_p * mass;
  // A token is in the nucleus if those that outweigh it do not fill it. One that is not rules out all lighter
  // ones too, so each attempt halves the mass on average, and what is accepted has its right probability.
  for (int attempt = 0;; ++attempt) {
    const Token token = distribution_.inverse_cdf(mass * uniform(seed, position, attempt));
    if (top_p >= 1 || logits[token] == distribution_.max()) return token;
    mass = distribution_.keep_likelier_than(token);
    if (mass < nucleus || mass == 0) return token;
  }
}

Token Sampler::draw_from_all(float temperature, uint64_t seed, int position) {
  distribution_.prepare_proposals(temperature);
  for (int attempt = 0;; attempt += 2) {
    const std::optional<Token> token = distribution_.propose(temperature, uniform(seed, position, attempt),
                                                             uniform(seed, position, attempt + 1));
    if (token) return *token;
  }
}

PositionLogprobs Sampler::logprobs(std::span<const float> logits, Token token, int alternatives,
                                   std::span<const Token> listed, bool as_logits) {
  load(logits);
  const double log_total =
      as_logits ? 0 : distribution_.max() + std::log(distribution_.exponentiate(1, kImpossible));
  const auto logprob = [&](Token of) { return static_cast<float>(logits[of] - log_total); };
  const auto ranked = [&](Token of) {
    return TokenLogprob{of, logprob(of), distribution_.count_above(logits[of]) + 1};
  };
  PositionLogprobs result{.chosen = ranked(token)};
  for (const Token of : listed) result.top.push_back(ranked(of));
  std::ranges::sort(result.top, {}, [](const TokenLogprob& of) { return std::pair(of.rank, of.token); });
  if (alternatives == 0 || !listed.empty()) return result;

  const std::span<Token> top = distribution_.top_k(alternatives);
  std::ranges::sort(top, {}, [&](Token of) { return std::pair(-logits[of], of); });
  result.top.reserve(top.size());
  for (const Token of : top) result.top.push_back({of, logprob(of), static_cast<int>(result.top.size()) + 1});
  return result;
}

void Sampler::load(std::span<const float> logits) {
  distribution_.load(logits);
  if (!distribution_.is_valid()) {
    throw std::runtime_error(std::string(kNonFiniteLogits));
  }
}

}  // namespace sluice
