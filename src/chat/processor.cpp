#include "chat/processor.h"

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/dialects/choose.h"
#include "chat/prompt/boundaries.h"
#include "chat/prompt/built_in_templates.h"
#include "chat/prompt/efforts.h"
#include "chat/prompt/harmony_messages.h"
#include "chat/prompt/images.h"
#include "chat/prompt/infill.h"
#include "chat/prompt/variables.h"
#include "chat/reply/plan.h"
#include "sluice/error.h"
#include "text/free_memory.h"
#include "text/prompt_encoder.h"

namespace sluice::chat {
namespace {

text::Tokenizer load_tokenizer(std::string& json) {
  try {
    return text::Tokenizer(std::exchange(json, {}));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string("tokenizer.json cannot be read (") + error.what() +
                             "); download it again, or name another with --tokenizer");
  }
}

json::object read_default_template_kwargs(const std::string& text) {
  if (text.empty()) return {};
  std::optional<json::value> value = parse_json(text);
  if (!value || !value->is_object())
    throw std::runtime_error("--default-chat-template-kwargs must be a JSON object, got " + text);
  return std::move(value->get_object());
}

// A renderer, and what probing it has shown.
struct PromptFormat {
  std::unique_ptr<Renderer> renderer;
  PromptBoundaries boundaries;
  Efforts efforts;
};
using FormatPtr = std::shared_ptr<const PromptFormat>;

void choose_template(const Options& options, Assets& assets) {
  if (assets.chat_template.empty()) use_built_in_template(assets.model_type, assets);
  use_built_in_template(options.tokenizer_mode, assets);
  if (options.chat_template.empty()) return;
  assets.chat_template = options.chat_template;
  assets.tool_template.clear();
  assets.sorts_tool_results = false;
}

GrammarOptions grammar_options(const Options& options) {
  return {.disable_any_whitespace = options.disable_any_whitespace,
          .disable_additional_properties = options.disable_additional_properties,
          .timeout_seconds = options.grammar_timeout_seconds,
          .warn = options.warn};
}

std::string describe_gaps(const PromptFormat& format) {
  std::string text;
  for (const std::string_view effort : format.efforts.known())
    text.append(text.empty() ? "; the template takes the efforts " : ", ").append(effort);
  const ToolFallback fallback = format.renderer->tool_fallback();
  if (fallback.lists_tools) text += "; the template has no place for tools, so the system message lists them";
  if (fallback.writes_calls) text += "; past calls are written into the assistant's text";
  if (fallback.shows_results) text += "; tool results are shown as user turns";
  if (fallback.omits_text_beside_calls) text += "; the template omits what the assistant says beside a call";
  return text;
}

}  // namespace

struct Processor::Parts {
  Parts(Assets assets, const Options& options)
      : flags(options),
        chat_template(assets.chat_template),
        special_tokens(assets.special_tokens),
        default_template_kwargs(read_default_template_kwargs(options.default_template_kwargs)),
        dialect(choose_dialect(assets.chat_template + assets.tool_template, options)),
        tokenizer(load_tokenizer(assets.tokenizer_json)),
        encoder(tokenizer),
        escaper(tokenizer, dialect, assets.chat_template + assets.tool_template,
                options.escape_control_tokens),
        prompt_format(make_prompt_format(assets.chat_template, assets)),
        tool_prompt_format(make_prompt_format(assets.tool_template, assets)),
        infill_format(tokenizer, dialect, options.escape_control_tokens),
        markers(tokenizer, dialect, assets,
                prompt_format ? std::string_view(prompt_format->boundaries.after_answer()) : ""),
        grammars(tokenizer, dialect, markers.stops, grammar_options(options)) {}

