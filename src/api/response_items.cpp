#include "api/response_items.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "api/builtin_tools.h"
#include "api/hosted_tools.h"
#include "api/parameters.h"
#include "base/limits.h"

namespace sluice::api {
namespace {

std::string_view without_suffix(std::string_view type) { return type.substr(0, type.rfind("_call")); }

ToolCall read_call(const Field& item, std::string_view type) {
  const Field action = item["action"];
  const Field name = action.is_string() ? item["name"].or_else(action) : item["name"];
  ToolCall call{std::string(item["call_id"].text()),
                flat_name(item["namespace"].text(), name ? name.text() : without_suffix(type))};
  const std::vector<Field> actions = item["actions"].items();
  const Field arguments =
      item["arguments"].or_else(actions.size() == 1 ? actions[0] : action).or_else(item["operation"]);
  if (type == "custom_tool_call") {
    call.arguments = custom_arguments(item["input"].text());
  } else if (arguments.is_object()) {
    // Null stands for an argument that the model did not give.
    json::object given;
    for (const auto& [key, value] : arguments.value().get_object()) {
      if (!value.is_null() || item["arguments"]) given[key] = value;
    }
    call.arguments = to_json(std::move(given));
  } else if (arguments) {
    call.arguments = arguments.is_string() ? arguments.text() : to_json(arguments.value());
  } else if (!name) {
    call.arguments = to_json(readable_members(item));
  }
  return call;
}

std::string read_shell_output(const Field& output) {
  std::string text(output["stdout"].text());
  append_line(text, output["stderr"].text());
  const Field outcome = output["outcome"];
  if (const std::optional<int> code = outcome["exit_code"].integer())
    append_line(text, fmt::format("[exit code {}]", *code));
  if (outcome["type"].text() == "timeout") append_line(text, "[timed out]");
  return text;
}

// Whether a `configuration_update`'s reference to a tool or a namespace covers this one.
bool refers_to(const Field& reference, const std::string& name, const ClientTool& tool) {
  const std::string_view type = reference["type"].text();
  if (type == "namespace") return tool.tool_namespace == reference["name"].text();
  if (type == "mcp")
    return name.starts_with(fmt::format("{}.{}", reference["server_label"].text(), reference["name"].text()));
  if (!reference["name"]) return tool.builtin == type;
  return name == flat_name(reference["namespace"].text(), reference["name"].text());
}

}  // namespace

std::string flat_name(std::string_view tool_namespace, std::string_view name) {
  return tool_namespace.empty() || tool_namespace == "functions"
             ? std::string(name)
             : fmt::format("{}__{}", tool_namespace, name);
}

std::string ItemReader::read_tools(const Field& list, bool deferred, std::string_view tool_namespace) {
  std::string definitions;
  for (const Field& definition : list.items(limits::kTools))
    append_line(definitions, read_tool_entry(definition, deferred, tool_namespace));
  if (client_tools.size() > limits::kTools)
    list.refuse(fmt::format("within the limit of {} tools", limits::kTools));
  return definitions;
}

std::string ItemReader::read_tool_entry(const Field& definition, bool deferred,
                                        std::string_view tool_namespace) {
  using Kind = ClientTool::Kind;
  const std::string_view type = definition["type"].required().text();
  if (type == "namespace") {
    const Field name = definition["name"].required();
    if (name.text().size() > limits::kNamespaceBytes)
      name.refuse(fmt::format("within the limit of {} bytes", limits::kNamespaceBytes));
    if (const std::string_view about = definition["description"].text(); !about.empty())
      namespace_description_ = fmt::format("About the tools of {}: {}", name.text(), about);
    std::string definitions = read_tools(definition["tools"], deferred, name.text());
    namespace_description_.clear();
    return definitions;
  }
  if (type == "function" || type == "custom") {
    Tool tool = type == "custom" ? read_custom_tool(definition)
                                 : read_tool(definition["function"].or_else(definition), "parameters");
    ClientTool known{type == "custom" ? Kind::kCustom : Kind::kFunction, tool.name,
                     std::string(tool_namespace)};
    tool.name = flat_name(tool_namespace, tool.name);
    append_line(tool.description, std::exchange(namespace_description_, {}));
    return add_tool(std::move(tool), std::move(known), deferred);
  }
  if (std::optional<Tool> builtin = read_openai_builtin(definition))
    return add_tool(std::move(*builtin), {.kind = Kind::kBuiltin, .builtin = std::string(type)}, deferred);
  std::vector<Tool> hosted = read_hosted_tools(definition, context_.hosted_tools);
  if (hosted.empty()) definition.mark_left_out();
  for (Tool& tool : hosted) add_tool(std::move(tool), {Kind::kHosted}, false);
  return {};
}

std::string ItemReader::add_tool(Tool tool, ClientTool known, bool deferred) {
  tool.deferred = deferred;
  const bool was_removed = removed_.erase(tool.name) > 0;
  if (was_removed) client_tools.erase(tool.name);
  if (client_tools.emplace(tool.name, std::move(known)).second) conversation.tools.push_back(tool);
  return deferred ? tool_definition(tool) : "";
}

std::string ItemReader::update_tools(const Field& update) {
  std::string text;
  const auto remove_if = [&](const auto& is_removed) {
    std::erase_if(conversation.tools, [&](const Tool& tool) {
      if (!is_removed(tool)) return false;
      append_line(text, "This tool can no longer be called: " + tool.name);
      return removed_.emplace(tool.name, tool).second;
    });
  };
  if (update["replace"]) remove_if([](const Tool& /*tool*/) { return true; });
  for (const Field& reference : update["remove"].items(limits::kTools))
    remove_if([&](const Tool& tool) { return refers_to(reference, tool.name, client_tools.at(tool.name)); });
  for (const Field& entry : update["replace"].or_else(update["add"]).items(limits::kTools)) {
    if (const Field definition = entry["definition"])
      append_line(text, read_tool_entry(definition, true, {}));
    const Field reference = entry["reference"];
    std::erase_if(removed_, [&](const auto& named) {
      if (!reference || !refers_to(reference, named.first, client_tools.at(named.first))) return false;
      conversation.tools.push_back(named.second);
      append_line(text, "This tool can be called: " + named.first);
      return true;
    });
  }
  // Each change goes through every tool.
  tool_changes_ +=
      update["remove"].items().size() + update["replace"].or_else(update["add"]).items().size() + 1;
  if (tool_changes_ > limits::kTools)
    update.refuse(fmt::format("within the limit of {} changes", limits::kTools));
  return text;
}

void ItemReader::update_configuration(const Field& item) {
  if (const Field given = item["reasoning"]["effort"]) effort = given.text();
  if (const Field given = item["text"]["format"]) read_response_format(given, format.emplace());
  if (std::string text = item["tools"] ? update_tools(item["tools"]) : ""; !text.empty())
    add(Role::kDeveloper, std::move(text));
}

void ItemReader::read_item(const Field& item) {
  const std::string_view type = item["type"].text();
  if (type.empty() || type == "message") {
    read_message(item);
  } else if (type == "agent_message") {
    read_agent_message(item);
  } else if (type == "reasoning") {
    const std::string text = read_content(item["content"]);
    const std::string summary = read_content(item["summary"]);
    if (!text.empty() || !summary.empty()) assistant().reasoning += text.empty() ? summary : text;
  } else if (type == "additional_tools") {
    const bool deferred =
        !conversation.messages.empty() && conversation.messages.back().role != Role::kSystem;
    if (std::string text = read_tools(item["tools"], deferred); !text.empty())
      add(Role::kDeveloper, std::move(text));
  } else if (type == "configuration_update") {
    update_configuration(item);
  } else if (type == "tool_search_output") {
    const std::string text = read_tools(item["tools"], true);
    add(Role::kTool, text.empty() ? "No new tools were found." : text).tool_call_id = item["call_id"].text();
  } else if (type.ends_with("_call_output") || type == "program_output") {
    add(Role::kTool, read_output(item)).tool_call_id = item["call_id"].or_else(item["id"]).text();
  } else if (std::optional<HostedCall> hosted = read_hosted_call(item)) {
    item.mark_read();
    assistant().tool_calls.push_back(hosted->call);
    add(Role::kTool, std::move(hosted->result)).tool_call_id = hosted->call.id;
  } else if ((type.ends_with("_call") && item["call_id"]) || type == "tool_search_call" ||
             type == "program") {
    assistant().tool_calls.push_back(read_call(item, type));
  } else if (type.ends_with("_call")) {
    read_provider_call(item, type);
  } else {
    read_other(item, type);
  }
}

Message& ItemReader::add(Role role, std::string content) {
  return conversation.messages.emplace_back(Message{role, std::move(content)});
}

// The items of one turn make one message.
Message& ItemReader::assistant() {
  const bool in_turn =
      !conversation.messages.empty() && conversation.messages.back().role == Role::kAssistant;
  return in_turn ? conversation.messages.back() : add(Role::kAssistant, "");
}

void ItemReader::read_message(const Field& item) {
  const Role role = read_role(item["role"]);
  std::string content = read_content(item["content"], role == Role::kAssistant ? nullptr : images());
  if (role == Role::kAssistant) {
    append_line(assistant().content, content);
  } else {
    add(role, std::move(content)).tool_call_id = item["tool_call_id"].text();
  }
}

// Another agent speaks to this one as a user does.
void ItemReader::read_agent_message(const Field& item) {
  std::string text = fmt::format("Message from {} to {}:\n", item["author"].text(), item["recipient"].text());
  add(Role::kUser, text.append(read_content(item["content"], images())));
}

std::string ItemReader::read_output(const Field& item) {
  const Field output = item["output"].or_else(item["result"]);
  const std::string_view type = item["type"].text();
  std::string text;
  if (type == "shell_call_output" && output.is_array()) {
    for (const Field& command : output.items(limits::kMessages))
      append_line(text, read_shell_output(command));
  } else if (type == "computer_call_output" && output.is_object()) {
    append_part(text, output, images());
  } else if (output.is_object()) {
    text = type.starts_with("video_") ? readable_text(output) : output.object_text();
  } else {
    text = read_content(output, images());
  }
  if (item["status"].text() == "failed") return "Error: " + text;
  return text.empty() && type == "apply_patch_call_output" ? "Done." : text;
}

// One item holds both the call to a tool that another provider ran, and its result.
void ItemReader::read_provider_call(const Field& item, std::string_view type) {
  json::object arguments = readable_members(item);
  if (type == "image_generation_call") arguments.erase("result");
  std::string result;
  for (const std::string_view key : {"results", "outputs", "output", "result", "error"}) {
    if (const json::value* value = arguments.if_contains(key))
      append_line(result, readable_text(Field(*value)));
    arguments.stable_erase(key);
  }
  const std::string id(item["id"].text());
  assistant().tool_calls.push_back({id, std::string(without_suffix(type)), to_json(std::move(arguments))});
  add(Role::kTool, result.empty() ? "Done." : std::move(result)).tool_call_id = id;
}

void ItemReader::read_other(const Field& item, std::string_view type) {
  json::object members = readable_members(item);
  if (members.empty()) {
    item.mark_left_out();
    append_line(assistant().content, fmt::format("[{} omitted]", type.substr(0, 64)));
    return;
  }
  add(Role::kUser, fmt::format("[{}] {}", type.substr(0, 64), to_json(std::move(members))));
}

json::array items_of_messages(const Field& messages) {
  json::array items;
  std::deque<std::string> unanswered;
  const auto add_call = [&](std::string_view id, std::string_view name, std::string_view arguments) {
    unanswered.push_back(id.empty() ? fmt::format("call_{}", items.size()) : std::string(id));
    items.push_back({{"type", "function_call"},
                     {"call_id", unanswered.back()},
                     {"name", name},
                     {"arguments", arguments}});
  };
  for (const Field& message : messages.items(limits::kMessages)) {
    const Field role_field = message["author"].or_else(message)["role"];
    const Role role = read_role(role_field);
    std::string text;
    for (const Field& part :
         message["content"].is_array() ? message["content"].items() : std::vector{message["content"]}) {
      // Harmony's own system and developer messages are made anew from each request, as in vLLM.
      if (part.is_object() && part["type"].text().ends_with("_content")) {
        part.mark_left_out();
      } else {
        append_line(text, read_part(part));
      }
    }
    std::string_view recipient = message["recipient"].text();
    if (role == Role::kTool) {
      const std::string_view given = message["tool_call_id"].text();
      const std::string id = given.empty() && !unanswered.empty() ? unanswered.front() : std::string(given);
      if (!unanswered.empty()) unanswered.pop_front();
      items.push_back({{"type", "function_call_output"}, {"call_id", id}, {"output", text}});
    } else if (role == Role::kAssistant && !recipient.empty() && recipient != "all") {
      if (recipient.starts_with("functions.")) recipient.remove_prefix(recipient.find('.') + 1);
      add_call("", recipient, recipient == kPythonTool ? to_json(json::object{{"code", text}}) : text);
    } else if (role == Role::kAssistant && message["channel"].text() == "analysis") {
      json::array content;
      content.push_back({{"type", "reasoning_text"}, {"text", text}});
      items.push_back({{"type", "reasoning"}, {"content", std::move(content)}});
    } else if (!text.empty()) {
      items.push_back({{"type", "message"}, {"role", role_field.text()}, {"content", text}});
    }
    for (const Field& call : message["tool_calls"].items(limits::kTools))
      add_call(call["id"].text(), call["function"]["name"].text(), call["function"]["arguments"].text());
  }
  return items;
}

}  // namespace sluice::api
