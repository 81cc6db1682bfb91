// The state behind the driver's functions. One mutex guards all of it, and is held while kernels run.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>

#include "emulator/driver/streams.h"
#include "emulator/machine/memory.h"

namespace sluice::emulator {

// What differs between compute capabilities.
struct Card {
  int architecture;
  int multiprocessors;
  int shared_bytes_per_block;  // with the opt-in
  int threads_per_multiprocessor;
  int memory_kilohertz;
  int memory_bus_bits;
};

// Only primary contexts are emulated, so a device is also its context.
struct Device {
  int ordinal;
  Card card;
  uint64_t memory_bytes;
  int retained = 0;
  std::optional<Error> fault;  // of a kernel; every later call returns it, until the context is reset
  Stream* legacy_stream = nullptr;
};

// Objects that the caller knows by their address.
template <typename T>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  template <typename Handle>
  Handle add(std::shared_ptr<T> object) {
    T* address = object.get();
    objects_[address] = std::move(object);
    return reinterpret_cast<Handle>(address);
  }

  const std::shared_ptr<T>& at(const void* handle) const {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), CUDA_ERROR_INVALID_HANDLE, "there is no {} {}", kind_, handle);
    return found->second;
  }

  void remove(const void* handle) {
    at(handle);
    objects_.erase(handle);
  }

  void remove_all(int device) {
    std::erase_if(objects_, [&](const auto& entry) { return entry.second->device == device; });
  }

  auto begin() const { return objects_.begin(); }
  auto end() const { return objects_.end(); }

 private:
  const char* kind_;
  std::map<const void*, std::shared_ptr<T>> objects_;
};

struct Module;
struct Kernel;

struct Driver {
  std::mutex mutex;
  std::vector<Device> devices;  // empty before cuInit
  Memory memory;
  Handles<Stream> streams{"stream"};
  Handles<Event> events{"event"};
  Handles<Graph> graphs{"graph"};
  Handles<ExecutableGraph> executable_graphs{"executable graph"};
  Handles<Module> modules{"module"};
  Handles<Kernel> kernels{"function"};
  std::vector<std::shared_ptr<Capture>> captures;
  uint64_t next_task = 0;
  uint64_t next_seed = 0;
  uint64_t host_depth = 0;  // the longest chain of launches that the host has waited for
  int waiting_ranks = 0;    // in collectives, during which they let go of the mutex

  // In devices.cpp.
  Device& device(CUdevice ordinal);
  Device& context(CUcontext handle);
  Device& current();  // fails if the thread has no context, or a kernel has faulted in it

  // In streams.cpp. A null handle is the current context's legacy default stream.
  Stream& stream(CUstream handle);
  void submit(Stream& stream, Work work);
  void run(const Tasks& tasks);
  void synchronize(Stream& stream);
  void synchronize(Device& device);
  // Runs all that is queued on a device, or on every one for kHost, before something that it may use is
  // freed.
  void finish(int device);
  // For the calls that a capture forbids, unless its mode is relaxed.
  void forbid_during_capture();
  // For the calls that may wait for whole devices, as well.
  void forbid_during_capture_or_collective();

  // In modules.cpp.
  void unload_modules(int device);
};

Driver& the_driver();

// Prints the exception in flight, and returns its code.
CUresult report_failure(const char* function) noexcept;

// The body of one of the driver's functions.
template <typename Body>
CUresult driver_call(const char* function, const Body& body) noexcept {
  try {
    Driver& driver = the_driver();
    const std::lock_guard lock(driver.mutex);
    require(!driver.devices.empty(), CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
    body(driver);
    return CUDA_SUCCESS;
  } catch (...) {
    return report_failure(function);
  }
}

// Where a function returns a result.
template <typename T>
T& output(T* pointer) {
  require(pointer != nullptr, CUDA_ERROR_INVALID_VALUE, "the pointer for the result is null");
  return *pointer;
}

// The limits that every emulated card has.
inline constexpr uint32_t kMostThreadsPerBlock = 1024;
inline constexpr std::array<uint32_t, 3> kLargestBlock = {1024, 1024, 64};
inline constexpr std::array<uint32_t, 3> kLargestGrid = {0x7FFFFFFF, 65535, 65535};
inline constexpr uint32_t kSharedBytesWithoutOptIn = 48 * 1024;
inline constexpr uint32_t kRegistersPerBlock = 64 * 1024;

}  // namespace sluice::emulator
