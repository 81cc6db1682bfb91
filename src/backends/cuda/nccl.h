// NVIDIA's collective communication library, which is opened at run time.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "backends/cuda/device.h"

struct ncclComm;

namespace sluice::cuda {

// Why it cannot be used, if it cannot. SLUICE_NCCL in the environment names its file, or is "off".
std::optional<std::string> nccl_problem();

// One GPU's end of the GPUs that share some layers. Each needs a thread of its own, since any call may wait
// for the others. They only move bytes: NCCL's own sums have an order that depends on their size.
class Communicator {
 public:
  struct Id {
    std::array<unsigned char, 128> bytes{};
  };
  static Id new_id();

  // Returns when all the ranks of `id` have joined.
  Communicator(DevicePtr device, const Id& id, int rank, int ranks);

  // `to` gets `bytes` from each rank, in the ranks' order.
  void all_gather(const Stream& stream, void* to, const void* from, size_t bytes) const;
  // The same, on rank 0 alone.
  void gather(const Stream& stream, void* to, const void* from, size_t bytes) const;
  // As all_gather, but `from` has `bytes` for each rank.
  void all_to_all(const Stream& stream, void* to, const void* from, size_t bytes) const;

 private:
  DevicePtr device_;
  std::shared_ptr<ncclComm> handle_;
};

}  // namespace sluice::cuda
