#include "distributed/mpi/channel.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>

namespace sluice::mpi {

Channel::~Channel() {
  watcher_ = {};
  // After a failure the others may be anywhere, and waiting for them could hang. The launcher ends them.
  if (std::uncaught_exceptions() > 0) return;
  tell_all(Message(WorkerCommand::kStop));
  link_->close();
}

std::unique_lock<std::mutex> Channel::order(const Message& message) {
  std::unique_lock lock(mutex_);
  tell_all(message);
  return lock;
}

void Channel::tell_all(const Message& message) {
  for (int peer = 1; peer < link_->ranks(); ++peer) message.send(*link_, peer);
}

void Channel::hear_from_all() {
  for (int peer = 1; peer < link_->ranks(); ++peer) Message::receive(*link_, peer);
}

void Channel::watch(double timeout_seconds) {
  link_->set_timeout(timeout_seconds);
  if (watcher_.joinable()) return;
  const std::chrono::duration<double> period(std::min(1.0, timeout_seconds / 4));
  watcher_ = std::jthread([this, period](const std::stop_token& stop) {
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex_);
    while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
      tell_all(Message(WorkerCommand::kPing, size_t{0}));
      hear_from_all();
    }
  });
}

}  // namespace sluice::mpi
