// Listens, and runs every connection on one I/O thread.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "server/http.h"

namespace sluice::server {

struct TlsOptions {
  std::string certificate_file;  // empty serves plain HTTP
  std::string key_file;          // empty if the key is in the certificate's file
  std::string authorities_file;
  std::string ciphers;
  int client_certificates = 0;  // Python's numbers: 0 none, 1 optional, 2 required
};

struct HttpOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string unix_socket;  // in place of the host and port
  TlsOptions tls;
  size_t max_body_bytes = size_t{64} << 20;
  size_t max_connections = 4096;
  // How long a client may stay idle, take over a request's head, or leave its reply unread.
  double client_timeout_seconds = 75;
  double keep_alive_seconds = 10;  // of silence in a stream
};

class HttpServer {
 public:
  // Throws std::runtime_error, with one line, if it cannot listen. The handler must outlive the server.
  HttpServer(const HttpOptions& options, Handler& handler);
  ~HttpServer();

  // Such as "http://127.0.0.1:8000".
  const std::string& address() const;
  bool is_local() const;
  // Whether the I/O thread has run in the last few seconds.
  bool is_responsive() const;
  // Requests that have begun to arrive and are not fully answered.
  int open_requests() const;
  // New connections use these files, and open ones go on. Throws std::runtime_error, and then changes
  // nothing.
  void reload_tls(const TlsOptions& options);
  // Ends every open request with an error: a 503, or the error event of its stream.
  void cut_off();
  // Stops the I/O thread and drops every connection. The handler may still use `respond` and `wake`.
  void stop();

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace sluice::server