  FormatPtr probe(const std::string& source, const Assets& assets) const {
    // --tool-call-parser alone must not replace another model's chat template with the Harmony renderer.
    const bool is_harmony = dialect.is_harmony() && (source.empty() || detect_dialect(source).is_harmony());
    if (source.empty() && (!is_harmony || !assets.chat_template.empty())) return nullptr;
    auto renderer = is_harmony ? make_harmony_renderer(escaper)
                               : make_template_renderer(source, assets, dialect, escaper,
                                                        flags.content_format == "openai");
    PromptBoundaries boundaries(*renderer, dialect, escaper);
    Efforts efforts(*renderer, is_harmony ? "" : source);
    return std::make_shared<PromptFormat>(
        PromptFormat{std::move(renderer), std::move(boundaries), std::move(efforts)});
  }

  FormatPtr make_prompt_format(const std::string& source, const Assets& assets) const {
    try {
      return probe(source, assets);
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(std::string("the chat template cannot be read (") + error.what() +
                               "); give another with --chat-template");
    }
  }

  FormatPtr request_format(const std::string& source) const {
    if (!flags.trust_request_chat_template) {
      throw RequestError(
          "chat_template",
          "chat_template is not supported in a request unless the server has --trust-request-chat-template");
    }
    try {
      return probe(source, {.special_tokens = special_tokens});
    } catch (const std::runtime_error& error) {
      throw RequestError("chat_template", std::string("chat_template cannot be read: ") + error.what());
    }
  }

  FormatPtr format_for(const Conversation& conversation) const {
    if (!conversation.chat_template.empty()) return request_format(conversation.chat_template);
    if (!conversation.tools.empty() && tool_prompt_format) return tool_prompt_format;
    if (prompt_format) return prompt_format;
    throw RequestError("messages",
                       "this model has no chat template: send plain text in place of messages, or start the "
                       "server with --chat-template");
  }

  json::object merged_kwargs(const PromptFormat& format, const Conversation& conversation) const {
    const Thinking thinking = format.efforts.resolve(conversation.thinking, flags);
    return merge_template_kwargs(default_template_kwargs, thinking, conversation);
  }

  void find_reply_start(const PromptFormat& format, std::string_view text, const Conversation& conversation,
                        const json::value& template_kwargs, Prompt& prompt) const {
    format.boundaries.find_reply_start(text, conversation, prompt);
    const json::value* thinks = member(template_kwargs, "enable_thinking");
    if (thinks != nullptr && *thinks == false && !dialect.is_harmony()) prompt.may_open_reasoning = false;
  }

  ReplyContext context() const { return {tokenizer, dialect, markers}; }

  Options flags;
  std::string chat_template;
  std::map<std::string, std::string> special_tokens;
  json::object default_template_kwargs;
  Dialect dialect;
  text::Tokenizer tokenizer;
  text::PromptEncoder encoder;
  Escaper escaper;
  FormatPtr prompt_format;
  FormatPtr tool_prompt_format;
  InfillFormat infill_format;
  MarkerTokens markers;
  GrammarCache grammars;
};

Processor::Processor(Assets assets, const Options& options) {
  check_effort_map(options);
  choose_template(options, assets);
  parts_ = std::make_unique<Parts>(std::move(assets), options);
  text::return_free_memory();
}

Processor::~Processor() = default;

const text::Tokenizer& Processor::tokenizer() const { return parts_->tokenizer; }

std::span<const Token> Processor::stop_tokens() const { return parts_->markers.stops; }

const std::string& Processor::chat_template() const { return parts_->chat_template; }

std::string_view Processor::dialect_name() const { return parts_->dialect.name; }

std::string Processor::describe() const {
  const Dialect& dialect = parts_->dialect;
  std::string line = "dialect " + std::string(dialect.name);
  line += parts_->flags.tool_call_parser.empty() ? " (detected from the chat template)"
                                                 : " (from --tool-call-parser)";
  line += dialect.reasoning.open.empty()
              ? ", no reasoning markers"
              : ", reasoning between " + dialect.reasoning.open[0] + " and " + dialect.reasoning.close[0];
  const FormatPtr& format = parts_->tool_prompt_format ? parts_->tool_prompt_format : parts_->prompt_format;
  return format ? line + describe_gaps(*format) : line;
}

