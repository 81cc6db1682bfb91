#include "backends/cuda/driver.h"

#include <dlfcn.h>

#include <array>
#include <filesystem>

#include "backends/cuda/devices.h"

namespace sluice::cuda {
namespace {

constexpr int kOldestDriver = 13000;
constexpr int kOldestComputeCapability = 80;

std::string error_text(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (api.cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      api.cuGetErrorString(result, &meaning) != CUDA_SUCCESS)
    return "error " + std::to_string(result);
  return std::string(meaning) + " (" + name + ")";
}

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) throw Missing("NVIDIA's driver (libcuda.so.1) is not installed");
  const std::string too_old = "NVIDIA's driver is older than version 580, which the CUDA backend needs";
  Driver api;
#define SLUICE_TEXT(name) #name
#define SLUICE_LOOK_UP(name)                                                          \
  api.name = reinterpret_cast<decltype(api.name)>(dlsym(library, SLUICE_TEXT(name))); \
  if (api.name == nullptr) throw Missing(too_old);
  SLUICE_DRIVER_CALLS(SLUICE_LOOK_UP)
#undef SLUICE_LOOK_UP
#undef SLUICE_TEXT

  int version = 0;
  if (api.cuDriverGetVersion(&version) != CUDA_SUCCESS || version < kOldestDriver) throw Missing(too_old);
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS)
    throw Missing("NVIDIA's driver does not start: " + error_text(api, result));

  // The library's real name ends in the driver's full version, which the API does not give.
  Dl_info about{};
  dladdr(reinterpret_cast<void*>(api.cuInit), &about);
  std::error_code ignored;
  api.identity =
      std::filesystem::canonical(about.dli_fname, ignored).string() + " " + std::to_string(version);
  return api;
}

DeviceInfo describe(int ordinal) {
  const Driver& api = driver();
  CUdevice device = 0;
  check(api.cuDeviceGet(&device, ordinal), "listing the GPUs");
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(api.cuDeviceGetAttribute(&value, which, device), "listing the GPUs");
    return value;
  };
  std::array<char, 256> name{};
  check(api.cuDeviceGetName(name.data(), name.size() - 1, device), "listing the GPUs");
  size_t total_bytes = 0;
  check(api.cuDeviceTotalMem(&total_bytes, device), "listing the GPUs");
  // The clock is in kHz, and memory transfers on both of its edges.
  return {ordinal,
          "cuda:" + std::to_string(ordinal),
          name.data(),
          10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          total_bytes,
          2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
              attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8};
}

}  // namespace

const Driver& driver() {
  static const Driver api = open_driver();
  return api;
}

void check(CUresult result, const char* doing) {
  if (result != CUDA_SUCCESS)
    throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + error_text(driver(), result));
}

std::vector<DeviceInfo> devices() {
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "listing the GPUs");
  std::vector<DeviceInfo> usable;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (DeviceInfo device = describe(ordinal); device.compute_capability >= kOldestComputeCapability)
      usable.push_back(std::move(device));
  }
  if (usable.empty()) {
    throw Missing(
        count == 0
            ? "NVIDIA's driver finds no GPU"
            : "the CUDA backend needs compute capability 8.0 (Ampere) or later, which no GPU here has");
  }
  return usable;
}

}  // namespace sluice::cuda
