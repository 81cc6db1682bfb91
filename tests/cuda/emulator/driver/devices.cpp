// Initialisation, errors, devices and contexts.
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>

#include "emulator/driver/driver.h"

namespace sluice::emulator {
namespace {

// An A100, an RTX 3090, an RTX 4090, an H100 and an RTX PRO 4000.
constexpr Card kCards[] = {
    {80, 108, 163 * 1024, 2048, 1'593'000, 5120}, {86, 82, 99 * 1024, 1536, 9'751'000, 384},
    {89, 128, 99 * 1024, 1536, 10'501'000, 384},  {90, 132, 227 * 1024, 2048, 2'619'000, 5120},
    {120, 70, 99 * 1024, 1536, 14'001'000, 192},
};
constexpr uint64_t kMostDevices = 16;

thread_local std::vector<Device*> context_stack;

// COUNTxSIZE, with an optional architecture: 2x24GiB, 1x512MiB:sm_90.
std::vector<Device> parse_devices(const std::string_view setting) {
  std::string_view rest = setting;
  const auto accept = [&](std::string_view prefix) {
    if (!rest.starts_with(prefix)) return false;
    rest.remove_prefix(prefix.size());
    return true;
  };
  bool is_valid = true;
  const auto number = [&] {
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), value);
    is_valid &= error == std::errc{};
    rest.remove_prefix(end - rest.data());
    return uint64_t{value};
  };
  const uint64_t count = number();
  const uint64_t size = accept("x") ? number() : 0;
  const uint64_t unit = accept("GiB") ? 1 << 30 : accept("MiB") ? 1 << 20 : 0;
  const Card* card =
      std::ranges::find(kCards, accept(":sm_") ? static_cast<int>(number()) : 86, &Card::architecture);
  require(is_valid && rest.empty() && count <= kMostDevices && size * unit > 0 && card != std::end(kCards),
          CUDA_ERROR_INVALID_VALUE,
          "SLUICE_EMULATED_GPUS is '{}', and must be like 2x24GiB or 1x512MiB:sm_90, with up to {} cards of "
          "sm_80, "
          "86, 89, 90 or 120",
          setting, kMostDevices);
  std::vector<Device> devices;
  devices.reserve(count);
  for (uint64_t ordinal = 0; ordinal < count; ++ordinal) {
    devices.push_back({static_cast<int>(ordinal), *card, size * unit});
  }
  return devices;
}

int attribute_of(const Device& device, CUdevice_attribute attribute) {
  const Card& card = device.card;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return card.architecture / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return card.architecture % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return card.multiprocessors;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
      return card.threads_per_multiprocessor;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
      return kMostThreadsPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return kRegistersPerBlock;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK:
      return kSharedBytesWithoutOptIn;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return card.shared_bytes_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return card.shared_bytes_per_block + 1024;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return card.memory_kilohertz;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return card.memory_bus_bits;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
      return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
      return 0;
    default:
      fail(CUDA_ERROR_NOT_SUPPORTED, "device attribute {} is not emulated", static_cast<int>(attribute));
  }
}

// Null for a code that the emulator never returns.
const char* name_of(CUresult code) {
#define SLUICE_NAME(name) \
  case (name):            \
    return #name
  switch (code) {
    SLUICE_NAME(CUDA_SUCCESS);
    SLUICE_NAME(CUDA_ERROR_INVALID_VALUE);
    SLUICE_NAME(CUDA_ERROR_OUT_OF_MEMORY);
    SLUICE_NAME(CUDA_ERROR_NOT_INITIALIZED);
    SLUICE_NAME(CUDA_ERROR_NO_DEVICE);
    SLUICE_NAME(CUDA_ERROR_INVALID_DEVICE);
    SLUICE_NAME(CUDA_ERROR_INVALID_IMAGE);
    SLUICE_NAME(CUDA_ERROR_INVALID_CONTEXT);
    SLUICE_NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
    SLUICE_NAME(CUDA_ERROR_INVALID_PTX);
    SLUICE_NAME(CUDA_ERROR_OPERATING_SYSTEM);
    SLUICE_NAME(CUDA_ERROR_INVALID_HANDLE);
    SLUICE_NAME(CUDA_ERROR_ILLEGAL_STATE);
    SLUICE_NAME(CUDA_ERROR_NOT_FOUND);
    SLUICE_NAME(CUDA_ERROR_NOT_READY);
    SLUICE_NAME(CUDA_ERROR_ILLEGAL_ADDRESS);
    SLUICE_NAME(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
    SLUICE_NAME(CUDA_ERROR_LAUNCH_TIMEOUT);
    SLUICE_NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED);
    SLUICE_NAME(CUDA_ERROR_ASSERT);
    SLUICE_NAME(CUDA_ERROR_ILLEGAL_INSTRUCTION);
    SLUICE_NAME(CUDA_ERROR_MISALIGNED_ADDRESS);
    SLUICE_NAME(CUDA_ERROR_LAUNCH_FAILED);
    SLUICE_NAME(CUDA_ERROR_NOT_SUPPORTED);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_MERGE);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    SLUICE_NAME(CUDA_ERROR_CAPTURED_EVENT);
    SLUICE_NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    SLUICE_NAME(CUDA_ERROR_UNKNOWN);
    default:
      return nullptr;
  }
