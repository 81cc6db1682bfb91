// One client's socket. All of it runs on the I/O thread.
#pragma once

#include <atomic>
#include <boost/asio/basic_stream_socket.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ssl/context.hpp>
#include <memory>
#include <optional>
#include <string>

#include "server/http_server.h"

namespace sluice::server {

using Socket = boost::asio::basic_stream_socket<boost::asio::generic::stream_protocol,
                                                boost::asio::io_context::executor_type>;

inline constexpr double kTickSeconds = 0.25;

// What the connections of one server share. It outlives them.
struct ConnectionContext {
  HttpOptions options;
  Handler& handler;
  std::optional<boost::asio::ssl::context> tls;
  std::atomic<int> open_requests = 0;
  size_t connections = 0;
  size_t request_bytes = 0;  // received, and not yet dealt with by the handler
};

class Connection {
 public:
  virtual ~Connection() = default;
  // Call every kTickSeconds. One shared clock spares the stream path a timer for each write.
  virtual void tick() = 0;
  // Ends the open request, if there is one, with the error that the server is shutting down.
  virtual void cut_off() = 0;
  // Also cancels the reply in the making.
  virtual void close() = 0;
};

// The connection keeps itself alive until its socket is closed.
std::weak_ptr<Connection> start_connection(Socket socket, std::string peer, ConnectionContext& context);

}  // namespace sluice::server
