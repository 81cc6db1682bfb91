// Owners of the driver's resources. Each makes its device's context current, so any thread may use them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "backends/cuda/devices.h"
#include "backends/cuda/kernel_call.h"

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUgraphExec_st;
struct CUmod_st;
struct CUstream_st;

namespace sluice::cuda {

// A GPU's primary context, and the kernels that have been loaded into it.
class Device {
 public:
  // All of a process's models share it.
  static std::shared_ptr<Device> open(const DeviceInfo& info);

  explicit Device(DeviceInfo info);
  ~Device();
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;

  const DeviceInfo& info() const { return info_; }
  CUctx_st* context() const { return context_; }
  void make_current() const;
  size_t free_bytes() const;
  // Loads its module if need be, and lets it have that much dynamic shared memory.
  CUfunc_st* function(const Kernel& kernel, int shared_bytes);

 private:
  struct Function {
    CUfunc_st* handle = nullptr;
    int shared_bytes = 0;
  };

  DeviceInfo info_;
  int handle_ = 0;
  CUctx_st* context_ = nullptr;
  std::mutex mutex_;
  std::map<std::string, CUmod_st*> modules_;
  std::map<std::string, Function> functions_;
};

using DevicePtr = std::shared_ptr<Device>;

class DeviceBuffer {
 public:
  DeviceBuffer() = default;
  DeviceBuffer(const DevicePtr& device, size_t bytes);

  Address address() const { return std::bit_cast<Address>(memory_.get()); }
  size_t size() const { return size_; }

 private:
  std::shared_ptr<void> memory_;
  size_t size_ = 0;
};

// Page-locked host memory, which the GPU copies from and to without the driver's help.
class PinnedBuffer {
 public:
  PinnedBuffer() = default;
  PinnedBuffer(const DevicePtr& device, size_t bytes);

  std::span<std::byte> bytes() const { return {memory_.get(), size_}; }

 private:
  std::shared_ptr<std::byte> memory_;
  size_t size_ = 0;
};

using GraphPtr = std::shared_ptr<CUgraphExec_st>;

class Stream;

// A point in a stream's work, which the host or another stream can wait for.
class Event {
 public:
  explicit Event(DevicePtr device);

  // Moves it to the end of the work that the stream has now.
  void record(const Stream& stream) const;
  void wait() const;
  CUevent_st* handle() const { return event_.get(); }

 private:
  DevicePtr device_;
  std::shared_ptr<CUevent_st> event_;
};

// Calls return before their work is done, except those that say that they wait.
class Stream {
 public:
  explicit Stream(DevicePtr device);

  const DevicePtr& device() const { return device_; }

  void launch(const KernelCall& call) const;
  void upload(Address to, std::span<const std::byte> from) const;
  void download(std::span<std::byte> to, Address from) const;  // waits
  void start_download(std::span<std::byte> pinned, Address from) const;
  void copy(Address to, Address from, size_t bytes) const;
  void copy_from(const Device& source, Address to, Address from, size_t bytes) const;
  void zero(Address to, size_t bytes) const;
  void wait() const;
  // Later work on this stream starts after all that the other has now.
  void follow(const Stream& other) const;
  // The host can wait for the work before a mark, while the stream goes on. `follow` moves the other's mark.
  void mark() const { mark_.record(*this); }
  void wait_for_mark() const { mark_.wait(); }

  // Records the launches that `submit` makes, without running them. Their kernels must be loaded already.
  GraphPtr capture(const std::function<void()>& submit) const;
  void replay(const GraphPtr& graph) const;

  // Its handle, with its context made current.
  CUstream_st* current() const;

 private:
  DevicePtr device_;
  std::shared_ptr<CUstream_st> stream_;
  Event mark_;
};

// Pinned and device memory of one size, for what a step sends or gets back.
class Staging {
 public:
  // Waits until the host's side may be written. If it has to grow, it loses the contents and moves.
  void reserve(const Stream& stream, size_t bytes);
  void upload(const Stream& stream, size_t bytes);
  // The host's side has those bytes after `wait`.
  void download(const Stream& stream, size_t offset, size_t bytes);
  // For the last copy, and all that the stream had before it.
  void wait() const;

  std::span<std::byte> host() const { return host_.bytes(); }
  Address address() const { return device_.address(); }

 private:
  PinnedBuffer host_;
  DeviceBuffer device_;
  std::optional<Event> copied_;
};

}  // namespace sluice::cuda
