// The devices that ggml drives: CUDA, Vulkan, ROCm and others.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <vector>

namespace sluice::ggml {

// This build has no ggml backend, or this machine no ggml that it can use. The message says which.
class Missing : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// ggml calls it "CPU", which is too like the name of sluice's own backend.
inline constexpr const char* kCpuDeviceName = "ggml-cpu";

struct DeviceInfo {
  enum class Kind { kCpu, kGpu, kIntegratedGpu };

  std::string name;
  std::string description;
  std::string driver;  // "CUDA", "Vulkan" and so on
  Kind kind = Kind::kCpu;
  size_t free_bytes = 0;
  size_t total_bytes = 0;
};

// Both open the library on the first call, and throw Missing.
std::string version();
std::vector<DeviceInfo> devices();

}  // namespace sluice::ggml
