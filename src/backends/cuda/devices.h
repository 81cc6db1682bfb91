// The NVIDIA GPUs that sluice's own kernels can run on.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

namespace sluice::cuda {

// This build has no CUDA backend, or this machine no driver or GPU that it can use. The message says which.
class Missing : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct DeviceInfo {
  int ordinal = 0;   // the driver's, so it counts within CUDA_VISIBLE_DEVICES
  std::string name;  // "cuda:0"
  std::string description;
  int compute_capability = 0;  // 86 for sm_86
  int multiprocessors = 0;
  size_t total_bytes = 0;
  double bytes_per_second = 0;  // of its memory, by the clock and the bus width
};

// Those of compute capability 8.0 or more; never none. Opens libcuda.so.1 on the first call, and throws
// Missing.
std::vector<DeviceInfo> devices();

// What this process has found of one GPU's kernels.
struct KernelReport {
  DeviceInfo device;
  int kernels = 0;       // that were compared with the CPU backend
  std::string mismatch;  // empty if they all agree
};

// From now on the kernels are checked for every model, whatever earlier starts have found. For `sluice
// check`.
void always_check_kernels();
std::vector<KernelReport> kernel_reports();

// The bytes a second at which the GEMM of one decoding row reads bf16 weights. It takes about a second.
double measure_bandwidth(const DeviceInfo& device);

}  // namespace sluice::cuda
