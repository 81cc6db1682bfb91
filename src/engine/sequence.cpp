#include "engine/sequence.h"

#include <algorithm>

#include <cmath>
#include <cstring>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "engine/kv_cache/digest.h"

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
  const auto check = [](const auto& value, std::string_view field, std::string_view rule, auto holds) {
    if (value) require(holds(*value), field, rule, *value);
  };
  const auto is_finite = [](float value) { return std::isfinite(value); };
  const auto is_fraction = [](float value) { return value >= 0 && value <= 1; };
  const auto is_count = [](int value) { return value >= 0; };
  check(params.temperature, "temperature", "0 or more",
        [&](float value) { return is_finite(value) && value >= 0; });
  check(params.top_k, "top_k", "-1 or more", [](int value) { return value >= -1; });
  check(params.top_p, "top_p", "from 0 to 1", is_fraction);
  check(params.min_p, "min_p", "from 0 to 1", is_fraction);
  check(params.presence_penalty, "presence_penalty", "finite", is_finite);
  check(params.frequency_penalty, "frequency_penalty", "finite", is_finite);
  check(params.repetition_penalty, "repetition_penalty", "above 0",
        [&](float value) { return is_finite(value) && value > 0; });
  require(params.min_tokens >= 0, "min_tokens", "0 or more", params.min_tokens);
  check(params.max_tokens, "max_tokens", "0 or more", is_count);
  check(params.logprobs, "logprobs", "0 or more", is_count);
  check(params.prompt_logprobs, "prompt_logprobs", "0 or more", is_count);
}

// The request's parameters, with max_tokens cut to the room that the prompt leaves.
SamplingParams checked_params(const Request& request, int vocab_size, int max_model_len) {
  SamplingParams params = request.sampling;
  check_params(params);
  const std::string token_rule = "from 0 to " + std::to_string(vocab_size - 1);
  const auto require_token = [&](std::string_view field, Token token) {
    require(token >= 0 && token < vocab_size, field, token_rule, token);
  };
  // A pooling model has no logits, and `vocab_size` is then the width of its output.
  if (request.outputs.count > 0) {
    params.max_tokens = 0;
  } else {
    for (const Token token : request.prompt) require_token("a token id in prompt", token);
  }
  for (const Token token : params.stop_token_ids) require_token("a token id in stop_token_ids", token);
  for (const auto& [token, bias] : params.logit_bias) {
    require_token("a token id in logit_bias", token);
    require(!std::isnan(bias), "a bias in logit_bias", "a number", bias);
  }
  const int max_tokens = params.max_tokens.value_or(max_model_len);
  const int longest = max_model_len - (max_tokens > 0 ? 1 : 0);
  require(!request.prompt.empty() && std::ssize(request.prompt) <= longest, "prompt",
          "from 1 to " + std::to_string(longest) + " tokens long", request.prompt.size());
  require(params.prompt_logprob_start >= 0 && params.prompt_logprob_start < std::ssize(request.prompt),
          "prompt_logprob_start", "a position in the prompt", params.prompt_logprob_start);
  params.max_tokens = std::min(max_tokens, max_model_len - static_cast<int>(request.prompt.size()));
  return params;
}

}  // namespace

Sequence::Sequence(RequestId request_id, Request request, int vocab_size, int max_model_len, double now)
    : id(request_id),
      arrival(now),
      priority(request.priority),
      batch_index(request.batch_index),
      cache_salt(std::move(request.cache_salt)),
      snapshot_hints(std::move(request.snapshot_hints)),
      prompt_length(static_cast<int>(request.prompt.size())),
      params(checked_params(request, vocab_size, max_model_len)),
      listener(std::move(request.listener)),
      guide(std::move(request.guide)),
      media(std::move(request.media)),
      adapter(std::move(request.adapter)),
      outputs(request.outputs),
      kv_transfer_params(std::move(request.kv_transfer_params)),
      tokens(std::move(request.prompt)),
      mask(guide.get(), vocab_size),
      burst_end(now + kBurstSeconds),
      history_(params, tokens) {
  if (!listener) throw std::invalid_argument("a request needs a listener");
  require(outputs.first >= 0 && outputs.count >= 0 && outputs.count <= prompt_length - outputs.first,
          "the last output", "in the prompt", outputs.first + outputs.count - 1);
  hash_inputs_embeds();
}

