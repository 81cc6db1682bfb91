#include <cctype>

#include "chat/dialects/harmony.h"
#include "chat/prompt/harmony_messages.h"
#include "chat/prompt/renderer.h"
#include "chat/prompt/typescript.h"

namespace sluice::chat {
namespace {

using namespace harmony;

const json::value& content_of(const json::value& message) { return message.at("content").at(0); }

std::string tools_text(const json::value& namespaces) {
  std::string text = "# Tools";
  for (const auto& [name, tool_namespace] : namespaces.as_object())
    text.append("\n\n").append(typescript_namespace(name, string_member(tool_namespace, "description"),
                                                    tool_namespace.at("tools").as_array()));
  return text;
}

std::string system_text(const json::value& content, bool has_functions) {
  std::string effort(string_member(content, "reasoning_effort"));
  effort[0] = static_cast<char>(std::tolower(effort[0]));
  std::string text(string_member(content, "model_identity"));
  text.append("\nKnowledge cutoff: ").append(string_member(content, "knowledge_cutoff"));
  text.append("\nCurrent date: ").append(string_member(content, "conversation_start_date"));
  text.append("\n\nReasoning: ").append(effort);
  if (const json::value* tools = member(content, "tools")) text.append("\n\n").append(tools_text(*tools));
  text += "\n\n# Valid channels: analysis, commentary, final. Channel must be included for every message.";
  return has_functions ? text + "\nCalls to these tools must go to the commentary channel: 'functions'."
                       : text;
}

std::string developer_text(const json::value& content) {
  std::string text;
  if (const auto instructions = string_member(content, "instructions"); !instructions.empty()) {
    text.append("# Instructions\n\n").append(instructions);
  }
  if (const json::value* tools = member(content, "tools")) {
    text.append(text.empty() ? "" : "\n\n").append(tools_text(*tools));
  }
  return text;
}

class HarmonyRenderer final : public Renderer {
 public:
  explicit HarmonyRenderer(const Escaper& escaper) : escaper_(escaper) {}

  std::string render(const Conversation& conversation, const json::object& template_kwargs) const override {
    const json::array messages = to_harmony_messages(conversation, template_kwargs);
    const bool has_functions = messages.size() > 1 && member(content_of(messages[1]), "tools") != nullptr;
    std::string text;
    for (const json::value& message : messages) {
      const std::string_view role = string_member(message, "role");
      const json::value& content = content_of(message);
      const std::string body = role == "system"      ? system_text(content, has_functions)
                               : role == "developer" ? developer_text(content)
                                                     : std::string(string_member(content, "text"));
      if (conversation.continue_final_message && &message == &messages.back()) {
        if (role != "assistant") return text + header(message) + escaper_.text(body);
        const bool writes_own_header = body.starts_with(kChannel) || body.starts_with(" to=");
        return text.append(writes_own_header ? kAssistant : header(message)).append(escaper_.prefill(body));
      }
      const bool is_call = role == "assistant" && member(message, "recipient") != nullptr;
      text.append(header(message)).append(escaper_.text(body)).append(is_call ? kCall : kEnd);
    }
    return text.append(conversation.add_generation_prompt ? kAssistant : "");
  }

 private:
  std::string header(const json::value& message) const {
    const std::string_view name = string_member(message, "name");
    std::string text =
        std::string(kStart) + escaper_.text(name.empty() ? string_member(message, "role") : name);
    if (const auto to = string_member(message, "recipient"); !to.empty())
      text.append(" to=").append(escaper_.text(to));
    if (const auto channel = string_member(message, "channel"); !channel.empty())
      text.append(kChannel).append(channel);
    if (const auto type = string_member(message, "content_type"); !type.empty())
      text.append(" ").append(type);
    return text.append(kMessage);
  }

  const Escaper& escaper_;
};

}  // namespace

std::unique_ptr<Renderer> make_harmony_renderer(const Escaper& escaper) {
  return std::make_unique<HarmonyRenderer>(escaper);
}

}  // namespace sluice::chat
