// The MCP servers that the operator has named, and their tools.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "api/hosted_tools.h"
#include "sluice/conversation.h"
#include "sluice/event.h"

namespace sluice::server {

class McpSession;

struct ToolOptions {
  std::vector<std::string> addresses;  // URLs, or HOST:PORT for http://HOST:PORT/sse
  int max_calls = 0;                   // for one response
  int seconds = 0;                     // for one call
  api::ToolHeaders headers;            // by address
};

class ToolServers {
 public:
  // Asks each for its tools. Throws std::runtime_error with one line.
  explicit ToolServers(ToolOptions options);

  const ToolOptions& options() const { return options_; }
  // Those of one server are next to each other.
  const std::vector<Tool>& tools() const { return tools_; }

 private:
  friend class ToolSessions;
  struct Endpoint {
    std::string url;
    std::vector<std::string> headers;
  };
  void add_server(const Endpoint& endpoint);

  ToolOptions options_;
  std::vector<Tool> tools_;
  std::map<std::string, Endpoint> endpoints_;  // by the servers' own names
};

// One response's sessions, so that its calls share a state that no other response sees. For one thread at a
// time. Its destructor may block, like `call`.
class ToolSessions {
 public:
  // `headers` are the client's. The operator's win over those of the same name.
  ToolSessions(const ToolServers& servers, api::ToolHeaders headers, std::function<bool()> is_cancelled);
  ~ToolSessions();

  // A failure is a result too, for the model to read.
  CallResult call(const ToolCall& call);

 private:
  std::unique_ptr<McpSession> connect(const std::string& name);

  const ToolServers& servers_;
  api::ToolHeaders headers_;
  std::function<bool()> is_cancelled_;
  std::map<std::string, std::unique_ptr<McpSession>> sessions_;
};

}  // namespace sluice::server
