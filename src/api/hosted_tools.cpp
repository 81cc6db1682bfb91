#include "api/hosted_tools.h"

#include <algorithm>
#include <cctype>

#include "base/limits.h"
#include "sluice/error.h"

namespace sluice::api {
namespace {

constexpr std::string_view kBrowser = "browser";
constexpr size_t kMaxHeaderBytes = size_t{16} << 10;

std::string_view namespace_of(std::string_view tool) { return tool.substr(0, tool.find('.')); }
std::string_view function_of(std::string_view tool) { return tool.substr(tool.find('.') + 1); }

// The MCP server that implements one of OpenAI's built-in tools; empty if `type` is not one.
std::string_view builtin_namespace(std::string_view type) {
  return type == "code_interpreter" ? kPythonTool : type.starts_with("web_search") ? kBrowser : "";
}

std::string text_in(const json::value& arguments, std::string_view key) {
  const json::value* value = arguments.is_object() ? arguments.get_object().if_contains(key) : nullptr;
  return value == nullptr ? "" : value->is_string() ? std::string(value->get_string()) : to_json(*value);
}

json::object browser_action(std::string_view function, const json::value& arguments) {
  if (function == "open") return {{"type", "open_page"}, {"url", text_in(arguments, "id")}};
  if (function == "find")
    return {{"type", "find_in_page"}, {"pattern", text_in(arguments, "pattern")}, {"url", ""}};
  return {{"type", "search"}, {"query", text_in(arguments, "query")}};
}

// The message leaves the value out, as it is usually a secret.
std::string header_line(const std::string& name, const Field& value, std::string_view scheme = {}) {
  const std::string_view text = value.text();
  if (text.size() > kMaxHeaderBytes ||
      std::ranges::any_of(text, [](unsigned char sign) { return sign < ' '; }))
    throw RequestError(value.path(), value.path() + " must be at most 16 KiB, with no control character");
  return (name + ": ").append(scheme).append(text);
}

}  // namespace

std::vector<Tool> read_hosted_tools(const Field& definition, std::span<const Tool> hosted) {
  if (hosted.empty()) return {};
  const bool is_mcp = definition["type"].text() == "mcp";
  const Field label = definition[is_mcp ? "server_label" : "type"];
  const std::string_view builtin = builtin_namespace(label.text());
  const std::string_view tool_namespace = builtin.empty() && is_mcp ? label.text() : builtin;
  std::vector<Tool> tools;
  std::ranges::copy_if(hosted, std::back_inserter(tools),
                       [&](const Tool& tool) { return namespace_of(tool.name) == tool_namespace; });
  if (!is_mcp) return tools;

  if (tools.empty()) {
    std::string known;
    for (size_t index = 0; index < hosted.size(); ++index) {
      if (index == 0 || namespace_of(hosted[index].name) != namespace_of(hosted[index - 1].name))
        known.append(index == 0 ? "" : ", ").append(namespace_of(hosted[index].name));
    }
    label.refuse("a server that the operator has named (" + known + ")");
  }
  definition["require_approval"].one_of({"never"});
  const Field allowed = definition["allowed_tools"];
  if (!allowed) return tools;
  const std::vector<Field> names =
      (allowed.is_object() ? allowed["tool_names"].required() : allowed).items(limits::kTools);
  std::erase_if(tools, [&](const Tool& tool) {
    return std::ranges::none_of(names, [&](const Field& name) {
      return name.text() == "*" || name.text() == function_of(tool.name);
    });
  });
  return tools;
}

std::vector<std::string> read_headers(const Field& headers) {
  std::vector<std::string> lines;
  if (headers.object_text().size() > kMaxHeaderBytes) headers.refuse("within the limit of 16 KiB");
  for (const auto& entry : headers ? headers.value().get_object() : json::object()) {
    std::string name(entry.key());
    std::ranges::transform(name, name.begin(), [](unsigned char sign) { return std::tolower(sign); });
    const bool is_name = !name.empty() && std::ranges::all_of(name, [](unsigned char sign) {
      return std::isalnum(sign) != 0 || sign == '-' || sign == '_';
    });
    const bool is_reserved = name.starts_with("content-") || name.starts_with("mcp-") || name == "host" ||
                             name == "accept" || name == "connection" || name == "transfer-encoding" ||
                             name == "expect" || name == "upgrade";
    if (!is_name || is_reserved) headers.refuse("without the header " + excerpt(entry.key()));
    lines.push_back(header_line(name, headers[entry.key()]));
  }
  return lines;
}

ToolHeaders read_tool_headers(const Field& tools) {
  ToolHeaders all;
  for (const Field& tool : tools.items(limits::kTools)) {
    if (tool["type"].text() != "mcp") continue;
    const std::string_view label = tool["server_label"].text();
    const std::string_view builtin = builtin_namespace(label);
    std::vector<std::string>& lines = all[std::string(builtin.empty() ? label : builtin)] =
        read_headers(tool["headers"]);
    if (const Field token = tool["authorization"])
      lines.push_back(header_line("authorization", token, "Bearer "));
  }
  return all;
}

std::vector<std::string> chosen_hosted_tools(const Field& choice, std::span<const Tool> tools) {
  const bool is_mcp = choice["type"].text() == "mcp";
  const std::string_view tool_namespace =
      is_mcp ? choice["server_label"].text() : builtin_namespace(choice["type"].text());
  const std::string_view function = is_mcp ? choice["name"].text() : "";
  std::vector<std::string> names;
  for (const Tool& tool : tools) {
    if (tool.hosted && namespace_of(tool.name) == tool_namespace &&
        (function.empty() || function == function_of(tool.name)))
      names.push_back(tool.name);
  }
  if (!is_mcp)
    std::ranges::partition(names, [](const std::string& name) { return function_of(name) == "search"; });
  return names;
}

std::string_view hosted_item_type(std::string_view tool) {
  return tool == kPythonTool              ? "code_interpreter_call"
         : namespace_of(tool) == kBrowser ? "web_search_call"
                                          : "mcp_call";
}

void add_hosted_call(const Block& block, const json::value& arguments, json::object& item) {
  item.insert({{"type", hosted_item_type(block.name)},
               {"server_label", namespace_of(block.name)},
               {"name", function_of(block.name)},
               {"arguments", block.text},
               {"output", nullptr},
               {"error", nullptr}});
  if (block.result && block.result->failed) {
    item["error"] = {{"type", "mcp_tool_execution_error"}, {"content", block.result->text}};
    item["status"] = "failed";
  } else if (block.result) {
    item["output"] = block.result->text;
  }
  if (namespace_of(block.name) == kBrowser)
    item["action"] = browser_action(function_of(block.name), arguments);
  if (block.name != kPythonTool) return;
  json::array outputs;
  if (block.result) outputs.push_back({{"type", "logs"}, {"logs", block.result->text}});
  item.insert(
      {{"code", text_in(arguments, "code")}, {"container_id", "auto"}, {"outputs", std::move(outputs)}});
}

std::optional<HostedCall> read_hosted_call(const Field& item) {
  if (!item["type"].text().ends_with("_call") || !item["server_label"]) return std::nullopt;
  std::string name(item["server_label"].text());
  if (name != kPythonTool || item["name"].text() != kPythonTool) name.append(".").append(item["name"].text());
  const Field error = item["error"];
  const Field result = item["output"].or_else(error.is_object() ? error["content"].or_else(error) : error);
  return HostedCall{{std::string(item["id"].text()), std::move(name), std::string(item["arguments"].text())},
                    !result || result.is_string() ? std::string(result.text()) : to_json(result.value())};
}

bool offers_hosted_tools(const GenerateRequest& generation) {
  const auto* conversation =
      generation.inputs.empty() ? nullptr : std::get_if<Conversation>(generation.inputs.data());
  return conversation != nullptr &&
         std::ranges::any_of(conversation->tools, [](const Tool& tool) { return tool.hosted.has_value(); });
}

}  // namespace sluice::api
