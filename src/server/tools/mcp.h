// A client of the Model Context Protocol, over HTTP.
#pragma once

#include <boost/json/object.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace sluice::server {

// For one thread at a time. Everything blocks, and throws std::runtime_error.
class McpSession {
 public:
  class Transport;

  // A `url` that ends in /sse uses the older HTTP+SSE transport, and any other Streamable HTTP. Each request
  // may take `seconds`, and has `headers`. Redirects are followed within the URL's origin.
  McpSession(const std::string& url, std::vector<std::string> headers, int seconds,
             std::function<bool()> is_cancelled);
  ~McpSession();

  // The answer to `initialize`.
  const boost::json::object& initialize_result() const { return initialize_result_; }

  // The answer's `result`.
  boost::json::object request(std::string_view method, boost::json::object parameters);

 private:
  std::unique_ptr<Transport> transport_;
  int last_id_ = 0;
  boost::json::object initialize_result_;
};

// The server has answered, with an error.
class McpError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace sluice::server
