#include "chat/prompt/tool_fallback.h"

#include <map>
#include <set>

#include "chat/dialects/write_calls.h"

namespace sluice::chat {
namespace {

std::string joined(std::string_view first, std::string_view between, std::string_view second) {
  return std::string(first).append(first.empty() || second.empty() ? "" : between).append(second);
}

std::string tool_list(const json::array& tools, const Dialect& dialect) {
  std::string text = "You have access to the following tools:\n<tools>\n";
  for (const json::value& tool : tools) text.append(spaced_json(tool.at("function"))).append("\n");
  const ToolCall example{.name = "tool_name", .arguments = R"({"argument": "value"})"};
  return text + "</tools>\n\nTo call a tool, reply in this format:\n" +
         write_calls(dialect, dialect.call_formats[0], {&example, 1}) +
         "\n\nOnce you have the result, answer in plain text.";
}

void move_calls_into_text(json::value& message, const Dialect& dialect) {
  const json::array* listed = array_member(message, "tool_calls");
  if (listed == nullptr) return;
  std::vector<ToolCall> calls;
  for (const json::value& call : *listed) {
    const json::value& function = call.at("function");
    calls.push_back({.name = std::string(string_member(function, "name")),
                     .arguments = spaced_json(function.at("arguments"))});
  }
  message.at("content") =
      joined(string_member(message, "content"), "\n", write_calls(dialect, dialect.call_formats[0], calls));
  message.as_object().erase("tool_calls");
}

// The result is introduced in words and quoted. SmolLM2-1.7B answers tags by repeating them, and a result
// without quotes by repeating its call. The request to answer would end a task of several steps early, so it
// follows only a call that gave nothing new.
std::string result_in_words(const json::value& function, std::string_view result, bool repeated) {
  std::string text = function.is_null() ? "A tool" : joined("The tool", " ", string_member(function, "name"));
  text.append(" returned: \"").append(result).append("\"");
  return repeated ? text + "\n\nIf that is enough, answer in plain text." : text;
}

// Results, and what the user says after them, are one turn, as many templates need roles to alternate.
json::array with_results_as_user_turns(json::array messages) {
  json::array turns;
  std::map<std::string, json::value> functions;        // by the call's id
  std::set<std::pair<std::string, std::string>> seen;  // calls and their results, since the user spoke
  bool follows_result = false;
  for (json::value& message : messages) {
    if (const json::array* calls = array_member(message, "tool_calls")) {
      for (const json::value& call : *calls)
        functions[std::string(string_member(call, "id"))] = call.at("function");
    }
    if (string_member(message, "role") == "user") seen.clear();
    const bool is_result = string_member(message, "role") == "tool";
    if (is_result) {
      const json::value& function = functions[std::string(string_member(message, "tool_call_id"))];
      const std::string_view result = string_member(message, "content");
      const bool repeated = !function.is_null() && !seen.emplace(spaced_json(function), result).second;
      message = json::object{{"role", "user"}, {"content", result_in_words(function, result, repeated)}};
    }
    const bool joins = (is_result || follows_result) && string_member(message, "role") == "user" &&
                       !turns.empty() && string_member(turns.back(), "role") == "user";
    follows_result = is_result;
    if (joins) {
      turns.back().at("content").as_string().append("\n\n").append(string_member(message, "content"));
    } else {
      turns.push_back(std::move(message));
    }
  }
  return turns;
}

void add_instructions(json::array& messages, const std::string& instructions, bool has_system_role) {
  const std::string_view role = has_system_role ? "system" : "user";
  if (messages.empty() || string_member(messages.front(), "role") != role)
    messages.insert(messages.begin(), json::object{{"role", role}, {"content", ""}});
  const std::string_view own = string_member(messages.front(), "content");
  // The last message may be one that the model is to continue.
  const bool goes_after = has_system_role && messages.size() > 1;
  messages.front().at("content") =
      goes_after ? joined(own, "\n\n", instructions) : joined(instructions, "\n\n", own);
}

}  // namespace

json::array with_tool_fallback(json::array messages, const json::value& tools, const ToolFallback& fallback,
                               const Dialect& dialect, bool has_system_role) {
  if (fallback.shows_results) messages = with_results_as_user_turns(std::move(messages));
  if (fallback.writes_calls) {
    for (json::value& message : messages) move_calls_into_text(message, dialect);
  }
  if (fallback.lists_tools && tools.is_array())
    add_instructions(messages, tool_list(tools.get_array(), dialect), has_system_role);
  return messages;
}

}  // namespace sluice::chat
