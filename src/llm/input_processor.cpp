#include "llm/input_processor.h"

#include <fmt/core.h>

#include <algorithm>

#include "sluice/error.h"

namespace sluice::llm {
namespace {

constexpr float kMaxLogitBias = 100;

[[noreturn]] void refuse_length(size_t tokens, size_t maximum) {
  throw RequestError("", fmt::format("prompt is too long: {} tokens > {} maximum", tokens, maximum),
                     ErrorKind::kContextOverflow);
}

template <typename Value>
void fill(std::optional<Value>& value, const std::optional<Value>& fallback, Value neutral) {
  if (!value) value = fallback.value_or(neutral);
}

}  // namespace

void InputProcessor::check_tokens(std::span<const Token> tokens, const std::string& field) const {
  for (const Token token : tokens) {
    if (token >= 0 && token < options_.vocab_size) continue;
    throw RequestError(field,
                       fmt::format("{} holds the token id {}, but the vocabulary {} at {}", field, token,
                                   token < 0 ? "starts" : "ends", token < 0 ? 0 : options_.vocab_size - 1));
  }
}

ImageProcessor& InputProcessor::require_images(size_t count) const {
  if (images_) return *images_;
  throw RequestError("images",
                     fmt::format("images must be empty, as this model reads text only, but has {}", count));
}

Prompt InputProcessor::render_chat(const Conversation& conversation, std::string_view cache_salt,
                                   size_t max_tokens) const {
  if (conversation.images.empty()) return {chat_->render(conversation, {}, max_tokens)};
  // Truncation may yet bring it within the context.
  const size_t max_image_tokens = size_t{2} * options_.max_model_len;
  return require_images(conversation.images.size())
      .render(*chat_, conversation, max_tokens, max_image_tokens, cache_salt);
}

Prompt InputProcessor::render(const Input& input, std::string_view cache_salt, size_t max_tokens) const {
  if (const auto* tokens = std::get_if<std::vector<Token>>(&input)) {
    check_tokens(*tokens, "prompt");
    return {{.tokens = *tokens}};
  }
  if (const auto* text = std::get_if<TextInput>(&input)) {
    if (text->suffix) return {chat_->render_infill(*text, max_tokens)};
    tokenizer().reject_if_far_too_long(text->text, max_tokens);
    return {{text->text, tokenizer().encode(text->text, text->add_special_tokens)}};
  }
  const auto& conversation = std::get<Conversation>(input);
  if (options_.exclude_tools_when_tool_choice_none &&
      conversation.tool_choice.mode == ToolChoice::Mode::kNone) {
    Conversation without_tools = conversation;
    without_tools.tools.clear();
    return render_chat(without_tools, cache_salt, max_tokens);
  }
  return render_chat(conversation, cache_salt, max_tokens);
}

Prompt InputProcessor::render_to_fit(const Input& input, const GenerateRequest& request) const {
  const Truncation& truncation = request.truncation;
  const size_t context = options_.max_model_len;
  Prompt prompt;
  try {
    if (request.prompt_token_ids.empty()) {
      prompt = render(input, request.cache_salt, truncation.tokens == 0 ? context : SIZE_MAX);
    } else {
      if (truncation.tokens == 0 && request.prompt_token_ids.size() > context)
        refuse_length(request.prompt_token_ids.size(), context);
      check_tokens(request.prompt_token_ids, "prompt");
      prompt = {chat_->from_tokens(std::get<Conversation>(input), request.prompt_token_ids)};
    }
  } catch (const text::TooManyTokens& excess) {
    refuse_length(excess.estimate, context);
  }
  if (!request.images.empty()) require_images(request.images.size()).attach(prompt, request);
  std::vector<Token>& tokens = prompt.tokens;
  if (tokens.empty()) throw RequestError("prompt", "the prompt is empty");

  const size_t wanted = request.sampling.max_tokens.value_or(1);
  const size_t kept = truncation.tokens > 0 ? truncation.tokens : context - std::min(wanted, context / 2);
  if (truncation.tokens != 0 && tokens.size() > kept) {
    keep_tokens(prompt, truncation.keep_start ? 0 : static_cast<int>(tokens.size() - kept),
                static_cast<int>(kept));
    // Many models write badly without their BOS, so it stays. It is no part of the client's text.
    const auto* text = std::get_if<TextInput>(&input);
    std::vector<Token> prefix;
    if (text != nullptr && text->add_special_tokens && !text->suffix)
      prefix = tokenizer().post_processor_tokens().prefix;
    const size_t added = std::min(prefix.size(), kept);
    std::copy_n(prefix.begin(), added, tokens.begin());
    prompt.text = tokenizer().decode(std::span(tokens).subspan(added), false);
    prompt.snapshot_hints.clear();
  }
  if (tokens.size() + std::min<size_t>(wanted, 1) > context) {
    refuse_length(tokens.size(), std::min(context, tokens.size() - 1));
  }
  return prompt;
}

SamplingParams InputProcessor::resolve(const SamplingParams& requested, size_t prompt_tokens) const {
  const SamplingParams& defaults = options_.defaults;
  SamplingParams sampling = requested;
  fill(sampling.temperature, defaults.temperature, 1.0F);
  fill(sampling.top_k, defaults.top_k, 0);
  fill(sampling.top_p, defaults.top_p, 1.0F);
  fill(sampling.min_p, defaults.min_p, 0.0F);
  fill(sampling.presence_penalty, defaults.presence_penalty, 0.0F);
  fill(sampling.frequency_penalty, defaults.frequency_penalty, 0.0F);
  fill(sampling.repetition_penalty, defaults.repetition_penalty, 1.0F);
  sampling.top_k = std::max(*sampling.top_k, 0);
  for (auto& [token, bias] : sampling.logit_bias) bias = std::clamp(bias, -kMaxLogitBias, kMaxLogitBias);
  for (std::optional<int>* count : {&sampling.logprobs, &sampling.prompt_logprobs}) {
    if (*count == -1) *count = options_.vocab_size;
  }
  if (std::vector<Token>& listed = sampling.logprob_token_ids; !listed.empty()) {
    std::ranges::sort(listed);
    listed.erase(std::unique(listed.begin(), listed.end()), listed.end());
    if (!sampling.logprobs) sampling.logprobs = 0;
  }
  fill(sampling.logprobs_mode, {}, options_.logprobs_mode);
  if (sampling.return_sampling_mask && !sampling.logprobs) sampling.logprobs = 0;
  if (!sampling.prompt_logprob_token_ids.empty() && !sampling.prompt_logprobs) sampling.prompt_logprobs = 0;
  const int room = options_.max_model_len - static_cast<int>(prompt_tokens);
  fill(sampling.max_tokens, defaults.max_tokens, room);
  sampling.max_tokens = std::min({*sampling.max_tokens, room, options_.max_output_tokens.value_or(room)});
  sampling.min_tokens = std::min(sampling.min_tokens, *sampling.max_tokens);
  return sampling;
}

}  // namespace sluice::llm
