// OpenAI's POST /v1/responses.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "api/field.h"
#include "api/hosted_tools.h"
#include "api/writer.h"

namespace sluice::api {

// JSON texts: the response, and every item that came before its output, those of earlier responses included.
struct StoredResponse {
  std::string response;
  std::string input;
};
using ResponseFinder = std::function<std::optional<StoredResponse>(std::string_view id)>;

struct ResponseCall {
  Call call;  // its writer's `whole` gives the response so far, at any time after `start`
  std::string id;
  bool store = false;
  bool background = false;
  std::string input;  // for StoredResponse, when `store`
  ToolHeaders tool_headers;
};

ResponseCall read_response(const Field& body, const Context& context, const ResponseFinder& find);

// How many alternatives, if the request asks for logprobs.
std::optional<int> read_response_logprobs(const Field& body);

// Whether a response with this status may still change.
bool is_open_status(const json::value& status);

// The event that ends the stream of a response with this status.
std::string last_event_type(std::string_view status);

// The model sees every tool as a function with a flat name. This is the tool as the client declared it.
struct ClientTool {
  enum class Kind { kFunction, kCustom, kBuiltin, kHosted };
  Kind kind = Kind::kFunction;
  std::string name;
  std::string tool_namespace;  // its namespace, if any
  std::string builtin;         // the type of a built-in tool, such as "shell"
};
using ClientTools = std::map<std::string, ClientTool, std::less<>>;

std::unique_ptr<Writer> make_response_writer(const Field& body, const Context& context, const std::string& id,
                                             ClientTools tools);

}  // namespace sluice::api
