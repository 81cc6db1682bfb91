// An HTTP server on a free loopback port, which answers one request at a time with whatever a test says.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace sluice {

struct MockRequest {
  std::string method;
  std::string path;
  std::string head;
  std::string body;

  // Empty if absent. The name is spelled as the client spells it.
  std::string header(const std::string& name) const {
    const size_t line = head.find("\r\n" + name + ": ");
    if (line == std::string::npos) return "";
    const size_t value = line + name.size() + 4;
    return head.substr(value, head.find("\r\n", value) - value);
  }
};

// `headers` are whole lines.
inline std::string http_answer(int status, const std::string& body, const std::string& headers = "") {
  return "HTTP/1.1 " + std::to_string(status) +
         " X\r\nConnection: close\r\nContent-Length: " + std::to_string(body.size()) + "\r\n" + headers +
         "\r\n" + body;
}

class MockServer {
 public:
  // The handler returns the bytes to send, after which the connection is closed.
  explicit MockServer(std::function<std::string(const MockRequest&)> handler) : handler_(std::move(handler)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    if (::bind(socket_, generic, size) != 0 || ::listen(socket_, 64) != 0 ||
        ::getsockname(socket_, generic, &size) != 0) {
      throw std::runtime_error("cannot listen on loopback");
    }
    url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = ::accept(socket_, nullptr, nullptr)) >= 0; ::close(client))
        serve(client);
    });
  }
  ~MockServer() {
    ::shutdown(socket_, SHUT_RDWR);
    thread_.join();
    ::close(socket_);
  }

  const std::string& url() const { return url_; }
  std::vector<MockRequest> requests() const {
    const std::lock_guard lock(mutex_);
    return requests_;
  }

 private:
  void serve(int client) {
    std::string text;
    const auto read_more = [&] {
      std::array<char, 4096> buffer{};
      const ssize_t count = ::read(client, buffer.data(), buffer.size());
      if (count > 0) text.append(buffer.data(), count);
      return count > 0;
    };
    while (text.find("\r\n\r\n") == std::string::npos) {
      if (!read_more()) return;
    }
    const size_t space = text.find(' ');
    MockRequest request{text.substr(0, space), text.substr(space + 1, text.find(' ', space + 1) - space - 1),
                        text.substr(0, text.find("\r\n\r\n") + 4)};
    while (text.size() < request.head.size() + std::stoul("0" + request.header("Content-Length"))) {
      if (!read_more()) return;
    }
    request.body = text.substr(request.head.size());
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);
    std::string answer = handler_(request);
    if (request.method == "HEAD") answer.resize(answer.find("\r\n\r\n") + 4);
    ::send(client, answer.data(), answer.size(), MSG_NOSIGNAL);
  }

  std::function<std::string(const MockRequest&)> handler_;
  int socket_ = ::socket(AF_INET, SOCK_STREAM, 0);
  std::string url_;
  mutable std::mutex mutex_;
  std::vector<MockRequest> requests_;
  std::thread thread_;
};

}  // namespace sluice
