// What the ranks tell each other, as bytes. They all run one version of sluice, on one architecture.
#pragma once

#include <vector>

#include "distributed/mpi/communicator.h"
#include "executor/backend.h"

namespace sluice::mpi {

// Read in the order in which it was written.
class Message {
 public:
  template <typename... Values>
  explicit Message(const Values&... values) {
    (put(values), ...);
  }

  template <typename Value>
  void put(const Value& value) {
    put_bytes(std::as_bytes(std::span(&value, 1)));
  }

  template <typename List>
  void put_list(const List& list) {
    put(list.size());
    put_bytes(std::as_bytes(std::span(list)));
  }

  template <typename Value>
  Value take() {
    Value value{};
    take_bytes(std::as_writable_bytes(std::span(&value, 1)));
    return value;
  }

  template <typename List>
  void take_list(List& list) {
    list.resize(take<size_t>());
    take_bytes(std::as_writable_bytes(std::span(list)));
  }

  void send(Communicator& communicator, int peer) const;
  static Message receive(Communicator& communicator, int peer);

 private:
  void put_bytes(std::span<const std::byte> bytes);
  void take_bytes(std::span<std::byte> out);

  std::vector<std::byte> bytes_;
  size_t taken_ = 0;
};

// A message from rank 0 starts with one of these, and then a graph's number.
enum class WorkerCommand { kPing, kStop, kProfile, kCompile, kForward, kRead, kWrite, kCopy };

// Stands for the recurrent state, in place of a KV cache group's number.
inline constexpr int kStatePool = -1;

void put_limits(const Limits& limits, Message& message);
Limits take_limits(Message& message);

// Of GPUs, so without the host's memory.
void put_profile(const MemoryProfile& profile, Message& message);
MemoryProfile take_profile(Message& message);

void put_step_input(const StepInput& batch, Message& message);
StepInput take_step_input(Message& message);

}  // namespace sluice::mpi
