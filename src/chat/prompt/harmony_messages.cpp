#include "chat/prompt/harmony_messages.h"

#include <boost/json/serialize.hpp>
#include <map>

#include "chat/dialects/harmony.h"
#include "chat/processor.h"
#include "chat/white_space.h"
#include "text/template.h"
#include "text/utf8.h"

namespace sluice::chat {
namespace {

using namespace harmony;

json::object message_of(std::string_view role, json::object content) {
  json::object message{{"role", role}, {"name", nullptr}};
  message["content"].emplace_array().emplace_back(std::move(content));
  return message;
}

json::object text_message(std::string_view role, std::string_view text, std::string_view channel = {}) {
  json::object message = message_of(role, {{"type", "text"}, {"text", text}});
  if (!channel.empty()) message["channel"] = channel;
  return message;
}

// gpt-oss has three reasoning efforts, and its reasoning cannot be turned off.
std::string_view effort_of(const json::value& template_kwargs) {
  const std::string_view effort = string_member(template_kwargs, "reasoning_effort");
  if (effort == "high" || effort == "xhigh" || effort == "max") return "High";
  const json::value* enabled = member(template_kwargs, "enable_thinking");
  const bool least = effort.empty() ? enabled != nullptr && *enabled == false : effort != "medium";
  return least ? "Low" : "Medium";
}

json::object function_of(const Tool& tool, std::string_view name) {
  json::object function{{"name", name}, {"description", tool.description}};
  if (auto schema = parse_json(tool.parameters); schema && schema->is_object())
    function["parameters"] = std::move(*schema);
  return function;
}

json::object hosted_namespaces(std::span<const Tool> tools) {
  std::map<std::string, json::object> namespaces;
  for (const Tool& tool : tools) {
    if (!tool.hosted) continue;
    const size_t dot = tool.name.find('.');
    const std::string name = tool.name.substr(0, dot);
    json::object& tool_namespace = namespaces[name];
    tool_namespace.insert({{"name", name}, {"description", *tool.hosted}, {"tools", json::array()}});
    if (dot != std::string::npos)
      tool_namespace["tools"].as_array().push_back(function_of(tool, tool.name.substr(dot + 1)));
  }
  return {namespaces.begin(), namespaces.end()};
}

bool is_hosted(std::span<const Tool> tools, std::string_view name) {
  return std::ranges::any_of(tools, [&](const Tool& tool) { return tool.hosted && tool.name == name; });
}

json::object system_message(const json::value& template_kwargs, std::span<const Tool> tools) {
  std::string_view identity = string_member(template_kwargs, "model_identity");
  if (identity.empty()) identity = "You are ChatGPT, a large language model trained by OpenAI.";
  const json::object channels{{"valid_channels", {"analysis", "commentary", "final"}},
                              {"channel_required", true}};
  json::object content{{"model_identity", identity},
                       {"reasoning_effort", effort_of(template_kwargs)},
                       {"conversation_start_date", text::format_now("%Y-%m-%d")},
                       {"knowledge_cutoff", "2024-06"},
                       {"channel_config", channels},
                       {"type", "system_content"}};
  if (json::object namespaces = hosted_namespaces(tools); !namespaces.empty())
    content["tools"] = std::move(namespaces);
  return message_of("system", std::move(content));
}

void add_developer_message(const std::string& instructions, std::span<const Tool> tools,
                           json::array& messages) {
  json::array functions;
  for (const Tool& tool : tools) {
    if (!tool.deferred && !tool.hosted) functions.emplace_back(function_of(tool, tool.name));
  }
  json::object content;
  if (!instructions.empty()) content["instructions"] = instructions;
  if (!functions.empty())
    content["tools"].emplace_object()["functions"] =
        json::object{{"name", "functions"}, {"tools", std::move(functions)}};
  if (content.empty()) return;
  content["type"] = "developer_content";
  messages.emplace_back(message_of("developer", std::move(content)));
}

json::object call_message(const ToolCall& call, bool hosted) {
  const bool is_code = hosted && call.name == kPythonTool;
  std::string text = call.arguments.empty() ? "{}" : call.arguments;
  if (is_code) text = string_member(parse_json(text).value_or(nullptr), "code");
  json::object message = text_message("assistant", text, hosted ? "analysis" : "commentary");
  message["recipient"] = std::string(hosted ? "" : kFunctions) + call.name;
  if (!is_code) message["content_type"] = std::string(kConstrain) + "json";
  return message;
}

void add_assistant_messages(const Message& message, bool keeps_reasoning, std::span<const Tool> tools,
                            json::array& messages) {
  if (keeps_reasoning && !message.reasoning.empty())
    messages.emplace_back(text_message("assistant", message.reasoning, "analysis"));
  if (!message.content.empty() || (message.tool_calls.empty() && message.reasoning.empty())) {
    messages.emplace_back(
        text_message("assistant", message.content, message.tool_calls.empty() ? "final" : "commentary"));
  }
  for (const ToolCall& call : message.tool_calls)
    messages.emplace_back(call_message(call, is_hosted(tools, call.name)));
}

// The word that follows `label` in a header.
std::string_view word_after(std::string_view header, std::string_view label) {
  const size_t at = header.find(label);
  if (at == std::string_view::npos) return {};
  header = trim_start(header.substr(at + label.size()));
  return header.substr(0, header.find_first_of(" \n<"));
}

}  // namespace

json::array to_harmony_messages(const Conversation& conversation, const json::object& template_kwargs) {
  const auto instructs = [](const Message& message) {
    return message.role == Role::kSystem || message.role == Role::kDeveloper;
  };
  std::span<const Message> history = conversation.messages;
  std::string instructions;
  for (; !history.empty() && instructs(history.front()); history = history.subspan(1)) {
    instructions.append(instructions.empty() ? "" : "\n\n").append(history.front().content);
  }
  json::array messages;
  messages.emplace_back(system_message(template_kwargs, conversation.tools));
  add_developer_message(instructions, conversation.tools, messages);

  // Reasoning is kept only until a final answer follows it.
  size_t answered = 0;
  for (size_t i = 0; i + (conversation.continue_final_message ? 1 : 0) < history.size(); ++i) {
    if (history[i].role == Role::kAssistant && history[i].tool_calls.empty() && !history[i].content.empty())
      answered = i + 1;
  }
  std::map<std::string_view, std::string_view> names_by_id;
  for (size_t i = 0; i < history.size(); ++i) {
    const Message& message = history[i];
    for (const ToolCall& call : message.tool_calls) names_by_id[call.id] = call.name;
    if (instructs(message)) {
      add_developer_message(message.content, {}, messages);
    } else if (message.role == Role::kAssistant) {
      add_assistant_messages(message, i >= answered, conversation.tools, messages);
    } else if (message.role == Role::kUser) {
      messages.emplace_back(text_message("user", message.content));
    } else {
      const std::string_view name = names_by_id.try_emplace(message.tool_call_id, message.name).first->second;
      const bool hosted = is_hosted(conversation.tools, name);
      json::object result = text_message("tool", message.content, hosted ? "analysis" : "commentary");
      result["name"] = std::string(hosted ? "" : kFunctions).append(name.empty() ? "unknown" : name);
      result["recipient"] = "assistant";
      messages.emplace_back(std::move(result));
    }
  }
  return messages;
}

std::string harmony_output_messages(std::string_view raw) {
  const std::string valid = text::to_valid_utf8(raw);
  json::array messages;
  for (std::string_view rest = valid; !rest.empty();) {
    size_t end = rest.size();
    for (const std::string_view marker : {kEnd, kCall, kReturn})
      end = std::min(end, rest.substr(0, end).find(marker));
    const std::string_view whole = rest.substr(0, end);
    rest.remove_prefix(std::min(rest.size() - 1, rest.find('>', end)) + 1);

    size_t header_size = whole.find(kMessage);
    size_t body = header_size + kMessage.size();
    if (header_size == std::string_view::npos) {
      // Plain text, a body that lacks its marker, or a header that was cut off.
      const size_t last_marker = whole.rfind("<|");
      body = header_size = last_marker == std::string_view::npos ? 0 : whole.find(' ', last_marker);
      if (body == std::string_view::npos) continue;
    }
    const std::string_view header = whole.substr(0, header_size);
    const std::string_view channel = word_after(header, kChannel);
    json::object message = text_message("assistant", whole.substr(body), channel.empty() ? "final" : channel);
    if (const auto recipient = word_after(header, "to="); !recipient.empty())
      message["recipient"] = recipient;
    if (const auto type = word_after(header, kConstrain); !type.empty()) {
      message["content_type"] = std::string(kConstrain).append(type);
    } else if (header.ends_with(" json") || header.ends_with(" code")) {
      message["content_type"] = header.substr(header.size() - 4);
    }
    messages.emplace_back(std::move(message));
  }
  return json::serialize(messages);
}

}  // namespace sluice::chat
