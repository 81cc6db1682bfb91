// HTTP as the routes see it, with no trace of sockets.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/request_record.h"

namespace sluice::server {

using Headers = std::vector<std::pair<std::string, std::string>>;

struct HttpRequest {
  std::string method;
  std::string path;
  std::string query;
  Headers headers;  // names in lower case
  std::string body;
  std::string peer;
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  std::shared_ptr<RequestRecord> record = std::make_shared<RequestRecord>();

  // Empty when absent.
  std::string_view header(std::string_view name) const;
};

// A body that is not ready yet. Used on the I/O thread, and destroyed as soon as the client has gone.
class Producer {
 public:
  virtual ~Producer() = default;

  // `wake` may be called from any thread, to have `pull` called.
  virtual void watch(std::function<void()> wake) = 0;
  // Appends what is ready. True when that was the last of it.
  virtual bool pull(std::string& out) = 0;
  // Appends something harmless to a stream that has been silent for a while.
  virtual void keep_alive(std::string& out) { out += ": keep-alive\n\n"; }
  // Has the next `pull` end the body with a 503, in its protocol's form. False if it has no form of its own.
  virtual bool abort(std::string_view /*message*/) { return false; }
  // Of a body that is not streamed, once it is complete.
  virtual int status() const { return 200; }
  virtual std::vector<std::string> take_more() { return {}; }
  virtual Headers headers() const { return {}; }
};

inline constexpr std::string_view kJsonType = "application/json";
inline constexpr std::string_view kTextType = "text/plain; charset=utf-8";
inline constexpr std::string_view kEventStreamType = "text/event-stream; charset=utf-8";

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string_view content_type = kJsonType;
  Headers headers;
  std::shared_ptr<Producer> producer;  // in place of `body`; streamed if the type is kEventStreamType
  std::shared_ptr<void>
      on_end;  // released with the response, when its last byte is ready or the client has gone
  std::vector<std::string> more;  // the rest of a large body, which is never copied into one piece

  size_t body_size() const {
    size_t size = body.size();
    for (const std::string& piece : more) size += piece.size();
    return size;
  }
};

// In place of a status, as nginx logs it.
inline constexpr int kClientLeft = 499;

// Called on the I/O thread, so no method may block or throw.
class Handler {
 public:
  virtual ~Handler() = default;

  // Sees a request before its body is read. A response refuses it.
  virtual std::optional<HttpResponse> screen(const HttpRequest& request) = 0;
  // `respond` is called once, from any thread. A caller that lets go of `request` before its turn withdraws
  // it.
  virtual void handle(const std::shared_ptr<HttpRequest>& request,
                      std::function<void(HttpResponse)> respond) = 0;
  // The response to a request that broke the protocol or a limit. It may be only partly filled in.
  virtual HttpResponse refuse(const HttpRequest& request, int status, std::string message) = 0;
  // Has the last word on every response, just before its head is sent.
  virtual void finish(const HttpRequest& request, HttpResponse& response) = 0;
  // Called once for each request that was answered or handled: when the last byte is ready, or the client has
  // gone.
  virtual void end(const HttpRequest& request, int status) = 0;
};

}  // namespace sluice::server
