#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "api/builtin_tools.h"
#include "api/messages.h"
#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

// Claude Code's first system block. It differs between conversations, and would defeat the prefix cache.
constexpr std::string_view kBillingLine = "x-anthropic-billing-header:";

std::string_view block_type(const Field& block) { return block.is_object() ? block["type"].text() : "text"; }

class ConversationReader {
 public:
  explicit ConversationReader(bool takes_images) : images_(takes_images ? &conversation_.images : nullptr) {}

  Conversation read(const Field& body) && {
    read_tools(body["tools"]);
    if (std::string system = read_system(body["system"]); !system.empty())
      add(Role::kSystem, std::move(system));
    const std::vector<Field> messages = body["messages"].required().items(limits::kMessages);
    if (messages.empty()) body["messages"].refuse("an array of at least one message");
    for (const Field& message : messages) read_message(message);
    return std::move(conversation_);
  }

 private:
  // None for a tool that Anthropic's servers would run.
  static std::vector<Tool> read_definition(const Field& definition) {
    const std::string_view type = definition["type"].text();
    if (definition["input_schema"] || type.empty() || type == "custom") {
      Tool tool = read_tool(definition, "input_schema");
      for (const Field& example : definition["input_examples"].items(limits::kTools))
        append_line(tool.description, "An example of its input: " + to_json(example.value()));
      return {std::move(tool)};
    }
    std::vector<Tool> tools = read_anthropic_builtin(definition);
    if (tools.empty()) definition.mark_left_out();
    return tools;
  }

  void read_tools(const Field& field) {
    bool hosted_search = false;
    for (const Field& definition : field.items(limits::kTools)) {
      hosted_search = hosted_search || definition["type"].text().starts_with("tool_search_tool");
      for (Tool& tool : read_definition(definition)) {
        if (definition["defer_loading"].boolean().value_or(false)) {
          deferred_.emplace(tool.name, tool);
        } else {
          conversation_.tools.push_back(std::move(tool));
        }
      }
      check_tool_count(field);
    }
    // sluice does not run Anthropic's tool search, so deferred tools would be unreachable: load them all.
    if (!hosted_search) return;
    for (auto& [name, tool] : std::exchange(deferred_, {})) conversation_.tools.push_back(std::move(tool));
  }

  Message& add(Role role, std::string content) {
    return conversation_.messages.emplace_back(Message{role, std::move(content)});
  }

  void read_message(const Field& message) {
    const std::string_view role = message["role"].required().one_of({"user", "assistant", "system"});
    const Field content = message["content"];
    if (role == "system") {
      add(Role::kSystem, read_system(content));
    } else if (!content.is_array()) {
      add(role == "user" ? Role::kUser : Role::kAssistant, read_content(content));
    } else if (role == "user") {
      read_user(content.items(limits::kMessages));
    } else {
      read_assistant(content.items(limits::kMessages));
    }
  }

  void read_user(const std::vector<Field>& blocks) {
    std::string text;
    bool has_results = false;
    for (const Field& block : blocks) {
      const std::string_view type = block_type(block);
      if (type.ends_with("tool_result")) {
        add(Role::kTool, read_result(block)).tool_call_id = block["tool_use_id"].text();
        has_results = true;
      } else if (type == "tool_addition" || type == "tool_removal" || type == "compaction") {
        append_line(text, read_block(block));
      } else {
        append_part(text, block, images_);
      }
    }
    if (!has_results) {
      add(Role::kUser, std::move(text));
    } else {
      // A separate user turn would end the assistant's turn: templates then drop its reasoning, and Gemma
      // answers this text instead of the original question.
      append_line(conversation_.messages.back().content, text);
    }
  }

  std::string read_result(const Field& block) {
    const Field content = block["content"];
    std::string text = content.is_array()    ? ""
                       : content.is_object() ? readable_text(content)
                                             : read_content(content);
    for (const Field& part : content.is_array() ? content.items(limits::kMessages) : std::vector<Field>()) {
      if (block_type(part) == "tool_reference") {
        append_line(text, load_tool(part["tool_name"].text()));
      } else {
        append_part(text, part, images_);
      }
    }
    const bool failed = block["is_error"].boolean().value_or(block["status"].text() == "failed");
    return failed ? "Error: " + text : text;
  }

  // The definition goes into the tool result, not the tool list, so that the prompt's prefix stays cached.
  std::string load_tool(std::string_view name) {
    const auto found = deferred_.find(name);
    if (found == deferred_.end() || found->second.deferred)
      return "This tool can be called: " + std::string(name);
    found->second.deferred = true;
    conversation_.tools.push_back(found->second);
    return tool_definition(found->second);
  }

  void check_tool_count(const Field& field) const {
    if (conversation_.tools.size() + deferred_.size() > 2 * limits::kTools)
      field.refuse(fmt::format("within the limit of {} tools", limits::kTools));
  }

