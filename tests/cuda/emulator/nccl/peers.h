// A rank's connections to the others, which may be threads or processes of this machine.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace sluice::emulator {

// Its calls throw std::runtime_error if a rank is gone, or is silent for SLUICE_EMULATOR_NCCL_TIMEOUT
// seconds.
class Peers {
 public:
  // Returns when all the ranks that have this name are connected.
  Peers(const std::string& name, int rank, int ranks);

  int rank() const { return rank_; }
  int ranks() const { return static_cast<int>(sockets_.size()); }

  // Gives each rank its message, and returns the one from each.
  std::vector<std::string> exchange(const std::vector<std::string>& messages) const;

 private:
  class Socket {
   public:
    explicit Socket(int descriptor = -1);
    Socket(Socket&& other) noexcept;
    Socket& operator=(Socket&& other) noexcept;
    ~Socket();

    int descriptor() const { return descriptor_; }

   private:
    int descriptor_;
  };

  int rank_;
  std::vector<Socket> sockets_;
};

}  // namespace sluice::emulator
