#include "api/parse_context.h"

#include "api/chat_completions.h"

namespace sluice::api {
namespace {

json::object function_tool(const Tool& tool) {
  json::object function{{"name", tool.name}, {"strict", tool.strict}};
  if (!tool.parameters.empty()) function["parameters"] = parse_json(tool.parameters, "a tool's parameters");
  return {{"type", "function"}, {"function", std::move(function)}};
}

json::value tool_choice(const ToolChoice& choice) {
  using Mode = ToolChoice::Mode;
  if (choice.mode == Mode::kNamed)
    return json::object{{"type", "function"}, {"function", json::object{{"name", choice.name}}}};
  return choice.mode == Mode::kRequired ? "required" : choice.mode == Mode::kNone ? "none" : "auto";
}

// A custom tool of Chat Completions stays as it was sent, so that it keeps its grammar and its kind of call.
json::array tools_of(const Conversation& conversation, const Field& body) {
  json::object custom;
  for (const Field& tool : body["tools"].items()) {
    if (tool["type"].text() == "custom" && tool["custom"])
      custom[tool["custom"]["name"].text()] = tool.value();
  }
  json::array tools;
  for (const Tool& tool : conversation.tools) {
    const json::value* sent = custom.if_contains(tool.name);
    tools.push_back(sent != nullptr ? *sent : json::value(function_tool(tool)));
  }
  return tools;
}

}  // namespace

json::object parse_context(const Conversation& conversation, const Field& body) {
  const Thinking& thinking = conversation.thinking;
  json::object kwargs;
  if (!conversation.template_kwargs.empty())
    kwargs = parse_object(conversation.template_kwargs, "chat_template_kwargs");
  if (thinking.enabled) kwargs.emplace("enable_thinking", *thinking.enabled);
  json::object context{{"tools", tools_of(conversation, body)},
                       {"tool_choice", tool_choice(conversation.tool_choice)},
                       {"parallel_tool_calls", conversation.tool_choice.parallel},
                       {"include_reasoning", body["include_reasoning"].boolean().value_or(true)},
                       {"chat_template_kwargs", std::move(kwargs)}};
  if (const std::optional<bool> as_ids = body["return_tokens_as_token_ids"].boolean())
    context["return_tokens_as_token_ids"] = *as_ids;
  if (!conversation.chat_template.empty()) context["chat_template"] = conversation.chat_template;
  if (!thinking.effort.empty()) context["reasoning_effort"] = thinking.effort;
  if (thinking.token_budget) context["thinking_token_budget"] = *thinking.token_budget;
  if (const Message& last = conversation.messages.back();
      conversation.continue_final_message && last.role == Role::kAssistant)
    context["continued_text"] = last.content;
  return context;
}

Conversation read_parse_context(const Field& context) {
  const Field continued = context["continued_text"];
  json::array listed;
  listed.push_back(json::object{{"role", continued ? "assistant" : "user"}, {"content", continued.text()}});
  const json::value messages = std::move(listed);
  Conversation conversation = read_conversation(context, Field(messages, "messages"), false, {});
  conversation.continue_final_message = static_cast<bool>(continued);
  conversation.add_generation_prompt = !continued;
  // These two are for the writer of a derendered reply, and are checked whatever the reply's form.
  context["include_reasoning"].boolean();
  context["return_tokens_as_token_ids"].boolean();
  return conversation;
}

}  // namespace sluice::api
