#include <boost/json/serialize.hpp>

#include "chat/prompt/message_rewrites.h"
#include "chat/prompt/renderer.h"
#include "chat/prompt/variables.h"
#include "chat/white_space.h"
#include "sluice/error.h"
#include "text/template.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

// A sentinel appended for `continue_final_message`, to find the message's end in the rendered text.
constexpr std::string_view kContinueHere = "CONTINUE_FINAL_MESSAGE_HERE ";

void make_content_a_list_of_parts(json::array& messages) {
  for (json::value& message : messages) {
    json::object part{{"type", "text"}, {"text", std::move(message.at("content"))}};
    message.at("content").emplace_array().emplace_back(std::move(part));
  }
}

class TemplateRenderer final : public Renderer {
 public:
  TemplateRenderer(std::string_view source, const Assets& assets, const Dialect& dialect,
                   const Escaper& escaper, bool content_as_parts);

  std::string render(const Conversation& conversation, const json::object& template_kwargs) const override;
  ToolFallback tool_fallback() const override { return fallback_; }

 private:
  std::string render_once(const Messages& messages, const Conversation& conversation, json::object variables,
                          const VariableStyle& style) const;
  std::string render_with_fallbacks(Messages messages, const Conversation& conversation,
                                    const json::object& template_kwargs) const;
  bool keeps_in_order(const Messages& messages, std::span<const Tool> tools = {}) const;
  std::optional<bool> shows(std::string_view text, const Messages& messages,
                            std::span<const Tool> tools) const;
  void probe_tool_use(std::span<const Tool> tools);
  void probe_capabilities();

  text::Template template_;
  std::map<std::string, std::string> special_tokens_;
  const Dialect& dialect_;
  const Escaper& escaper_;
  VariableStyle style_;
  TemplateCapabilities capabilities_;
  ToolFallback fallback_;
  bool sorts_results_;
  bool needs_user_ = false;  // with no user message, it drops the system message or the tools
};

TemplateRenderer::TemplateRenderer(std::string_view source, const Assets& assets, const Dialect& dialect,
                                   const Escaper& escaper, bool content_as_parts)
    : template_(source),
      special_tokens_(assets.special_tokens),
      dialect_(dialect),
      escaper_(escaper),
      sorts_results_(assets.sorts_tool_results) {
  style_.content_as_parts = content_as_parts;
  style_.nine_letter_ids =
      source.find("[TOOL_CALLS]") != std::string_view::npos && source.find("!= 9") != std::string_view::npos;
  probe_capabilities();
}

// A template does not declare what it supports, so it is probed with small conversations.
void TemplateRenderer::probe_capabilities() {
  const Tool tools[] = {
      {.name = "probe_tool", .description = "Probe.", .parameters = R"({"type":"object","properties":{}})"}};
  const auto keeps = [&](const Messages& messages) {
    return keeps_in_order(messages) || keeps_in_order(messages, tools);
  };
  const Message user{.role = Role::kUser, .content = "#user#"};
  const Message system{.role = Role::kSystem, .content = "#system#"};
  const Message answer{.role = Role::kAssistant, .content = "#answer#"};
  const Message call{.role = Role::kAssistant, .tool_calls = {{"call00001", "probe_tool", "{}"}}};
  const Message result{.role = Role::kTool, .content = "#result#", .tool_call_id = "call00001"};

  if (!keeps({user})) {
    style_.content_as_parts = !style_.content_as_parts;
    if (!keeps({user})) style_.content_as_parts = !style_.content_as_parts;
  }
  if (!keeps({user, answer, user})) {
    style_.empty_reasoning = true;
    style_.empty_reasoning = keeps({user, answer, user});
  }
  if (!keeps({user, call, result})) {
    style_.arguments_as_text = true;
    style_.arguments_as_text = keeps({user, call, result});
  }
  if (!dialect_.call_formats.empty()) probe_tool_use(tools);
  capabilities_.first_system = keeps({system, user});
  capabilities_.system_after_reply = shows(system.content, {system, user, call, result}, tools) != false &&
                                     shows(system.content, {system, user, answer}, {}) != false;
  needs_user_ = shows(system.content, {system}, {}) == false ||
                (!dialect_.call_formats.empty() && shows(tools[0].name, {system}, tools) == false);
  capabilities_.later_system = keeps({user, answer, system, user}) && keeps({system, user, system});
  capabilities_.orphan_tool_results = keeps({user, result}) || !keeps({user, call, result});
}

// A template that raises an error has looked at what it was given, and is left to `render_with_fallbacks`,
// unless it has no place for the tools themselves.
void TemplateRenderer::probe_tool_use(std::span<const Tool> tools) {
  const Message user{.content = "#user#"};
  const Messages loop = {user,
                         {.role = Role::kAssistant, .tool_calls = {{"call00001", "probe_call", "{}"}}},
                         {.role = Role::kTool, .content = "#result#", .tool_call_id = "call00001"}};
  const bool has_tools = shows(tools[0].name, {user}, tools).value_or(true);
  Messages with_text = loop;
  with_text[1].content = "#text#";
  const bool has_calls = shows("probe_call", loop, tools).value_or(has_tools) &&
                         shows("probe_call", with_text, tools).value_or(true);
  const bool has_results = shows("#result#", loop, tools).value_or(has_tools);
  // A template that knows neither tools nor calls prints any role, but its model has never seen `tool`.
  fallback_ = {.lists_tools = !has_tools,
               .writes_calls = !has_calls,
               .shows_results = !has_results || (!has_tools && !has_calls)};
  if (fallback_.writes_calls) style_.arguments_as_text = false;
  fallback_.omits_text_beside_calls = shows("#text#", with_text, tools) == false;
  Messages two_calls = loop;
  two_calls[1].tool_calls.push_back({"call00002", "probe_other", "{}"});
  capabilities_.parallel_calls = shows("probe_other", two_calls, tools).value_or(true);
}

