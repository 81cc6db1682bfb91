#include "server/tools/servers.h"

#include <fmt/core.h>

#include <algorithm>
#include <boost/json/serialize.hpp>

#include "base/log.h"
#include "chat/schema.h"
#include "server/tools/mcp.h"
#include "text/utf8.h"

namespace sluice::server {
namespace {

namespace json = boost::json;
using chat::array_member;
using chat::member;
using chat::string_member;

constexpr size_t kMaxResult = size_t{64} << 10;
constexpr int kMaxPages = 100;

bool is_name_sign(unsigned char sign) { return std::isalnum(sign) != 0 || sign == '_' || sign == '-'; }

// Python's MCP servers give every value a title, and spell an optional one as a choice with null. The model
// knows neither.
void simplify(json::value& schema) {
  json::object* object = schema.if_object();
  if (object == nullptr) return;
  object->stable_erase("title");
  if (const json::value* fallback = member(schema, "default"); fallback != nullptr && fallback->is_null())
    object->stable_erase("default");
  if (const json::array* choices = array_member(schema, "anyOf")) {
    json::array types;
    for (const json::value& choice : *choices) {
      if (string_member(choice, "type") != "null") types.emplace_back(string_member(choice, "type"));
    }
    if (!types.empty() && std::ranges::count(types, "") == 0) (*object)["type"] = std::move(types);
  }
  if (chat::object_member(schema, "properties") == nullptr) return;
  for (auto& property : object->at("properties").get_object()) simplify(property.value());
}

json::array list_tools(McpSession& session) {
  json::array tools;
  json::object parameters;
  for (int page = 0; page < kMaxPages; ++page) {
    const json::value result = session.request("tools/list", parameters);
    if (const json::array* more = array_member(result, "tools"))
      tools.insert(tools.end(), more->begin(), more->end());
    if (string_member(result, "nextCursor").empty()) return tools;
    parameters["cursor"] = string_member(result, "nextCursor");
  }
  throw std::runtime_error("its list of tools does not end");
}

CallResult read_result(const json::value& result) {
  std::string text;
  const json::array* parts = array_member(result, "content");
  for (const json::value& part : parts != nullptr ? *parts : json::array()) {
    const json::value* resource = member(part, "resource");
    const json::value& holder = resource != nullptr ? *resource : part;
    text.append(text.empty() ? "" : "\n");
    text += member(holder, "text") != nullptr ? std::string(string_member(holder, "text"))
                                              : fmt::format("[{} omitted]", string_member(part, "type"));
  }
  if (const json::value* data = member(result, "structuredContent"); text.empty() && data != nullptr)
    text = json::serialize(*data);
  if (text.size() > kMaxResult) text = text::to_valid_utf8(text.substr(0, kMaxResult)) + "\n[cut off]";
  const json::value* failed = member(result, "isError");
  return {std::move(text), failed != nullptr && *failed == true};
}

}  // namespace

ToolServers::ToolServers(ToolOptions options) : options_(std::move(options)) {
  for (const std::string& address : options_.addresses) {
    try {
      add_server({address.find("://") == std::string::npos ? "http://" + address + "/sse" : address,
                  options_.headers[address]});
    } catch (const std::runtime_error& error) {
      throw std::runtime_error(
          fmt::format("the tool server {} cannot be used: {}; start it, or correct --tool-server", address,
                      error.what()));
    }
  }
}

void ToolServers::add_server(const Endpoint& endpoint) {
  McpSession session(endpoint.url, endpoint.headers, options_.seconds, [] { return false; });
  const json::value initialize_result = session.initialize_result();
  const json::value* info = member(initialize_result, "serverInfo");
  std::string space(info != nullptr ? string_member(*info, "name") : "");
  std::ranges::replace_if(space, std::not_fn(is_name_sign), '_');
  if (space.empty() || space == "functions" || !endpoints_.emplace(space, endpoint).second)
    throw std::runtime_error(fmt::format("its name, \"{}\", is empty or taken", space));

  std::string names;
  for (const json::value& tool : list_tools(session)) {
    const std::string_view name = string_member(tool, "name");
    const bool is_python = space == kPythonTool && name == kPythonTool;
    const json::value* notes = member(tool, "_meta");
    const json::value* shown = notes != nullptr ? member(*notes, "include_in_prompt") : nullptr;
    if (name.empty() || (!is_python && shown != nullptr && *shown == false)) continue;
    json::value schema = member(tool, "inputSchema") != nullptr ? tool.at("inputSchema") : json::object();
    simplify(schema);
    tools_.push_back({.name = is_python ? space : fmt::format("{}.{}", space, name),
                      .description = std::string(string_member(tool, "description")),
                      .parameters = json::serialize(schema),
                      .hosted = std::string(string_member(initialize_result, "instructions"))});
    names += (names.empty() ? "" : ", ") + tools_.back().name;
  }
  log::info(fmt::format("the tool server {} has: {}", space, names));
}

ToolSessions::ToolSessions(const ToolServers& servers, api::ToolHeaders headers,
                           std::function<bool()> is_cancelled)
    : servers_(servers), headers_(std::move(headers)), is_cancelled_(std::move(is_cancelled)) {}

ToolSessions::~ToolSessions() = default;

std::unique_ptr<McpSession> ToolSessions::connect(const std::string& name) {
  ToolServers::Endpoint endpoint = servers_.endpoints_.at(name);
  for (const std::string& line : headers_[name]) {
    const std::string start = line.substr(0, line.find(':') + 1);
    if (std::ranges::none_of(endpoint.headers,
                             [&](const std::string& set) { return set.starts_with(start); }))
      endpoint.headers.push_back(line);
  }
  return std::make_unique<McpSession>(endpoint.url, std::move(endpoint.headers), servers_.options_.seconds,
                                      is_cancelled_);
}

CallResult ToolSessions::call(const ToolCall& call) {
  const size_t dot = call.name.find('.');
  const std::string space = call.name.substr(0, dot);
  const std::optional<json::value> arguments = chat::parse_json(call.arguments);
  if (!arguments) return {"The arguments are not valid JSON.", true};
  std::unique_ptr<McpSession>& session = sessions_[space];
  try {
    if (!session) session = connect(space);
    return read_result(
        session->request("tools/call", {{"name", call.name.substr(dot + 1)}, {"arguments", *arguments}}));
  } catch (const McpError& error) {
    return {error.what(), true};
  } catch (const std::runtime_error& error) {
    session.reset();
    // The cause may hold the server's address, which is not for clients.
    if (!is_cancelled_()) log::warning(fmt::format("the tool {} failed: {}", call.name, error.what()));
    return {"The tool could not be reached, or did not answer in time.", true};
  }
}

}  // namespace sluice::server
