#include "server/http_server.h"

#include <fmt/core.h>
#include <sys/resource.h>

#include <boost/asio/basic_socket_acceptor.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <filesystem>
#include <future>
#include <thread>

#include "base/log.h"
#include "server/connection.h"

namespace sluice::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using Endpoint = asio::generic::stream_protocol::endpoint;

asio::ssl::context make_tls(const TlsOptions& options) {
  asio::ssl::context tls(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(tls.native_handle(), TLS1_2_VERSION);
  const auto check = [](const char* flag, const std::string& file, error_code error) {
    if (error) throw std::runtime_error(fmt::format("{} cannot use {}: {}", flag, file, error.message()));
  };
  error_code error;
  check("--ssl-certfile", options.certificate_file,
        tls.use_certificate_chain_file(options.certificate_file, error));
  const std::string& key = options.key_file.empty() ? options.certificate_file : options.key_file;
  check("--ssl-keyfile", key, tls.use_private_key_file(key, asio::ssl::context::pem, error));
  // OpenSSL takes a key of another type than the certificate's without a word.
  if (SSL_CTX_check_private_key(tls.native_handle()) != 1)
    throw std::runtime_error(
        fmt::format("--ssl-keyfile cannot use {}: it is not the certificate's key", key));
  if (!options.authorities_file.empty()) {
    check("--ssl-ca-certs", options.authorities_file, tls.load_verify_file(options.authorities_file, error));
  }
  if (!options.ciphers.empty() &&
      SSL_CTX_set_cipher_list(tls.native_handle(), options.ciphers.c_str()) != 1) {
    throw std::runtime_error(fmt::format("--ssl-ciphers names no known cipher: {}", options.ciphers));
  }
  if (options.client_certificates > 0) {
    tls.set_verify_mode(asio::ssl::verify_peer |
                        (options.client_certificates > 1 ? asio::ssl::verify_fail_if_no_peer_cert : 0));
    // Without it OpenSSL fails every handshake that tries to resume a session.
    const unsigned char session_context = 1;
    SSL_CTX_set_session_id_context(tls.native_handle(), &session_context, 1);
  }
  return tls;
}

tcp::endpoint as_tcp(const Endpoint& endpoint) {
  tcp::endpoint converted;
  std::memcpy(converted.data(), endpoint.data(), std::min(endpoint.size(), converted.capacity()));
  return converted;
}

std::string endpoint_text(const tcp::endpoint& endpoint) {
  const std::string host = endpoint.address().to_string();
  return fmt::format("{}:{}", endpoint.address().is_v6() ? "[" + host + "]" : host, endpoint.port());
}

// The usual soft limit of 1,024 descriptors is below the limit on connections.
void raise_descriptor_limit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

class HttpServer::Loop {
 public:
  Loop(const HttpOptions& options, Handler& handler) : context{options, handler} {
    if (!options.tls.certificate_file.empty()) context.tls = make_tls(options.tls);
    raise_descriptor_limit();
    try {
      options.unix_socket.empty() ? listen_tcp() : listen_unix();
    } catch (const boost::system::system_error& error) {
      const bool tcp = options.unix_socket.empty();
      throw std::runtime_error(
          fmt::format("cannot listen on {}: {}; choose another {}",
                      tcp ? fmt::format("{}:{}", options.host, options.port) : options.unix_socket,
                      error.code().message(), tcp ? "--host or --port" : "--uds"));
    }
    accept();
    tick();
    thread_ = std::thread([this] { run(); });
  }

  ~Loop() {
    stop();
    std::error_code ignored;
    if (!context.options.unix_socket.empty()) std::filesystem::remove(context.options.unix_socket, ignored);
  }

  void stop() {
    io_.stop();
    if (thread_.joinable()) thread_.join();
    // An open reply would go on waking the loop while that is being destroyed.
    for_each_connection(&Connection::close);
  }

  void cut_off() {
    asio::post(io_, [this] { for_each_connection(&Connection::cut_off); });
  }

  // An open connection holds its own reference to OpenSSL's old context.
  void replace_tls(asio::ssl::context tls) {
    const auto done = std::make_shared<std::promise<void>>();
    asio::post(io_, [this, &tls, done] {
      context.tls = std::move(tls);
      done->set_value();
    });
    done->get_future().wait();
  }

  ConnectionContext context;
  std::atomic<std::chrono::steady_clock::time_point> last_tick;
  std::string address;
  bool local = true;

 private:
  void listen(const Endpoint& endpoint) {
    acceptor_.open(endpoint.protocol());
    acceptor_.set_option(asio::socket_base::reuse_address(true));
    acceptor_.bind(endpoint);
    acceptor_.listen();
  }

  void listen_tcp() {
    const auto found = tcp::resolver(io_).resolve(context.options.host, std::to_string(context.options.port),
                                                  tcp::resolver::passive);
    // Clients of "localhost" fall back to IPv4, but not always the other way round.
    const auto v4 = std::find_if(found.begin(), found.end(),
                                 [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    listen((v4 != found.end() ? v4 : found.begin())->endpoint());
    const tcp::endpoint bound = as_tcp(acceptor_.local_endpoint());
    address = (context.tls ? "https://" : "http://") + endpoint_text(bound);
    local = bound.address().is_loopback();
  }

  void listen_unix() {
    const std::string& path = context.options.unix_socket;
    const asio::local::stream_protocol::endpoint endpoint(path);
    // A server that was killed leaves its socket's file behind.
    error_code error;
    if (asio::local::stream_protocol::socket(io_).connect(endpoint, error) ==
            asio::error::connection_refused &&
        std::filesystem::is_socket(path)) {
      std::filesystem::remove(path);
    }
    listen(endpoint);
    address = "unix:" + path;
  }

  void accept() {
    accepting_ = true;
    acceptor_.async_accept(io_.get_executor(), peer_, [this](error_code error, Socket socket) {
      // Probably out of descriptors. The next tick tries again, where trying at once would spin.
      accepting_ = false;
      if (error) return;
      const bool is_tcp = context.options.unix_socket.empty();
      if (is_tcp) error = socket.set_option(tcp::no_delay(true), error);
      connections_.push_back(
          start_connection(std::move(socket), is_tcp ? endpoint_text(as_tcp(peer_)) : "unix", context));
      accept();
    });
  }

  void tick() {
    last_tick = std::chrono::steady_clock::now();
    timer_.expires_after(std::chrono::duration_cast<asio::steady_timer::duration>(
        std::chrono::duration<double>(kTickSeconds)));
    timer_.async_wait([this](error_code error) {
      if (error) return;
      tick();
      if (!accepting_) accept();
      for_each_connection(&Connection::tick);
    });
  }

  void for_each_connection(void (Connection::*method)()) {
    std::erase_if(connections_, [](const std::weak_ptr<Connection>& weak) { return weak.expired(); });
    for (const std::weak_ptr<Connection>& weak : connections_) {
      if (const auto connection = weak.lock()) (*connection.*method)();
    }
  }

  void run() {
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& error) {
        log::error(error.what());
      }
    }
  }

  asio::io_context io_{1};
  asio::basic_socket_acceptor<asio::generic::stream_protocol> acceptor_{io_};
  asio::steady_timer timer_{io_};
  Endpoint peer_;
  bool accepting_ = false;
  std::vector<std::weak_ptr<Connection>> connections_;
  std::thread thread_;
};

HttpServer::HttpServer(const HttpOptions& options, Handler& handler)
    : loop_(std::make_unique<Loop>(options, handler)) {}
HttpServer::~HttpServer() = default;

const std::string& HttpServer::address() const { return loop_->address; }
bool HttpServer::is_local() const { return loop_->local; }
bool HttpServer::is_responsive() const {
  return std::chrono::steady_clock::now() - loop_->last_tick.load() < std::chrono::seconds(5);
}
void HttpServer::reload_tls(const TlsOptions& options) { loop_->replace_tls(make_tls(options)); }
int HttpServer::open_requests() const { return loop_->context.open_requests; }
void HttpServer::cut_off() { loop_->cut_off(); }
void HttpServer::stop() { loop_->stop(); }

}  // namespace sluice::server
