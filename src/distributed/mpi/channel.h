// Rank 0's hold on the link, which its programs share.
#pragma once

#include <mutex>
#include <thread>

#include "distributed/mpi/orders.h"
#include "distributed/mpi/reduction.h"

namespace sluice::mpi {

class Channel {
 public:
  explicit Channel(std::unique_ptr<Communicator> link) : link_(std::move(link)), reduction_(*link_) {}
  // Stops the other ranks.
  ~Channel();

  // Sends an order to all the others. The link is the caller's for as long as it holds the result.
  std::unique_lock<std::mutex> order(const Message& message);
  void tell_all(const Message& message);
  void hear_from_all();

  // From now on the ranks are asked for signs of life, so that an idle server notices a loss too.
  void watch(double timeout_seconds);

  Communicator& link() { return *link_; }
  Reduction& reduction() { return reduction_; }

 private:
  std::unique_ptr<Communicator> link_;
  Reduction reduction_;
  std::mutex mutex_;
  std::jthread watcher_;
};

}  // namespace sluice::mpi