Prompt Processor::render(const Conversation& conversation, std::string_view image_text,
                         size_t max_tokens) const {
  const FormatPtr format = parts_->format_for(conversation);
  if (conversation.messages.empty()) throw RequestError("messages", "messages must not be empty");
  const json::value template_kwargs = parts_->merged_kwargs(*format, conversation);
  // The Harmony renderer does its own escaping.
  const json::value escaped =
      parts_->dialect.is_harmony() ? template_kwargs : parts_->escaper.strings(template_kwargs);
  std::string escaped_text = format->renderer->render(conversation, escaped.as_object());
  parts_->tokenizer.reject_if_far_too_long(escaped_text, max_tokens);
  std::vector<size_t> shared = format->boundaries.shared_prefixes(escaped_text, conversation);
  std::vector<int> images = insert_image_placeholders(conversation.images, image_text, escaped_text, shared);

  text::EncodedPrompt encoded = parts_->encoder.encode(escaped_text, shared);
  Prompt prompt{
      .text = unescape(escaped_text), .tokens = std::move(encoded.tokens), .images = std::move(images)};
  for (const int hint : encoded.shared_tokens) {
    if (hint > (prompt.snapshot_hints.empty() ? 0 : prompt.snapshot_hints.back()))
      prompt.snapshot_hints.push_back(hint);
  }
  parts_->find_reply_start(*format, escaped_text, conversation, template_kwargs, prompt);
  return prompt;
}

Prompt Processor::from_tokens(const Conversation& conversation, std::vector<Token> tokens) const {
  if (conversation.messages.empty()) throw RequestError("messages", "messages must not be empty");
  Prompt prompt{.text = tokenizer().decode(tokens, false), .tokens = std::move(tokens)};
  const FormatPtr format = parts_->format_for(conversation);
  parts_->find_reply_start(*format, prompt.text, conversation, parts_->merged_kwargs(*format, conversation),
                           prompt);
  return prompt;
}

bool Processor::has_parser() const {
  return parts_->dialect.name != "none" || !parts_->dialect.reasoning.open.empty();
}

bool Processor::supports_infill() const { return parts_->infill_format.is_supported(); }

Prompt Processor::render_infill(const TextInput& input, size_t max_tokens) const {
  const std::string escaped = parts_->infill_format.render(input);
  tokenizer().reject_if_far_too_long(escaped, max_tokens);
  Prompt prompt{.text = unescape(escaped)};
  if (input.add_special_tokens) prompt.tokens = tokenizer().post_processor_tokens().prefix;
  std::ranges::copy(parts_->encoder.encode(escaped, {}).tokens, std::back_inserter(prompt.tokens));
  return prompt;
}

std::shared_ptr<Reply> Processor::chat_reply(const Conversation& conversation, const Prompt& prompt,
                                             const ReplyOptions& options) const {
  const ReplyContext context = parts_->context();
  return make_reply(context,
                    plan_chat_reply(context, parts_->grammars, parts_->flags, conversation, prompt, options),
                    options);
}

std::shared_ptr<Reply> Processor::text_reply(std::span<const Token> prompt,
                                             const ReplyOptions& options) const {
  ReplyPlan plan;
  plan.infill_ends = parts_->infill_format.ends(prompt);
  plan.drops_first_space = tokenizer().drops_first_space() && std::ranges::all_of(prompt, [&](Token token) {
                             return tokenizer().is_special(token);
                           });
  plan.constrains_answer = options.format.kind != OutputFormat::Kind::kText;
  if (plan.constrains_answer) plan.grammars.format = parts_->grammars.format(options.format);
  return make_reply(parts_->context(), std::move(plan), options);
}

std::string Processor::harmony_input_messages(const Conversation& conversation) const {
  return json::serialize(to_harmony_messages(
      conversation, parts_->merged_kwargs(*parts_->format_for(conversation), conversation)));
}

std::string dialect_name(Assets assets, const Options& options) {
  choose_template(options, assets);
  const Dialect* published = dialect_for_model_type(assets.model_type);
  if (assets.chat_template.empty() && options.tool_call_parser.empty() && published != nullptr)
    return std::string(published->name);
  return std::string(choose_dialect(assets.chat_template + assets.tool_template, options).name);
}

}  // namespace sluice::chat
