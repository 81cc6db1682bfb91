// Hosted (server-side MCP) tools in the Responses API.
#pragma once

#include <map>
#include <span>

#include "api/field.h"
#include "api/writer.h"
#include "sluice/generate_request.h"

namespace sluice::api {

// Those of `hosted` that one entry of a request's `tools` asks for; none if it is of another kind.
std::vector<Tool> read_hosted_tools(const Field& definition, std::span<const Tool> hosted);

// Lines of the form "Name: value" for each MCP server, by its label.
using ToolHeaders = std::map<std::string, std::vector<std::string>>;

// From an object of names and values. Refuses those that would change the framing or the session.
std::vector<std::string> read_headers(const Field& headers);
// The `headers` and `authorization` of a request's `mcp` tools.
ToolHeaders read_tool_headers(const Field& tools);

// The hosted tools that a `tool_choice` object selects by type. For the browser, `search` comes first.
std::vector<std::string> chosen_hosted_tools(const Field& choice, std::span<const Tool> tools);

// "code_interpreter_call", "web_search_call" or "mcp_call".
std::string_view hosted_item_type(std::string_view tool);

// Writes the item type's own fields, and also those of an mcp_call, which `read_hosted_call` reads back.
void add_hosted_call(const Block& block, const json::value& arguments, json::object& item);

struct HostedCall {
  ToolCall call;
  std::string result;
};

// Nothing unless the item is one that add_hosted_call wrote.
std::optional<HostedCall> read_hosted_call(const Field& item);

bool offers_hosted_tools(const GenerateRequest& generation);

}  // namespace sluice::api