void Sequence::hash_inputs_embeds() {
  if (media.inputs_embeds.empty()) return;
  plain_prompt_ = tokens;
  int free_from = 0;
  for (size_t index = 0; index < media.inputs_embeds.size(); ++index) {
    const InputEmbeds& embeds = media.inputs_embeds[index];
    require(embeds.position >= free_from && embeds.rows > 0 && embeds.rows <= prompt_length - embeds.position,
            "the position of inputs_embeds", "in the prompt, after those before", embeds.position);
    free_from = embeds.end();
    if (index >= media.hashes.size()) continue;
    std::array<Token, sizeof(Digest) / sizeof(Token)> words{};
    std::memcpy(words.data(), extend(Digest{}, media.hashes[index]).data(), sizeof words);
    for (int row = 0; row < embeds.rows; ++row)
      tokens[embeds.position + row] = words[row % words.size()] | INT32_MIN;
  }
}

int Sequence::min_rows() const {
  const InputEmbeds* embeds = embeds_at(media.inputs_embeds, blocks.position);
  return embeds != nullptr && embeds->bidirectional ? embeds->end() - blocks.position : 1;
}

int Sequence::unsplit_rows(int rows) const {
  const InputEmbeds* embeds = embeds_at(media.inputs_embeds, blocks.position + rows);
  return embeds != nullptr && embeds->bidirectional ? std::max(0, embeds->position - blocks.position) : rows;
}

int Sequence::first_logit_position() const {
  if (is_pooling()) return outputs.first + outputs_taken_;
  return params.prompt_logprobs && !is_prompt_done_
             ? params.prompt_logprob_start + static_cast<int>(prompt_logprobs_.size())
             : length() - 1;
}

bool Sequence::may_jump_forward() const {
  // Logprobs need the model's logits for every token.
  if (!guide || params.logprobs || history_.generated() == 0) return false;
  return !outcome && !is_blocked() && uncomputed() <= kMaxForcedTokens;
}

CacheRequest Sequence::cache_request() const {
  return {.salt = cache_salt,
          .tokens = tokens,
          .reusable = is_cacheable() ? first_logit_position() : 0,
          .prompt_length = prompt_length,
          .snapshot_hints = snapshot_hints,
          .connector = kv_connector,
          .min_reused = media.encoder_rows,
          .is_cacheable = is_cacheable()};
}

void Sequence::add_placeholder() {
  tokens.push_back(0);
  has_placeholder_ = true;
}

void Sequence::remove_placeholder() {
  if (std::exchange(has_placeholder_, false)) tokens.pop_back();
}

SampleRow Sequence::score_row(int row, int offset) const {
  const int position = first_logit_position() + offset + 1;
  const std::vector<std::vector<Token>>& listed = params.prompt_logprob_token_ids;
  return {.mode = SampleRow::Mode::kScore,
          .row = row,
          .position = position,
          .params = &params,
          .token = (plain_prompt_.empty() ? tokens : plain_prompt_)[position],
          .listed = listed.empty() ? TokenSpan() : listed.at(prompt_logprobs_.size() + offset)};
}

std::optional<Outcome> Sequence::end_prompt() {
  if (std::exchange(is_prompt_done_, true)) return std::nullopt;
  listener->on_prompt(cached_tokens, std::move(prompt_logprobs_));
  if (params.max_tokens == 0) return Outcome{Finish::kLength};
  return std::nullopt;
}

SampleRow Sequence::sample_row(int row) const {
  SampleRow request{.row = row,
                    .position = length(),
                    .params = &params,
                    .history = &history_,
                    .grammar_bitmask = mask.bits()};
  if (guide && guide->adjusts_logits())
    request.logits_processor = [this](std::span<float> logits) { guide->adjust(logits); };
  return request;
}

std::optional<Outcome> Sequence::append(Sample sample) {
  if (sample.error) return Outcome{Finish::kFailed, std::move(*sample.error)};
  const Token token = sample.token;
  mask.invalidate();
  const Verdict verdict = guide ? guide->accept(token) : Verdict::kGoOn;
  if (verdict == Verdict::kFail) {
    return Outcome{Finish::kFailed, "the grammar cannot go on from token " + std::to_string(token)};
  }
  tokens.push_back(token);
  history_.add(token);
  paused = !listener->on_token(token, std::move(sample.logprobs));
  if (verdict == Verdict::kStop) return Outcome{Finish::kStop};
  if (tokens_left() == 0) return Outcome{Finish::kLength};
  return std::nullopt;
}

std::optional<Outcome> Sequence::add_output(std::span<const float> row) {
  listener->on_output(row);
  if (++outputs_taken_ < outputs.count) return std::nullopt;
  listener->on_prompt(cached_tokens, {});
  return Outcome{Finish::kStop};
}

int ScheduledSequence::first_logit_row() const {
  return std::clamp(sequence->first_logit_position() - sequence->blocks.position, 0, rows);
}

int ScheduledSequence::logit_rows() const {
  const int end = std::min(sequence->end_logit_position() - sequence->blocks.position, rows);
  return std::max(0, end - first_logit_row());
}

}  // namespace sluice::engine
