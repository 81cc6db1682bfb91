#include "server/zeromq.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <zmq.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <stdexcept>

namespace sluice::server {
namespace {

// Peers send only subscriptions and sequence numbers.
constexpr int64_t kLargestIncoming = 4096;
constexpr int kLingerMilliseconds = 200;

void* find(const char* name) {
  static void* const library = dlopen("libzmq.so.5", RTLD_NOW);
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) throw std::runtime_error("ZeroMQ is not installed; Debian's package is libzmq5");
  return function;
}

#define SLUICE_ZMQ(name) \
  reinterpret_cast<decltype(&::name)>(find(#name))  // NOLINT(bugprone-macro-parentheses)

}  // namespace

ZmqSocket::ZmqSocket(Kind kind, const std::string& endpoint, bool binds, int queue_limit)
    : context_(SLUICE_ZMQ(zmq_ctx_new)(), SLUICE_ZMQ(zmq_ctx_term)),
      socket_(SLUICE_ZMQ(zmq_socket)(context_.get(), kind == Kind::kPublisher ? ZMQ_PUB : ZMQ_ROUTER),
              SLUICE_ZMQ(zmq_close)) {
  const auto set = [&](int option, auto value) {
    SLUICE_ZMQ(zmq_setsockopt)(socket_.get(), option, &value, sizeof(value));
  };
  set(ZMQ_SNDHWM, queue_limit);
  set(ZMQ_LINGER, kLingerMilliseconds);
  set(ZMQ_MAXMSGSIZE, kLargestIncoming);
  set(ZMQ_IPV6, endpoint.find('[') != std::string::npos ? 1 : 0);
  const auto open = binds ? SLUICE_ZMQ(zmq_bind) : SLUICE_ZMQ(zmq_connect);
  if (open(socket_.get(), endpoint.c_str()) != 0) {
    const char* reason = std::strerror(errno);
    throw std::runtime_error(
        fmt::format("cannot {} {}: {}", binds ? "listen on" : "connect to", endpoint, reason));
  }
}

void ZmqSocket::send(std::initializer_list<std::string_view> frames) {
  static const auto send_frame = SLUICE_ZMQ(zmq_send);
  for (const std::string_view& frame : frames) {
    const int flags = ZMQ_DONTWAIT | (&frame + 1 != frames.end() ? ZMQ_SNDMORE : 0);
    while (send_frame(socket_.get(), frame.data(), frame.size(), flags) < 0 && errno == EINTR) {
    }
  }
}

std::vector<std::string> ZmqSocket::receive() {
  static const auto receive_frame = SLUICE_ZMQ(zmq_recv);
  static const auto get_option = SLUICE_ZMQ(zmq_getsockopt);
  std::vector<std::string> frames;
  std::array<char, kLargestIncoming> bytes{};
  for (int more = 1; more != 0;) {
    const int size = receive_frame(socket_.get(), bytes.data(), bytes.size(), ZMQ_DONTWAIT);
    if (size < 0) break;
    frames.emplace_back(bytes.data(), std::min<size_t>(size, bytes.size()));
    size_t length = sizeof(more);
    get_option(socket_.get(), ZMQ_RCVMORE, &more, &length);
  }
  return frames;
}

}  // namespace sluice::server
