#include "emulator/nccl/peers.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <future>
#include <stdexcept>
#include <thread>
#include <utility>

namespace sluice::emulator {
namespace {

long timeout_seconds() {
  const char* setting = std::getenv("SLUICE_EMULATOR_NCCL_TIMEOUT");
  return setting != nullptr ? std::strtol(setting, nullptr, 10) : 600;
}

[[noreturn]] void hang(int peer) {
  throw std::runtime_error(
      fmt::format("rank {} does not take part, and NCCL would wait for it forever", peer));
}

// In Linux's abstract namespace, which leaves no file behind.
sockaddr_un address_of(const std::string& name, int rank) {
  sockaddr_un address{AF_UNIX};
  fmt::format("{} {}", name, rank).copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

template <typename Move>
void move_all(size_t bytes, int peer, Move move) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = move(done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) hang(peer);
    done += count;
  }
}

void send_message(int socket, int peer, const std::string& message) {
  const size_t size = message.size();
  const std::string framed = std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + message;
  move_all(framed.size(), peer,
           [&](size_t at, size_t left) { return send(socket, &framed[at], left, MSG_NOSIGNAL); });
}

std::string receive_message(int socket, int peer) {
  const auto receive = [&](char* bytes, size_t count) {
    move_all(count, peer, [&](size_t at, size_t left) { return recv(socket, bytes + at, left, 0); });
  };
  size_t size = 0;
  receive(reinterpret_cast<char*>(&size), sizeof(size));
  std::string message(size, 0);
  receive(message.data(), size);
  return message;
}

}  // namespace

Peers::Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) return;
  const timeval timeout{timeout_seconds(), 0};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(descriptor, SOL_SOCKET, option, &timeout, sizeof(timeout));
}

Peers::Socket::Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

Peers::Socket& Peers::Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Peers::Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

// Each connects to the ranks below it, and accepts those above.
Peers::Peers(const std::string& name, int rank, int ranks) : rank_(rank), sockets_(ranks) {
  const auto open_socket = [] { return Socket(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)); };
  const Socket listener = open_socket();
  const sockaddr_un own = address_of(name, rank);
  if (bind(listener.descriptor(), reinterpret_cast<const sockaddr*>(&own), sizeof(own)) != 0 ||
      listen(listener.descriptor(), ranks) != 0)
    throw std::runtime_error(fmt::format("rank {} of this id is taken", rank));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(timeout_seconds());
  for (int peer = 0; peer < rank; ++peer) {
    sockets_[peer] = open_socket();
    const sockaddr_un address = address_of(name, peer);
    while (connect(sockets_[peer].descriptor(), reinterpret_cast<const sockaddr*>(&address),
                   sizeof(address)) != 0) {
      if (std::chrono::steady_clock::now() > deadline) hang(peer);
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    send_message(sockets_[peer].descriptor(), peer, std::to_string(rank));
  }
  for (int awaited = rank + 1; awaited < ranks; ++awaited) {
    Socket accepted(accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
    if (accepted.descriptor() < 0) hang(awaited);
    const int peer = std::stoi(receive_message(accepted.descriptor(), awaited));
    sockets_.at(peer) = std::move(accepted);
  }
}

std::vector<std::string> Peers::exchange(const std::vector<std::string>& messages) const {
  // A socket holds only so much, so sending must not hold up receiving.
  std::future<void> sent = std::async(std::launch::async, [&] {
    for (int peer = 0; peer < ranks(); ++peer) {
      if (peer != rank_) send_message(sockets_[peer].descriptor(), peer, messages[peer]);
    }
  });
  std::vector<std::string> received(ranks());
  for (int peer = 0; peer < ranks(); ++peer)
    received[peer] = peer == rank_ ? messages[peer] : receive_message(sockets_[peer].descriptor(), peer);
  sent.get();
  return received;
}

}  // namespace sluice::emulator
