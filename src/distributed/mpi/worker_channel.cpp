#include "distributed/mpi/worker_channel.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <exception>

namespace sluice::mpi {

WorkerChannel::~WorkerChannel() {
  heartbeat_ = {};
  // After a failure the others may be anywhere, and waiting for them could hang. The launcher ends them.
  if (std::uncaught_exceptions() > 0) return;
  broadcast(Message(WorkerCommand::kStop));
  communicator_->close();
}

std::unique_lock<std::mutex> WorkerChannel::command(const Message& message) {
  std::unique_lock lock(mutex_);
  broadcast(message);
  return lock;
}

void WorkerChannel::compile(size_t graph, const Limits& limits, double timeout_seconds,
                            const std::function<void()>& compile_own) {
  Message message(WorkerCommand::kCompile, graph);
  put_limits(limits, message);
  const auto held = command(message);
  communicator_->set_timeout(INFINITY);
  compile_own();
  await_workers();
  broadcast(Message());
  start_heartbeat(timeout_seconds);
}

void WorkerChannel::broadcast(const Message& message) {
  for (int peer = 1; peer < communicator_->ranks(); ++peer) message.send(*communicator_, peer);
}

void WorkerChannel::await_workers() {
  for (int peer = 1; peer < communicator_->ranks(); ++peer) Message::receive(*communicator_, peer);
}

void WorkerChannel::start_heartbeat(double timeout_seconds) {
  communicator_->set_timeout(timeout_seconds);
  if (heartbeat_.joinable()) return;
  const std::chrono::duration<double> period(std::min(1.0, timeout_seconds / 4));
  heartbeat_ = std::jthread([this, period](const std::stop_token& stop) {
    std::condition_variable_any stopped;
    std::unique_lock lock(mutex_);
    while (!stopped.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
      broadcast(Message(WorkerCommand::kPing, size_t{0}));
      await_workers();
    }
  });
}

}  // namespace sluice::mpi
