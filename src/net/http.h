// One outgoing HTTP request, over libcurl.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::net {

// No complete response arrived: the host is unknown or down, or the connection broke or stalled.
class ConnectionError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Response {
  int status = 0;
  std::map<std::string, std::string, std::less<>> headers;  // names in lower case
  std::string body;

  bool ok() const { return status / 100 == 2; }
  std::string header(std::string_view name) const;  // empty if absent
};

struct Request {
  std::string url;
  std::string bearer;  // never follows a redirect to another host
  std::vector<std::string> headers;
  std::optional<std::string> body;  // makes it a POST
  std::string content_type = "application/json";
  bool http2 = false;  // with prior knowledge; trailers are merged into the headers
  bool head = false;
  bool deletes = false;
  bool follow_redirects = true;
  int connect_seconds = 10;
  int stall_seconds = 0;               // the read timeout; 0 for none
  int total_seconds = 0;               // 0 for no timeout
  std::function<bool()> is_cancelled;  // polled about once a second
  // Called before each connection, with the IP address that it would go to: a proxy's, if one is used.
  std::function<bool(const std::string& address)> may_connect;
  // Streams the body of a 2xx response, in place of Response::body. Its exceptions propagate to the caller.
  std::function<void(const Response&, std::string_view)> on_body;
};

// Blocks, and may be called from several threads.
Response send(const Request& request);

// A URL, parsed as `send` parses it.
struct Url {
  std::string text;
  std::string scheme;  // in lower case
  std::string host;
  std::string path;  // without percent-encoding
};

// Nothing if it is malformed. With a `base`, it may be relative to that.
std::optional<Url> parse_url(const std::string& text, const std::string& base = "");

// Percent-encodes all but letters, digits, "-._~" and the characters of `keep`.
std::string escape(std::string_view text, std::string_view keep = "");

// The start of a server's message, as one line that is safe to print.
std::string excerpt(std::string_view text);

}  // namespace sluice::net
