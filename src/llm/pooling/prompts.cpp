#include "llm/pooling/prompts.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "sluice/error.h"
#include "text/utf8.h"

namespace sluice::llm {
namespace {

// Tokenizing megabytes takes seconds, so only this much for each token of the context is looked at.
constexpr size_t kMaxBytesPerToken = 256;

void truncate(std::vector<Token>& tokens, size_t length, bool keep_start) {
  if (tokens.size() <= length) return;
  if (!keep_start) tokens.erase(tokens.begin(), tokens.end() - static_cast<ptrdiff_t>(length));
  tokens.resize(length);
}

void append(std::vector<Token>& tokens, const std::vector<Token>& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
}

// How many of `tokens` may stay beside `frame` special tokens.
size_t text_room(size_t tokens, size_t frame, size_t context, Truncation truncation,
                 const std::string& field) {
  if (truncation.tokens > 0 &&
      (std::cmp_greater(truncation.tokens, context) || std::cmp_less_equal(truncation.tokens, frame))) {
    throw RequestError("truncate_prompt_tokens",
                       fmt::format("truncate_prompt_tokens must be -1, or from {} to {}, but is {}",
                                   frame + 1, context, truncation.tokens));
  }
  if (tokens + frame == 0) throw RequestError(field, field + " is empty");
  if (tokens + frame > context && (truncation.tokens == 0 || frame >= context)) {
    throw RequestError(field,
                       fmt::format("{} is too long: {} tokens > {} maximum; truncate_prompt_tokens cuts it",
                                   field, tokens + frame, context),
                       ErrorKind::kContextOverflow);
  }
  return (truncation.tokens > 0 ? truncation.tokens : context) - frame;
}

}  // namespace

PoolingPrompts::PoolingPrompts(const InputProcessor& inputs, const models::PoolingRules& rules)
    : inputs_(inputs), rules_(rules), frame_(inputs.tokenizer().post_processor_tokens()) {}

std::vector<Token> PoolingPrompts::text_tokens(const PoolingInput& input, Truncation truncation) const {
  return text_tokens(input, truncation, inputs_.max_model_len());
}

std::vector<Token> PoolingPrompts::text_tokens(const PoolingInput& input, Truncation truncation,
                                               size_t context) const {
  std::vector<Token> tokens;
  if (const auto* given = std::get_if<TextInput>(&input.input)) {
    std::string_view text = given->text;
    const size_t most = kMaxBytesPerToken * context;
    if (text.size() > most && truncation.tokens == 0 && input.max_tokens == 0) {
      throw RequestError(
          input.field,
          fmt::format("{} is too long: {} bytes, for at most {} tokens; truncate_prompt_tokens cuts it",
                      input.field, text.size(), context),
          ErrorKind::kContextOverflow);
    }
    if (text.size() > most) text = text.substr(truncation.keep_start ? 0 : text.size() - most, most);
    const std::string valid = text::to_valid_utf8(text);
    tokens = inputs_.tokenizer().encode(rules_.lower_case ? text::lower_case(valid) : valid, false);
  } else if (const auto* ids = std::get_if<std::vector<Token>>(&input.input)) {
    tokens = *ids;
  } else {
    tokens = inputs_.render(input.input).tokens;
  }
  inputs_.check_tokens(tokens, input.field);
  if (input.max_tokens > 0) truncate(tokens, input.max_tokens, truncation.keep_start);
  return tokens;
}

std::vector<Token> PoolingPrompts::framed_tokens(const PoolingInput& input, Truncation truncation,
                                                 size_t context) const {
  const auto* text = std::get_if<TextInput>(&input.input);
  const bool framed = text != nullptr && text->add_special_tokens;
  std::vector<Token> tokens = text_tokens(input, truncation, context);
  const size_t frame = framed ? frame_.prefix.size() + frame_.suffix.size() : 0;
  truncate(tokens, text_room(tokens.size(), frame, context, truncation, input.field), truncation.keep_start);
  if (!framed) return tokens;
  tokens.insert(tokens.begin(), frame_.prefix.begin(), frame_.prefix.end());
  append(tokens, frame_.suffix);
  return tokens;
}

PoolingPrompt PoolingPrompts::single(const PoolingInput& input, Truncation truncation) const {
  return {framed_tokens(input, truncation, context())};
}

std::vector<PoolingPrompt> PoolingPrompts::chunks(const PoolingInput& input, Truncation truncation,
                                                  size_t max_tokens) const {
  std::vector<Token> tokens;
  try {
    tokens = framed_tokens(input, truncation, max_tokens);
  } catch (const RequestError& error) {
    throw RequestError(error.field(), fmt::format("{} (max_embed_len is {})", error.what(), max_tokens),
                       error.kind());
  }
  std::vector<PoolingPrompt> prompts;
  for (const Token token : tokens) {
    if (prompts.empty() || prompts.back().tokens.size() == context()) prompts.emplace_back();
    prompts.back().tokens.push_back(token);
  }
  return prompts;
}

std::vector<LateChunk> PoolingPrompts::late_chunks(const PoolingInput& input, int size) const {
  const auto* given = std::get_if<TextInput>(&input.input);
  if (given == nullptr || given->text.empty() || given->text.size() > text::kMaxChunkBytes) {
    throw RequestError(input.field, fmt::format("{} must be a text of 1 to {} bytes for late chunking",
                                                input.field, text::kMaxChunkBytes));
  }
  // Lower case may have more characters, and the ranges would then be off.
  if (rules_.lower_case) {
    throw RequestError("late_chunking_params",
                       "late_chunking_params must be left out, as this model puts its text in lower case");
  }
  const auto offsets =
      inputs_.tokenizer().offsets(text::to_valid_utf8(given->text), given->add_special_tokens);
  std::vector<LateChunk> chunks;
  for (int token = 0; token < std::ssize(offsets); ++token) {
    if (token % size == 0) chunks.push_back({{token, token}});
    LateChunk& chunk = chunks.back();
    ++chunk.token_range.second;
    const auto [start, end] = offsets[token];
    if (start == end) continue;
    const auto [first, last] = chunk.char_range.value_or(offsets[token]);
    chunk.char_range = {std::min(first, start), std::max(last, end)};
  }
  return chunks;
}

PoolingPrompt PoolingPrompts::pair(std::vector<Token> first, const PoolingInput& second,
                                   Truncation truncation) const {
  std::vector<Token> a = std::move(first);
  std::vector<Token> b = text_tokens(second, truncation);
  const size_t frame = frame_.prefix.size() + frame_.suffix.size() * (1 + rules_.pair_separators);
  const size_t room = text_room(a.size() + b.size(), frame, context(), truncation, second.field);
  // Hugging Face's longest_first: the longer text is truncated until both have half.
  const auto [shorter, longer] = a.size() > b.size() ? std::pair(&b, &a) : std::pair(&a, &b);
  truncate(*shorter, room / 2, truncation.keep_start);
  truncate(*longer, room - shorter->size(), truncation.keep_start);

  PoolingPrompt prompt{frame_.prefix};
  append(prompt.tokens, a);
  for (int count = 0; count < rules_.pair_separators; ++count) append(prompt.tokens, frame_.suffix);
  prompt.second_segment = prompt.tokens.size();
  append(prompt.tokens, b);
  append(prompt.tokens, frame_.suffix);
  return prompt;
}

bool PoolingPrompts::has_score_template() const {
  const std::string& source = inputs_.chat().chat_template();
  return source.find("\"query\"") != std::string::npos || source.find("'query'") != std::string::npos;
}

PoolingPrompt PoolingPrompts::templated_pair(const PoolingInput& query, const PoolingInput& document,
                                             const PoolingRequest& request) const {
  const Truncation truncation = request.truncation;
  std::array texts = {text_tokens(query, truncation), text_tokens(document, truncation)};
  // Decoding may not give the text back, so it is used only where some has been cut.
  const auto content = [&](const PoolingInput& input, const std::vector<Token>& tokens, bool is_cut) {
    const auto* given = std::get_if<TextInput>(&input.input);
    const bool is_whole = given != nullptr && !is_cut && input.max_tokens == 0 &&
                          given->text.size() <= kMaxBytesPerToken * inputs_.max_model_len();
    return is_whole ? given->text : inputs_.tokenizer().decode(tokens, false);
  };
  for (bool is_cut = false;; is_cut = true) {
    const Conversation pair{.messages = {{.role = Role::kUser,
                                          .content = content(query, texts[0], is_cut),
                                          .template_role = "query"},
                                         {.role = Role::kAssistant,
                                          .content = content(document, texts[1], is_cut),
                                          .template_role = "document"}},
                            .template_kwargs = request.template_kwargs,
                            .add_generation_prompt = false};
    std::vector<Token> tokens = inputs_.render(pair).tokens;
    inputs_.check_tokens(tokens, document.field);
    const size_t room = text_room(tokens.size(), 0, context(), truncation, document.field);
    if (tokens.size() <= room) return {std::move(tokens)};
    // The template's end must stay, since the score is read there.
    std::vector<Token>& longer = texts[texts[0].size() > texts[1].size() ? 0 : 1];
    if (longer.empty()) {
      throw RequestError("truncate_prompt_tokens",
                         fmt::format("truncate_prompt_tokens leaves {} tokens, but the template alone has {}",
                                     room, tokens.size()));
    }
    truncate(longer, longer.size() - std::min(tokens.size() - room, (longer.size() + 1) / 2),
             truncation.keep_start);
  }
}

}  // namespace sluice::llm
