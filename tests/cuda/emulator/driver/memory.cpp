// Allocations, copies and fills. When a call returns follows NVIDIA's "API synchronization behavior".
#include <algorithm>
#include <cstring>

#include "emulator/driver/driver.h"

namespace sluice::emulator {
namespace {

// A context takes some of its card's memory: 384 MiB of 24 GiB.
constexpr uint64_t kContextShare = 64;

uint64_t free_bytes(const Driver& driver, const Device& device) {
  const uint64_t usable = device.memory_bytes - device.memory_bytes / kContextShare;
  return usable - std::min(usable, driver.memory.used(device.ordinal));
}

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

// Memory is looked up again when the work runs, since a graph may outlive it.
std::byte* bytes_at(Memory& memory, uint64_t address, uint64_t bytes) {
  return memory.holding(address, bytes, CUDA_ERROR_ILLEGAL_ADDRESS).range(address, bytes);
}

void copy(Driver& driver, Stream& stream, uint64_t target, uint64_t source, uint64_t bytes) {
  if (bytes == 0) return;
  Memory& memory = driver.memory;
  memory.holding(target, bytes, CUDA_ERROR_INVALID_VALUE);
  memory.holding(source, bytes, CUDA_ERROR_INVALID_VALUE);
  require(std::max(target, source) - std::min(target, source) >= bytes, CUDA_ERROR_INVALID_VALUE,
          "the source and the target of a copy of {} bytes overlap", bytes);
  driver.submit(stream, [=, &memory] {
    std::memcpy(bytes_at(memory, target, bytes), bytes_at(memory, source, bytes), bytes);
  });
}

bool is_page_locked(Driver& driver, const void* pointer) {
  return driver.memory.find(address_of(pointer)) != nullptr;
}

// The source is staged, so the caller may change it at once. The copy itself comes later.
void copy_from_pageable(Driver& driver, Stream& stream, uint64_t target, const void* source, uint64_t bytes) {
  if (bytes == 0) return;
  Memory& memory = driver.memory;
  memory.holding(target, bytes, CUDA_ERROR_INVALID_VALUE);
  driver.synchronize(stream);
  driver.submit(stream, [=, &memory, staged = std::string(static_cast<const char*>(source), bytes)] {
    std::memcpy(bytes_at(memory, target, bytes), staged.data(), bytes);
  });
}

void copy_to_pageable(Driver& driver, Stream& stream, void* target, uint64_t source, uint64_t bytes) {
  if (bytes == 0) return;
  Allocation& allocation = driver.memory.holding(source, bytes, CUDA_ERROR_INVALID_VALUE);
  driver.synchronize(stream);
  std::memcpy(target, allocation.range(source, bytes), bytes);
}

template <typename T>
void fill(Driver& driver, Stream& stream, uint64_t target, T value, uint64_t count) {
  if (count == 0) return;
  const uint64_t bytes = count * sizeof(T);
  Memory& memory = driver.memory;
  require(target % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE, "address {:#x} is not a multiple of {}", target,
          sizeof(T));
  memory.holding(target, bytes, CUDA_ERROR_INVALID_VALUE);
  driver.submit(stream, [=, &memory] {
    if (value == 0) return memory.holding(target, bytes, CUDA_ERROR_ILLEGAL_ADDRESS).zero(target, bytes);
    std::fill_n(reinterpret_cast<T*>(bytes_at(memory, target, bytes)), count, value);
  });
}

void release(Driver& driver, uint64_t address, bool on_host) {
  driver.current();
  driver.forbid_during_capture_or_collective();
  if (address == 0) return;
  const Allocation* allocation = driver.memory.find(address);
  require(
      allocation != nullptr && allocation->address() == address && (allocation->device() == kHost) == on_host,
      CUDA_ERROR_INVALID_VALUE, "no allocation of {} memory starts at {:#x}", on_host ? "host" : "device",
      address);
  driver.finish(allocation->device());
  driver.memory.free(address);
}

}  // namespace
}  // namespace sluice::emulator

using namespace sluice::emulator;

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return driver_call(__func__, [&](Driver& driver) {
    output(free) = free_bytes(driver, driver.current());
    output(total) = driver.current().memory_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return driver_call(__func__, [&](Driver& driver) {
    const Device& device = driver.current();
    driver.forbid_during_capture_or_collective();
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation cannot have 0 bytes");
    const uint64_t free = free_bytes(driver, device);
    require(bytes <= free && Memory::footprint(bytes) <= free, CUDA_ERROR_OUT_OF_MEMORY,
            "{} bytes are wanted, and {} are free", bytes, free);
    output(address) = driver.memory.allocate(device.ordinal, bytes).address();
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return driver_call(__func__, [&](Driver& driver) { release(driver, address, false); });
}

CUresult cuMemHostAlloc(void** pointer, size_t bytes, unsigned int flags) {
  return driver_call(__func__, [&](Driver& driver) {
    driver.current();
    driver.forbid_during_capture_or_collective();
    require(flags <= (CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED),
            CUDA_ERROR_INVALID_VALUE, "the flags are {:#x}", flags);
    require(bytes > 0, CUDA_ERROR_INVALID_VALUE, "an allocation cannot have 0 bytes");
    Allocation& allocation = driver.memory.allocate(kHost, bytes);
    output(pointer) = allocation.element(allocation.address());
  });
}

CUresult cuMemFreeHost(void* pointer) {
  return driver_call(__func__, [&](Driver& driver) { release(driver, address_of(pointer), true); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream handle) {
  return driver_call(__func__, [&](Driver& driver) {
    Stream& stream = driver.stream(handle);
    if (is_page_locked(driver, source)) return copy(driver, stream, target, address_of(source), bytes);
    copy_from_pageable(driver, stream, target, source, bytes);
  });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream handle) {
  return driver_call(__func__, [&](Driver& driver) {
    Stream& stream = driver.stream(handle);
    if (is_page_locked(driver, target)) return copy(driver, stream, address_of(target), source, bytes);
    copy_to_pageable(driver, stream, target, source, bytes);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return driver_call(__func__,
                     [&](Driver& driver) { copy(driver, driver.stream(stream), target, source, bytes); });
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext target_context, CUdeviceptr source,
                           CUcontext source_context, size_t bytes, CUstream stream) {
  return driver_call(__func__, [&](Driver& driver) {
    const auto check = [&](CUdeviceptr address, CUcontext context) {
      const int device = driver.context(context).ordinal;
      require(
          bytes == 0 || driver.memory.holding(address, bytes, CUDA_ERROR_INVALID_VALUE).device() == device,
          CUDA_ERROR_INVALID_VALUE, "address {:#x} is not of device {}", address, device);
    };
    check(target, target_context);
    check(source, source_context);
    copy(driver, driver.stream(stream), target, source, bytes);
  });
}

// From pageable memory, this returns before the bytes have reached the card.
CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return driver_call(__func__, [&](Driver& driver) {
    Stream& stream = driver.stream(nullptr);
    if (!is_page_locked(driver, source)) return copy_from_pageable(driver, stream, target, source, bytes);
    copy(driver, stream, target, address_of(source), bytes);
    driver.synchronize(stream);
  });
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return driver_call(__func__, [&](Driver& driver) {
    copy_to_pageable(driver, driver.stream(nullptr), target, source, bytes);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t count, CUstream stream) {
  return driver_call(__func__,
                     [&](Driver& driver) { fill(driver, driver.stream(stream), target, value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr target, unsigned int value, size_t count, CUstream stream) {
  return driver_call(__func__,
                     [&](Driver& driver) { fill(driver, driver.stream(stream), target, value, count); });
}
