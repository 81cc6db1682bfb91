// Moves bytes between the processes that share a model.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace sluice::mpi {

template <typename Byte>
struct Transfer {
  int peer = 0;
  std::span<Byte> bytes;
};
using Send = Transfer<const std::byte>;
using Receive = Transfer<std::byte>;

// For one thread at a time. Between two ranks, messages arrive in order, and both must know each one's size.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int ranks() const = 0;
  // Starts them all, and returns when all are done.
  virtual void exchange(std::span<const Send> sends, std::span<const Receive> receives) = 0;
  // How long an exchange may take before the peer counts as lost. At first there is no limit.
  virtual void set_timeout(double seconds) = 0;
  // Every rank calls this last. If one exits without it, the launcher ends the others.
  virtual void close() = 0;
};

// Is told why a peer cannot be reached, and must end the process: the ranks cannot be resynchronized.
using LossHandler = std::function<void(const std::string& reason)>;

// Joins the processes that mpirun started. Throws std::runtime_error if this build or machine has no Open
// MPI.
std::unique_ptr<Communicator> open_mpi_communicator(const LossHandler& on_loss);

}  // namespace sluice::mpi