#undef SLUICE_NAME
}

void reset(Driver& driver, Device& device) {
  try {
    driver.finish(device.ordinal);
  } catch (const Error&) {
    report_failure("the context's last work");
  }
  std::erase_if(driver.captures,
                [&](const auto& capture) { return capture->origin->device == device.ordinal; });
  driver.streams.remove_all(device.ordinal);
  driver.events.remove_all(device.ordinal);
  driver.graphs.remove_all(device.ordinal);
  driver.executable_graphs.remove_all(device.ordinal);
  driver.unload_modules(device.ordinal);
  driver.memory.free_all(device.ordinal);
  device.legacy_stream = nullptr;
  device.fault.reset();
}

}  // namespace

// It is never destroyed, since a program's own static destructors may still call it.
Driver& the_driver() {
  static auto* const driver = new Driver;
  return *driver;
}

CUresult report_failure(const char* function) noexcept {
  try {
    throw;
  } catch (const Error& error) {
    if (error.code != CUDA_ERROR_NOT_READY) {
      std::fprintf(stderr, "CUDA emulator: %s: %s: %s\n", function, name_of(error.code), error.what());
    }
    return error.code;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "CUDA emulator: %s: %s\n", function, error.what());
    return CUDA_ERROR_UNKNOWN;
  }
}

Device& Driver::device(CUdevice ordinal) {
  require(ordinal >= 0 && ordinal < std::ssize(devices), CUDA_ERROR_INVALID_DEVICE, "there is no device {}",
          ordinal);
  return devices[ordinal];
}

Device& Driver::context(CUcontext handle) {
  for (Device& device : devices) {
    if (reinterpret_cast<CUcontext>(&device) != handle) continue;
    require(device.retained > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED,
            "the context of device {} has been released", device.ordinal);
    return device;
  }
  fail(CUDA_ERROR_INVALID_CONTEXT, "there is no context {}", static_cast<const void*>(handle));
}

Device& Driver::current() {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
  Device& device = context(reinterpret_cast<CUcontext>(context_stack.back()));
  if (device.fault) throw Error(*device.fault);
  return device;
}

}  // namespace sluice::emulator

using namespace sluice::emulator;

CUresult cuInit(unsigned int flags) try {
  Driver& driver = the_driver();
  const std::lock_guard lock(driver.mutex);
  require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags are {}, and must be 0", flags);
  if (driver.devices.empty()) {
    const char* setting = std::getenv("SLUICE_EMULATED_GPUS");
    const char* seed = std::getenv("SLUICE_EMULATOR_SEED");
    driver.next_seed = seed != nullptr ? std::hash<std::string_view>{}(seed) : 0;
    driver.devices = parse_devices(setting != nullptr ? setting : "1x24GiB");
  }
  return driver.devices.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
} catch (...) {
  return report_failure("cuInit");
}

CUresult cuDriverGetVersion(int* version) {
  if (version == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = name_of(error);
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_SUCCESS ? "no error" : "the emulator gives the reason on stderr";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return driver_call(__func__,
                     [&](Driver& driver) { output(count) = static_cast<int>(driver.devices.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_call(__func__, [&](Driver& driver) { output(device) = driver.device(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return driver_call(__func__, [&](Driver& driver) {
    std::snprintf(&output(name), length, "Emulated sm_%d", driver.device(device).card.architecture);
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return driver_call(__func__, [&](Driver& driver) { output(bytes) = driver.device(device).memory_bytes; });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return driver_call(__func__,
                     [&](Driver& driver) { output(value) = attribute_of(driver.device(device), attribute); });
}

// As with GeForce cards, a kernel cannot reach another card's memory. Copies between cards work.
CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice device, CUdevice peer) {
  return driver_call(__func__, [&](Driver& driver) {
    driver.device(device);
    driver.device(peer);
    output(can_access) = 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice ordinal) {
  return driver_call(__func__, [&](Driver& driver) {
    Device& device = driver.device(ordinal);
    output(context) = reinterpret_cast<CUcontext>(&device);
    ++device.retained;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice ordinal) {
  return driver_call(__func__, [&](Driver& driver) {
    Device& device = driver.device(ordinal);
    require(device.retained > 0, CUDA_ERROR_INVALID_CONTEXT, "the context of device {} is not retained",
            ordinal);
    if (--device.retained == 0) reset(driver, device);
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return driver_call(__func__, [&](Driver& driver) {
    Device* device = context != nullptr ? &driver.context(context) : nullptr;
    if (!context_stack.empty()) context_stack.pop_back();
    if (device != nullptr) context_stack.push_back(device);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_call(__func__, [&](Driver&) {
    output(context) = context_stack.empty() ? nullptr : reinterpret_cast<CUcontext>(context_stack.back());
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return driver_call(__func__, [&](Driver& driver) { context_stack.push_back(&driver.context(context)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return driver_call(__func__, [&](Driver&) {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    if (context != nullptr) *context = reinterpret_cast<CUcontext>(context_stack.back());
    context_stack.pop_back();
  });
}

CUresult cuCtxSynchronize() {
  return driver_call(__func__, [&](Driver& driver) { driver.synchronize(driver.current()); });
}
