#include "chat/prompt/message_rewrites.h"

#include <algorithm>
#include <map>
#include <utility>

namespace sluice::chat {
namespace {

void join(std::string& text, const std::string& more) {
  if (!text.empty() && !more.empty()) text += "\n\n";
  text += more;
}

std::string result_as_text(const Message& result) {
  return "<tool_response>\n" + result.content + "\n</tool_response>";
}

bool takes_results(const Messages& before) {
  return !before.empty() && (before.back().role == Role::kTool || !before.back().tool_calls.empty());
}

// A template that drops the system message after a reply shows it, before one, with the last question.
void move_system_to_last_user(Messages& messages) {
  const auto user = std::ranges::find(messages.rbegin(), messages.rend(), Role::kUser, &Message::role);
  if (user == messages.rend()) {
    messages.front().role = Role::kUser;
    return;
  }
  join(messages.front().content, user->content);
  user->content = std::move(messages.front().content);
  messages.erase(messages.begin());
}

}  // namespace

Messages merge_unsupported_messages(Messages messages, const TemplateCapabilities& capabilities) {
  Messages out;
  std::string for_next;  // pending text; never merged into an assistant message
  for (size_t i = 0; i < messages.size(); ++i) {
    Message& message = messages[i];
    if (message.role == Role::kDeveloper) message.role = Role::kSystem;
    bool stays = true;
    if (message.role == Role::kSystem) {
      const bool splits_a_call = !capabilities.orphan_tool_results && takes_results(out) &&
                                 i + 1 < messages.size() && messages[i + 1].role == Role::kTool;
      stays = i == 0 ? capabilities.first_system : capabilities.later_system && !splits_a_call;
    } else if (message.role == Role::kTool && !capabilities.orphan_tool_results && !takes_results(out)) {
      message.content = result_as_text(message);
      stays = false;
    }

    const bool fits_before = !out.empty() && for_next.empty() &&
                             (out.back().role != Role::kAssistant || message.role == Role::kTool);
    if (!stays) {
      join(fits_before ? out.back().content : for_next, message.content);
      continue;
    }
    if (!for_next.empty() && message.role == Role::kAssistant) {
      out.push_back({.content = std::exchange(for_next, {})});
    } else if (!for_next.empty()) {
      join(for_next, message.content);
      message.content = std::exchange(for_next, {});
    }
    out.push_back(std::move(message));
  }
  if (!for_next.empty()) out.push_back({.content = std::move(for_next)});
  if (!capabilities.system_after_reply && out.size() > 1 && out.front().role == Role::kSystem &&
      out.back().role != Role::kUser)
    move_system_to_last_user(out);
  return out;
}

Messages results_in_call_order(Messages messages) {
  for (auto message = messages.begin(); message != messages.end(); ++message) {
    const std::vector<ToolCall>& calls = message->tool_calls;
    if (calls.size() < 2) continue;
    std::map<std::string_view, size_t> places;
    for (const ToolCall& call : calls) places.emplace(call.id, places.size());
    std::multimap<size_t, Message> results;
    for (auto next = message + 1; next != messages.end() && next->role == Role::kTool; ++next) {
      const auto found = places.find(next->tool_call_id);
      results.emplace(found == places.end() ? places.size() : found->second, std::move(*next));
    }
    for (auto& [place, result] : results) *++message = std::move(result);
  }
  return messages;
}

Messages alternate_turns(Messages messages) {
  Messages out;
  for (Message& message : messages) {
    const bool opens = out.empty() || (out.size() == 1 && out[0].role == Role::kSystem);
    if (opens && (message.role == Role::kAssistant || message.role == Role::kTool)) out.emplace_back();
    const bool repeats_role = !out.empty() && out.back().role == message.role && message.role != Role::kTool;
    if (repeats_role) {
      join(out.back().content, message.content);
      join(out.back().reasoning, message.reasoning);
      std::ranges::move(message.tool_calls, std::back_inserter(out.back().tool_calls));
    } else if (message.role == Role::kUser && !out.empty() && out.back().role == Role::kTool) {
      out.push_back({.role = Role::kAssistant});
      out.push_back(std::move(message));
    } else {
      out.push_back(std::move(message));
    }
  }
  if (out.size() == 1 && out[0].role == Role::kSystem) out.emplace_back();
  return out;
}

Messages one_call_per_message(Messages messages) {
  Messages out;
  for (size_t i = 0; i < messages.size();) {
    std::vector<ToolCall> calls = std::exchange(messages[i].tool_calls, {});
    out.push_back(std::move(messages[i++]));
    for (size_t call = 0; call < calls.size(); ++call) {
      if (call > 0) out.push_back({.role = Role::kAssistant});
      out.back().tool_calls.push_back(std::move(calls[call]));
      if (i < messages.size() && messages[i].role == Role::kTool) out.push_back(std::move(messages[i++]));
    }
  }
  return out;
}

Messages calls_as_text(Messages messages) {
  for (Message& message : messages) {
    for (const ToolCall& call : std::exchange(message.tool_calls, {})) {
      join(message.content, "<tool_call>\n{\"name\": \"" + call.name +
                                "\", \"arguments\": " + call.arguments + "}\n</tool_call>");
    }
    if (message.role == Role::kTool) message = {.role = Role::kAssistant, .content = result_as_text(message)};
  }
  return alternate_turns(std::move(messages));
}

}  // namespace sluice::chat
