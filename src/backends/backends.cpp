#include "backends/backends.h"

#include <utility>

#include "backends/cpu/backend.h"
#include "backends/ggml/backend.h"

namespace sluice {

std::unique_ptr<Backend> make_cpu_backend(const Precision& precision, std::shared_ptr<ThreadPool> pool) {
  return std::make_unique<cpu::CpuBackend>(precision, std::move(pool));
}

std::vector<std::string> cpu_instruction_sets() { return cpu::instruction_sets(); }

std::unique_ptr<Backend> make_ggml_backend(const Precision& precision, std::shared_ptr<ThreadPool> pool,
                                           std::vector<ggml::DeviceInfo> devices) {
  return std::make_unique<ggml::GgmlBackend>(precision, std::move(pool), std::move(devices));
}

}  // namespace sluice
