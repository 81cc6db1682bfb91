// A ZeroMQ socket. The library is opened on first use, so that the program starts without it.
#pragma once

#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::server {

// For one thread at a time.
class ZmqSocket {
 public:
  enum class Kind { kPublisher, kRouter };

  // Beyond `queue_limit` messages for one peer, more are dropped. Throws std::runtime_error naming the cause.
  ZmqSocket(Kind kind, const std::string& endpoint, bool binds, int queue_limit);

  // Neither waits. No frames means no message.
  void send(std::initializer_list<std::string_view> frames);
  std::vector<std::string> receive();

 private:
  std::unique_ptr<void, int (*)(void*)> context_;
  std::unique_ptr<void, int (*)(void*)> socket_;
};

}  // namespace sluice::server
