#include "chat/processor.h"

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "chat/dialects/choose.h"
#include "chat/prompt/boundaries.h"
#include "chat/prompt/harmony_messages.h"
#include "chat/prompt/images.h"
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

json::object read_default_switches(const std::string& text) {
  if (text.empty()) return {};
  std::optional<json::value> value = parse_json(text);
  if (!value || !value->is_object())
    throw std::runtime_error("--default-chat-template-kwargs must be a JSON object, got " + text);
  return std::move(value->get_object());
}

// A way to write prompts, and to find one's way in them.
struct Writer {
  std::unique_ptr<Renderer> renderer;
  PromptBoundaries landmarks;
};

}  // namespace

struct Processor::Parts {
  Parts(Assets assets, const Options& options)
      : flags(options),
        chat_template(assets.chat_template),
        default_switches(read_default_switches(options.default_template_kwargs)),
        dialect(choose_dialect(assets.chat_template + assets.tool_template, options)),
        tokenizer(load_tokenizer(assets.tokenizer_json)),
        encoder(tokenizer),
        markers(tokenizer, dialect, assets),
        escaper(tokenizer, dialect, assets.chat_template + assets.tool_template,
                options.escape_control_tokens),
        grammars(tokenizer, dialect, markers.stops),
        writer(make_writer(assets.chat_template, assets)),
        tool_writer(make_writer(assets.tool_template, assets)) {}

  std::optional<Writer> make_writer(const std::string& source, const Assets& assets) const {
    // A parser flag alone does not make another model's template speak Harmony.
    const bool is_harmony = dialect.is_harmony() && (source.empty() || detect_dialect(source).is_harmony());
    if (source.empty() && (!is_harmony || !assets.chat_template.empty())) return std::nullopt;
    try {
      auto renderer = is_harmony ? make_harmony_renderer(escaper)
                                 : make_template_renderer(source, assets, dialect, escaper,
                                                          flags.content_format == "openai");
      PromptBoundaries landmarks(*renderer, dialect, escaper);
      return Writer{std::move(renderer), std::move(landmarks)};
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(std::string("the chat template cannot be read (") + error.what() +
                               "); give another with --chat-template");
    }
  }

  json::object switches(const Conversation& conversation) const {
    return template_switches(default_switches, conversation);
  }
  Language language() const { return {tokenizer, dialect, markers}; }

  Options flags;
  std::string chat_template;
  json::object default_switches;
  Dialect dialect;
  text::Tokenizer tokenizer;
  text::PromptEncoder encoder;
  MarkerTokens markers;
  Escaper escaper;
  GrammarLibrary grammars;
  std::optional<Writer> writer;
  std::optional<Writer> tool_writer;
};

Processor::Processor(Assets assets, const Options& options) {
  if (!options.chat_template.empty()) {
    assets.chat_template = options.chat_template;
    assets.tool_template.clear();
  }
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
  if (dialect.reasoning.open.empty()) return line + ", no reasoning markers";
  return line + ", reasoning between " + dialect.reasoning.open[0] + " and " + dialect.reasoning.close[0];
}

Prompt Processor::render(const Conversation& conversation, std::string_view image_text,
                         size_t most_tokens) const {
  const std::optional<Writer>& writer =
      !conversation.tools.empty() && parts_->tool_writer ? parts_->tool_writer : parts_->writer;
  if (!writer) {
    throw RequestError("messages",
                       "this model has no chat template: send plain text in place of messages, or start the "
                       "server with --chat-template");
  }
  if (conversation.messages.empty()) throw RequestError("messages", "messages must not be empty");
  const json::value switches = parts_->switches(conversation);
  // Harmony's renderer escapes the text that it makes of them.
  const json::value escaped = parts_->dialect.is_harmony() ? switches : parts_->escaper.strings(switches);
  std::string marked = writer->renderer->render(conversation, escaped.as_object());
  parts_->tokenizer.refuse_far_beyond(marked, most_tokens);
  std::vector<size_t> shared = writer->landmarks.shared_prefixes(marked, conversation);
  std::vector<int> images = spell_images(conversation.images, image_text, marked, shared);

  text::EncodedPrompt encoded = parts_->encoder.encode(marked, shared);
  Prompt prompt{
      .text = without_marks(marked), .tokens = std::move(encoded.tokens), .images = std::move(images)};
  for (const int hint : encoded.shared_tokens) {
    if (hint > (prompt.snapshot_hints.empty() ? 0 : prompt.snapshot_hints.back()))
      prompt.snapshot_hints.push_back(hint);
  }
  writer->landmarks.find_reply_start(marked, conversation, prompt);
  const json::value* thinks = member(switches, "enable_thinking");
  if (thinks != nullptr && *thinks == false && !parts_->dialect.is_harmony())
    prompt.may_open_reasoning = false;
  return prompt;
}

std::shared_ptr<Reply> Processor::chat_reply(const Conversation& conversation, const Prompt& prompt,
                                             const ReplyOptions& options) const {
  const Language language = parts_->language();
  return make_reply(language,
                    plan_chat_reply(language, parts_->grammars, parts_->flags, conversation, prompt, options),
                    options);
}

std::shared_ptr<Reply> Processor::text_reply(std::span<const Token> prompt,
                                             const ReplyOptions& options) const {
  ReplyPlan plan;
  plan.drops_first_space = tokenizer().drops_first_space() && std::ranges::all_of(prompt, [&](Token token) {
                             return tokenizer().is_special(token);
                           });
  plan.holds_answer = options.format.kind != OutputFormat::Kind::kText;
  if (plan.holds_answer) plan.grammars.format = parts_->grammars.format(options.format);
  return make_reply(parts_->language(), std::move(plan), options);
}

std::string Processor::harmony_input_messages(const Conversation& conversation) const {
  return json::serialize(to_harmony_messages(conversation, parts_->switches(conversation)));
}

}  // namespace sluice::chat
