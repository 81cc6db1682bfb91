// Rank 0's connection to the workers, which its runners share.
#pragma once

#include <mutex>
#include <thread>

#include "distributed/mpi/all_reduce.h"
#include "distributed/mpi/messages.h"

namespace sluice::mpi {

class WorkerChannel {
 public:
  explicit WorkerChannel(std::unique_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)), all_reducer_(*communicator_) {}
  // Stops the other ranks.
  ~WorkerChannel();

  // Sends a command to all workers. The communicator is the caller's for as long as it holds the result.
  std::unique_lock<std::mutex> command(const Message& message);
  // Has all ranks compile their shards of a graph, for as long as that takes. From then on the workers are
  // pinged, so that an idle server notices a loss too.
  void compile(size_t graph, const Limits& limits, double timeout_seconds,
               const std::function<void()>& compile_own);

  Communicator& communicator() { return *communicator_; }
  AllReducer& all_reducer() { return all_reducer_; }

 private:
  void broadcast(const Message& message);
  void await_workers();
  void start_heartbeat(double timeout_seconds);

  std::unique_ptr<Communicator> communicator_;
  AllReducer all_reducer_;
  std::mutex mutex_;
  std::jthread heartbeat_;
};

}  // namespace sluice::mpi
