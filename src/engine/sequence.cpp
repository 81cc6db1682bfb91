#include "engine/sequence.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "engine/cache/digest.h"

namespace sluice::engine {
namespace {

constexpr double kBurstSeconds = 0.25;

template <typename Value>
void require(bool holds, std::string_view field, std::string_view rule, Value value) {
  if (holds) return;
  std::ostringstream message;
  message << field << " must be " << rule << ", not " << value;
  throw std::invalid_argument(message.str());
}

void check_params(const SamplingParams& params) {
  require(std::isfinite(params.temperature) && params.temperature >= 0, "temperature", "0 or more",
          params.temperature);
  require(params.top_k >= -1, "top_k", "-1 or more", params.top_k);
  require(params.top_p >= 0 && params.top_p <= 1, "top_p", "from 0 to 1", params.top_p);
  require(params.min_p >= 0 && params.min_p <= 1, "min_p", "from 0 to 1", params.min_p);
  require(std::isfinite(params.presence_penalty), "presence_penalty", "finite", params.presence_penalty);
  require(std::isfinite(params.frequency_penalty), "frequency_penalty", "finite", params.frequency_penalty);
  require(std::isfinite(params.repetition_penalty) && params.repetition_penalty > 0, "repetition_penalty",
          "above 0", params.repetition_penalty);
  require(params.min_tokens >= 0, "min_tokens", "0 or more", params.min_tokens);
  require(params.max_tokens >= 0, "max_tokens", "0 or more", params.max_tokens);
  require(params.logprobs.value_or(0) >= 0, "logprobs", "0 or more", params.logprobs.value_or(0));
  require(params.prompt_logprobs.value_or(0) >= 0, "prompt_logprobs", "0 or more",
          params.prompt_logprobs.value_or(0));
}

// The request's parameters, with max_tokens cut to the room that the prompt leaves.
SamplingParams checked_params(const Request& request, int vocab_size, int max_model_len) {
  SamplingParams params = request.sampling;
  check_params(params);
  const std::string token_rule = "from 0 to " + std::to_string(vocab_size - 1);
  const auto require_token = [&](std::string_view field, Token token) {
    require(token >= 0 && token < vocab_size, field, token_rule, token);
  };
  // A model that gives outputs has no logits, and `vocab_size` is then the width of its rows.
  if (request.outputs.count > 0) {
    params.max_tokens = 0;
  } else {
    for (const Token token : request.prompt) require_token("a token id in prompt", token);
  }
  for (const Token token : params.stop_tokens) require_token("a token id in stop_token_ids", token);
  for (const auto& [token, bias] : params.logit_bias) {
    require_token("a token id in logit_bias", token);
    require(!std::isnan(bias), "a bias in logit_bias", "a number", bias);
  }
  const int longest = max_model_len - (params.max_tokens > 0 ? 1 : 0);
  require(!request.prompt.empty() && std::ssize(request.prompt) <= longest, "prompt",
          "from 1 to " + std::to_string(longest) + " tokens long", request.prompt.size());
  params.max_tokens = std::min(params.max_tokens, max_model_len - static_cast<int>(request.prompt.size()));
  return params;
}

std::optional<Token> only_token(std::span<const uint32_t> mask) {
  const auto is_set = [](uint32_t word) { return word != 0; };
  const auto word = std::ranges::find_if(mask, is_set);
  if (word == mask.end() || !std::has_single_bit(*word) || std::any_of(word + 1, mask.end(), is_set)) {
    return std::nullopt;
  }
  return static_cast<Token>(word - mask.begin()) * 32 + std::countr_zero(*word);
}

}  // namespace

Sequence::Sequence(RequestId request_id, Request request, int vocab_size, int max_model_len, double now)
    : id(request_id),
      arrival(now),
      priority(request.priority),
      cache_salt(std::move(request.cache_salt)),
      checkpoint_hints(std::move(request.checkpoint_hints)),
      prompt_length(static_cast<int>(request.prompt.size())),
      params(checked_params(request, vocab_size, max_model_len)),
      listener(std::move(request.listener)),
      media(std::move(request.media)),
      adapter(std::move(request.adapter)),
      outputs(request.outputs),
      tokens(std::move(request.prompt)),
      burst_end(now + kBurstSeconds),
      vocab_size_(vocab_size),
      guide_(std::move(request.guide)),
      history_(params, tokens) {
  if (!listener) throw std::invalid_argument("a request needs a listener");
  require(outputs.first >= 0 && outputs.count >= 0 && outputs.count <= prompt_length - outputs.first,
          "the last output", "in the prompt", outputs.first + outputs.count - 1);
  name_spans();
}

void Sequence::name_spans() {
  if (media.spans.empty()) return;
  plain_prompt_ = tokens;
  int free_from = 0;
  for (size_t index = 0; index < media.spans.size(); ++index) {
    const GivenSpan& span = media.spans[index];
    require(span.position >= free_from && span.rows > 0 && span.rows <= prompt_length - span.position,
            "a span's position", "in the prompt, after the span before", span.position);
    free_from = span.end();
    if (index >= media.keys.size()) continue;
    std::array<Token, sizeof(Digest) / sizeof(Token)> words{};
    std::memcpy(words.data(), extend(Digest{}, media.keys[index]).data(), sizeof words);
    for (int row = 0; row < span.rows; ++row)
      tokens[span.position + row] = words[row % words.size()] | INT32_MIN;
  }
}

int Sequence::least_rows() const {
  const GivenSpan* span = span_at(media.spans, lease.position);
  return span != nullptr && span->whole ? span->end() - lease.position : 1;
}

int Sequence::whole_rows(int rows) const {
  const GivenSpan* span = span_at(media.spans, lease.position + rows);
  return span != nullptr && span->whole ? std::max(0, span->position - lease.position) : rows;
}

int Sequence::first_logit_position() const {
  if (outputs.count > 0) return outputs.first + outputs_taken_;
  const bool is_scoring = params.prompt_logprobs && history_.generated() == 0;
  return is_scoring ? static_cast<int>(prompt_logprobs_.size()) : length() - 1;
}

std::optional<Outcome> Sequence::take_logits(std::span<float> logits, Sampler& sampler) {
  if (outputs.count > 0) {
    listener->on_output(logits);
    if (++outputs_taken_ < outputs.count) return std::nullopt;
    listener->on_prompt(cached_tokens, {});
    return Outcome{Finish::kStop};
  }
  const int next = first_logit_position() + 1;
  if (next < prompt_length) {
    const Token token = (plain_prompt_.empty() ? tokens : plain_prompt_)[next];
    prompt_logprobs_.push_back(sampler.logprobs(logits, token, *params.prompt_logprobs));
    return std::nullopt;
  }
  if (next == prompt_length) listener->on_prompt(cached_tokens, std::move(prompt_logprobs_));
  if (params.max_tokens == 0) return Outcome{Finish::kLength};
  if (guide_) guide_->adjust(logits);
  return append(sampler.sample(logits, params, history_, mask(), next));
}

std::optional<Outcome> Sequence::take_forced_tokens() {
  // Log-probabilities need the model's logits for every token.
  if (params.logprobs || history_.generated() == 0) return std::nullopt;
  while (!paused && uncomputed() <= kMaxForcedTokens) {
    const std::optional<Token> token = only_token(mask());
    if (!token) break;
    if (std::optional<Outcome> outcome = append({*token})) return outcome;
  }
  return std::nullopt;
}

// Empty when every token is allowed.
std::span<const uint32_t> Sequence::mask() {
  if (!guide_) return {};
  if (!is_masked_.has_value()) {
    mask_.resize((vocab_size_ + 31) / 32);
    is_masked_ = guide_->mask(mask_);
    if (vocab_size_ % 32 != 0) mask_.back() &= (1U << vocab_size_ % 32) - 1;
    if (*is_masked_ && std::ranges::all_of(mask_, [](uint32_t word) { return word == 0; })) {
      throw std::runtime_error("the grammar allows no token after " + std::to_string(history_.generated()));
    }
  }
  return *is_masked_ ? std::span<const uint32_t>(mask_) : std::span<const uint32_t>();
}

std::optional<Outcome> Sequence::append(Sample sample) {
  const Token token = sample.token;
  is_masked_.reset();
  const Verdict verdict = guide_ ? guide_->accept(token) : Verdict::kGoOn;
  if (verdict == Verdict::kFail) {
    return Outcome{Finish::kFailed, "the grammar cannot go on from token " + std::to_string(token)};
  }
  tokens.push_back(token);
  history_.add(token);
  paused = !listener->on_token(token, std::move(sample.logprobs));
  if (verdict == Verdict::kStop || std::ranges::count(params.stop_tokens, token) > 0)
    return Outcome{Finish::kStop};
  if (tokens_left() == 0) return Outcome{Finish::kLength};
  return std::nullopt;
}

}  // namespace sluice::engine