// Nothing if the template raises an error.
std::optional<bool> TemplateRenderer::shows(std::string_view text, const Messages& messages,
                                            std::span<const Tool> tools) const {
  try {
    return render_once(messages, {.tools = {tools.begin(), tools.end()}}, {}, style_).find(text) !=
           std::string::npos;
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

bool TemplateRenderer::keeps_in_order(const Messages& messages, std::span<const Tool> tools) const {
  try {
    const std::string text = render_once(messages, {.tools = {tools.begin(), tools.end()}}, {}, style_);
    size_t at = 0;
    for (const Message& message : messages) at = text.find(message.content, at);
    return at != std::string::npos;
  } catch (const std::runtime_error&) {
    return false;
  }
}

std::string TemplateRenderer::render_once(const Messages& messages, const Conversation& conversation,
                                          json::object variables, const VariableStyle& style) const {
  const bool continues = conversation.continue_final_message;
  for (const auto& [name, token_text] : special_tokens_) variables.emplace(name, token_text);
  variables.emplace("documents", nullptr);
  json::value tools = tool_variables(conversation.tools, style, escaper_);
  json::array turns = with_tool_fallback(message_variables(messages, continues, style, escaper_), tools,
                                         fallback_, dialect_, capabilities_.first_system);
  if (style.content_as_parts) make_content_a_list_of_parts(turns);
  variables["messages"] = std::move(turns);
  variables["tools"] = std::move(tools);
  variables["add_generation_prompt"] = conversation.add_generation_prompt && !continues;
  return template_.render(json::serialize(variables));
}

std::string TemplateRenderer::render_with_fallbacks(Messages messages, const Conversation& conversation,
                                                    const json::object& template_kwargs) const {
  using Fallback = Messages (*)(Messages);
  const Fallback fallbacks[] = {[](Messages same) { return same; }, alternate_turns, one_call_per_message,
                                calls_as_text};
  VariableStyle style = style_;
  std::string first_error;
  for (size_t tried = 0;; ++tried) {
    try {
      return render_once(messages, conversation, template_kwargs, style);
    } catch (const text::TemplateTooCostly& error) {
      throw RequestError("messages",
                         std::string("messages: the chat template was stopped, as ") + error.what());
    } catch (const std::runtime_error& error) {
      if (tried == 0) first_error = text::to_valid_utf8(unescape(error.what()).substr(0, 500));
      if (tried == std::size(fallbacks))
        throw RequestError("messages", "the chat template refuses this request: " + first_error);
    }
    style.fills_missing_fields = true;
    messages = fallbacks[tried](std::move(messages));
  }
}

std::string TemplateRenderer::render(const Conversation& conversation,
                                     const json::object& template_kwargs) const {
  Messages messages = merge_unsupported_messages(conversation.messages, capabilities_);
  const bool is_lone_system = messages.size() == 1 && messages[0].role == Role::kSystem;
  if (messages.empty() || (is_lone_system && needs_user_ && !conversation.continue_final_message))
    messages.emplace_back();
  if (sorts_results_ || !capabilities_.parallel_calls) messages = results_in_call_order(std::move(messages));
  if (!capabilities_.parallel_calls) messages = one_call_per_message(std::move(messages));
  if (conversation.continue_final_message) {
    messages.back().content += kContinueHere;
    const std::string text = render_with_fallbacks(std::move(messages), conversation, template_kwargs);
    const size_t end = text.rfind(trim(kContinueHere));
    if (end == std::string::npos) {
      throw RequestError("continue_final_message",
                         "continue_final_message: the chat template leaves the last message out");
    }
    const std::string_view before = std::string_view(text).substr(0, end);
    return std::string(text.compare(end, kContinueHere.size(), kContinueHere) == 0 ? before
                                                                                   : trim_end(before));
  }

  const bool ends_in_result = messages.back().role == Role::kTool;
  std::string text = render_with_fallbacks(std::move(messages), conversation, template_kwargs);
  // Gemma 4's template closes the turn after text that came with a call, and then opens no other.
  constexpr std::string_view kTurnEnd = "<turn|>\n";
  const size_t closed = text.rfind(kTurnEnd);
  if (dialect_.name == "gemma4" && ends_in_result && conversation.add_generation_prompt &&
      closed != std::string::npos) {
    const std::string_view after = std::string_view(text).substr(closed + kTurnEnd.size());
    if (after.empty() || after == "<|channel>thought\n") {
      const std::string fresh = render_with_fallbacks({Message()}, {}, template_kwargs);
      text.replace(closed, std::string::npos, fresh.substr(std::min(fresh.rfind(kTurnEnd), fresh.size())));
    }
  }
  return text;
}

}  // namespace

std::unique_ptr<Renderer> make_template_renderer(std::string_view source, const Assets& assets,
                                                 const Dialect& dialect, const Escaper& escaper,
                                                 bool content_as_parts) {
  return std::make_unique<TemplateRenderer>(source, assets, dialect, escaper, content_as_parts);
}

}  // namespace sluice::chat
