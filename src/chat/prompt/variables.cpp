#include "chat/prompt/variables.h"

#include <algorithm>
#include <cctype>

#include "chat/white_space.h"
#include "sluice/error.h"

namespace sluice::chat {
namespace {

constexpr std::string_view kRoleNames[] = {"system", "developer", "user", "assistant", "tool"};

// Clients resend their history on every turn, so rejecting past arguments that are not an object would break
// the conversation for good.
json::value decode_arguments(const std::string& arguments) {
  if (trim(arguments).empty()) return json::object();
  std::optional<json::value> value = parse_json(arguments);
  if (value && value->is_string()) value = parse_json(value->get_string());
  if (value && value->is_null()) return json::object();
  return value && value->is_object() ? std::move(*value) : json::object{{"invalid_arguments", arguments}};
}

std::string nine_letters(std::string_view id) {
  std::string letters;
  std::ranges::copy_if(id, std::back_inserter(letters),
                       [](unsigned char byte) { return std::isalnum(byte) != 0; });
  letters.insert(0, 9, '0');
  return letters.substr(letters.size() - 9);
}

}  // namespace

json::array message_variables(std::span<const Message> messages, bool continues, const VariableStyle& style,
                              const Escaper& escaper) {
  const auto id_of = [&](const std::string& id) {
    return style.nine_letter_ids ? nine_letters(id) : escaper.text(id);
  };
  json::array list;
  for (const Message& message : messages) {
    const std::string content = message.role != Role::kAssistant            ? escaper.text(message.content)
                                : continues && &message == &messages.back() ? escaper.prefill(message.content)
                                                                            : escaper.answer(message.content);
    json::object entry{{"role", kRoleNames[static_cast<int>(message.role)]}, {"content", content}};
    if (!message.template_role.empty()) entry["role"] = escaper.text(message.template_role);
    if (!message.name.empty()) entry["name"] = escaper.text(message.name);
    if (message.role == Role::kTool) entry["tool_call_id"] = id_of(message.tool_call_id);
    if (!message.reasoning.empty() || (style.empty_reasoning && message.role == Role::kAssistant)) {
      const std::string reasoning = escaper.text(message.reasoning);
      for (const std::string_view key : {"reasoning", "reasoning_content", "thinking"})
        entry[key] = reasoning;
    }
    json::array calls;
    for (const ToolCall& call : message.tool_calls) {
      json::object function{{"name", escaper.text(call.name)}};
      if (style.arguments_as_text) {
        function["arguments"] = escaper.text(call.arguments.empty() ? "{}" : call.arguments);
      } else {
        function["arguments"] = escaper.strings(decode_arguments(call.arguments));
      }
      calls.emplace_back(
          json::object{{"id", id_of(call.id)}, {"type", "function"}, {"function", std::move(function)}});
    }
    if (!calls.empty()) entry["tool_calls"] = std::move(calls);
    list.emplace_back(std::move(entry));
  }
  return list;
}

json::value tool_variables(std::span<const Tool> tools, const VariableStyle& style, const Escaper& escaper) {
  json::array list;
  for (const Tool& tool : tools) {
    if (tool.deferred) continue;
    json::object function{{"name", escaper.text(tool.name)}};
    if (!tool.description.empty() || style.fills_missing_fields)
      function["description"] = escaper.text(tool.description);
    const std::optional<json::value> schema = parse_json(tool.parameters);
    if (schema && schema->is_object()) {
      function["parameters"] = escaper.strings(*schema);
    } else if (style.fills_missing_fields) {
      function["parameters"] = json::object{{"type", "object"}};
    }
    if (style.fills_missing_fields) function["parameters"].as_object().emplace("properties", json::object());
    if (tool.strict) function["strict"] = true;
    list.emplace_back(json::object{{"type", "function"}, {"function", std::move(function)}});
  }
  if (list.empty()) return nullptr;
  return list;
}

json::object merge_template_kwargs(const json::object& defaults, const Thinking& thinking,
                                   const Conversation& conversation) {
  json::object template_kwargs = defaults;
  if (!thinking.effort.empty()) template_kwargs["reasoning_effort"] = thinking.effort;
  if (thinking.enabled) {
    // DeepSeek's and Granite's templates use the shorter name.
    for (const std::string_view key : {"enable_thinking", "thinking"})
      template_kwargs[key] = *thinking.enabled;
  }
  if (conversation.template_kwargs.empty()) return template_kwargs;
  const std::optional<json::value> own = parse_json(conversation.template_kwargs);
  if (!own || !own->is_object())
    throw RequestError("chat_template_kwargs", "chat_template_kwargs must be a JSON object");
  for (const auto& [key, value] : own->get_object()) template_kwargs[key] = value;
  return template_kwargs;
}

}  // namespace sluice::chat