  // A `tool_addition` or a `tool_removal`, as a sentence for the model.
  std::string change_tools(const Field& block) {
    const Field change = block["tool"];
    std::string text;
    for (Tool& tool : change["definition"] ? read_definition(change["definition"]) : std::vector<Tool>()) {
      const std::string name = tool.name;
      std::erase_if(conversation_.tools, [&](const Tool& known) { return known.name == name; });
      deferred_.insert_or_assign(name, std::move(tool));
      check_tool_count(change);
      append_line(text, load_tool(name));
    }
    const std::string name(change["name"].text());
    if (name.empty()) return text;
    if (block_type(block) == "tool_addition") return load_tool(name);
    const auto removed = std::ranges::find(conversation_.tools, name, &Tool::name);
    if (removed != conversation_.tools.end()) {
      deferred_.insert_or_assign(name, std::move(*removed)).first->second.deferred = false;
      conversation_.tools.erase(removed);
    }
    return "This tool can no longer be called: " + name;
  }

  std::string read_block(const Field& block) {
    const std::string_view type = block_type(block);
    if (type == "tool_addition" || type == "tool_removal") return change_tools(block);
    if (type != "compaction") return read_part(block);
    std::string summary(block["content"].text());
    for (const Field& change : block["tool_changes"].items(limits::kTools))
      append_line(summary, change_tools(change));
    return summary;
  }

  std::string read_system(const Field& system) {
    std::string joined;
    for (const Field& block : system.is_string() ? std::vector{system} : system.items(limits::kMessages)) {
      std::string text = read_block(block);
      if (text.starts_with(kBillingLine)) text.erase(0, std::min(text.find('\n'), text.size() - 1) + 1);
      append_line(joined, text);
    }
    return joined;
  }

  static ToolCall read_call(const Field& block) {
    std::string name(block["toolset_name"].or_else(block["server_name"]).text());
    name.append(name.empty() ? "" : "__").append(block["name"].text());
    return {std::string(block["id"].text()), std::move(name),
            block["input"] ? to_json(block["input"].value()) : "{}"};
  }

  // The results of tools that a provider ran are in the assistant's own message, which is split at each.
  void read_assistant(const std::vector<Field>& blocks) {
    add(Role::kAssistant, "");
    for (const Field& block : blocks) {
      const std::string_view type = block_type(block);
      if (type.ends_with("_tool_result")) {
        add(Role::kTool, read_result(block)).tool_call_id = block["tool_use_id"].text();
        continue;
      }
      if (type == "redacted_thinking" || type == "fallback") {
        block.mark_left_out();
        continue;
      }
      if (conversation_.messages.back().role != Role::kAssistant) add(Role::kAssistant, "");
      Message& message = conversation_.messages.back();
      if (type == "thinking") {
        message.reasoning += block["thinking"].text();
        block.mark_read();
      } else if (type.ends_with("tool_use")) {
        message.tool_calls.push_back(read_call(block));
      } else {
        message.content += read_block(block);
      }
    }
  }

  Conversation conversation_;
  std::vector<Image>* images_;
  std::map<std::string, Tool, std::less<>> deferred_;
};

void read_tool_choice(const Field& field, ToolChoice& choice) {
  const std::string_view type = field["type"].one_of({"auto", "any", "tool", "none"});
  if (type == "any") choice.mode = ToolChoice::Mode::kRequired;
  if (type == "none") choice.mode = ToolChoice::Mode::kNone;
  if (type == "tool") {
    choice.mode = ToolChoice::Mode::kNamed;
    choice.name = field["name"].required().text();
  }
  choice.parallel = !field["disable_parallel_tool_use"].boolean().value_or(false);
}

void read_thinking(const Field& body, Thinking& thinking) {
  if (const Field effort = body["output_config"]["effort"]) thinking.effort = effort.text();
  const Field field = body["thinking"];
  const std::string_view type = field["type"].text();
  // gpt-oss cannot turn thinking off, and maps the effort "none" to its lowest.
  if (type == "disabled") thinking = {false, "none"};
  if (type == "enabled" || type == "adaptive" || type == "between_tools") thinking.enabled = true;
  if (const auto budget = field["budget_tokens"].integer(0)) thinking.token_budget = budget;
}

}  // namespace

Conversation read_messages_conversation(const Field& body, bool takes_images,
                                        std::string_view chat_template) {
  Conversation conversation = ConversationReader(takes_images).read(body);
  read_tool_choice(body["tool_choice"], conversation.tool_choice);
  // If every tool was left out, `tool_choice` cannot be met, so a plain answer is allowed.
  if (conversation.tools.empty() && !body["tools"].items().empty()) conversation.tool_choice = {};
  read_template_fields(body, chat_template, conversation);
  read_thinking(body, conversation.thinking);
  const Message& last = conversation.messages.back();
  if (last.role == Role::kAssistant && last.tool_calls.empty() && !last.content.empty()) {
    conversation.continue_final_message = true;
    conversation.add_generation_prompt = false;
  }
  return conversation;
}

Call read_messages(const Field& body, const Context& context) {
  Call call{read_parameters(body), make_messages_writer(body, context)};
  GenerateRequest& request = call.request;
  request.inputs.emplace_back(read_messages_conversation(body, context.takes_images, context.chat_template));
  request.sampling.max_tokens = body["max_tokens"].integer(0);  // 0 only fills the cache
  if (const Field stops = body["stop_sequences"]) request.sampling.stop = read_stops(stops);
  refuse_unsupported(body, {"logprob_token_ids"});
  read_response_format(body["output_config"]["format"], request.format);
  read_response_format(body["output_format"], request.format);
  return call;
}

}  // namespace sluice::api
