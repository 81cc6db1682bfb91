// The backend of a build with SLUICE_CUDA off.
#include "backends/cuda/backend.h"

namespace sluice::cuda {
namespace {

[[noreturn]] void refuse() { throw Missing("this build of sluice was made without CUDA"); }

}  // namespace

std::vector<DeviceInfo> devices() { refuse(); }
void always_check_kernels() {}
std::vector<KernelReport> kernel_reports() { return {}; }
double measure_bandwidth(const DeviceInfo&) { refuse(); }

// NOLINTNEXTLINE(performance-unnecessary-value-param)
std::unique_ptr<Backend> make_backend(const Precision&, std::shared_ptr<ThreadPool>,
                                      const std::vector<DeviceInfo>&, const Parallelism&, bool) {
  refuse();
}

}  // namespace sluice::cuda
