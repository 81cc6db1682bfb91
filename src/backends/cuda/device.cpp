#include "backends/cuda/device.h"

#include <algorithm>
#include <utility>

#include "backends/cuda/collective_gate.h"
#include "backends/cuda/driver.h"
#include "base/available_memory.h"

namespace sluice::cuda {
namespace {

// Releasing cannot fail in any way that its caller could mend, so the results are dropped.
template <typename Handle, typename Release>
std::shared_ptr<Handle> owned(const DevicePtr& device, Handle* handle, Release release) {
  return {handle, [device, release](Handle* ended) {
            const auto paused = pause_collectives();
            driver().cuCtxSetCurrent(device->context());
            release(ended);
          }};
}

}  // namespace

DevicePtr Device::open(const DeviceInfo& info) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Device>> opened;
  const std::lock_guard lock(mutex);
  DevicePtr device = opened[info.ordinal].lock();
  if (!device) opened[info.ordinal] = device = std::make_shared<Device>(info);
  return device;
}

Device::Device(DeviceInfo info) : info_(std::move(info)) {
  check(driver().cuDeviceGet(&handle_, info_.ordinal), "opening the GPU");
  check(driver().cuDevicePrimaryCtxRetain(&context_, handle_), "opening the GPU");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has opened the driver
Device::~Device() {
  const auto paused = pause_collectives();
  driver().cuCtxSetCurrent(context_);
  for (const auto& [name, module] : modules_) driver().cuModuleUnload(module);
  driver().cuDevicePrimaryCtxRelease(handle_);
}

void Device::make_current() const { check(driver().cuCtxSetCurrent(context_), "choosing the GPU"); }

size_t Device::free_bytes() const {
  make_current();
  size_t free = 0;
  size_t total = 0;
  check(driver().cuMemGetInfo(&free, &total), "asking for the GPU's free memory");
  return free;
}

CUfunction Device::function(const Kernel& kernel, int shared_bytes) {
  std::unique_lock lock(mutex_);
  Function& function = functions_[kernel.name];
  if (function.handle != nullptr && shared_bytes <= function.shared_bytes) return function.handle;

  // A rank needs the mutex to finish its step.
  lock.unlock();
  const auto paused = pause_collectives();
  lock.lock();
  shared_bytes = std::max(shared_bytes, function.shared_bytes);
  make_current();
  const std::string doing = "loading the kernel " + kernel.name;
  if (!modules_.contains(kernel.module)) {
    const auto image = std::ranges::find(images(), kernel.module, &Image::module);
    if (image == images().end()) throw std::logic_error("there is no module named " + kernel.module);
    CUmodule module = nullptr;
    check(driver().cuModuleLoadData(&module, image->bytes.data()), doing.c_str());
    modules_[kernel.module] = module;
  }
  check(driver().cuModuleGetFunction(&function.handle, modules_[kernel.module], kernel.name.c_str()),
        doing.c_str());
  check(driver().cuFuncSetAttribute(function.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    shared_bytes),
        doing.c_str());
  function.shared_bytes = shared_bytes;
  return function.handle;
}

DeviceBuffer::DeviceBuffer(const DevicePtr& device, size_t bytes) : size_(bytes) {
  if (bytes == 0) return;
  device->make_current();
  CUdeviceptr address = 0;
  {
    const auto paused = pause_collectives();
    check(driver().cuMemAlloc(&address, bytes),
          ("allocating " + bytes_text(bytes) + " on " + device->info().name).c_str());
  }
  memory_ = owned(device, pointer<void>(address),
                  [](void* memory) { driver().cuMemFree(std::bit_cast<CUdeviceptr>(memory)); });
}

PinnedBuffer::PinnedBuffer(const DevicePtr& device, size_t bytes) : size_(bytes) {
  device->make_current();
  void* memory = nullptr;
  {
    const auto paused = pause_collectives();
    check(driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
          ("allocating " + bytes_text(bytes) + " of pinned memory").c_str());
  }
  memory_ = owned(device, static_cast<std::byte*>(memory), driver().cuMemFreeHost);
}

Event::Event(DevicePtr device) : device_(std::move(device)) {
  device_->make_current();
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "making an event");
  event_ = owned(device_, event, driver().cuEventDestroy);
}

void Event::record(const Stream& stream) const {
  check(driver().cuEventRecord(event_.get(), stream.current()), "recording an event");
}

void Event::wait() const {
  device_->make_current();
  check(driver().cuEventSynchronize(event_.get()), "running kernels");
}

Stream::Stream(DevicePtr device) : device_(std::move(device)), mark_(device_) {
  device_->make_current();
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "making a stream");
  stream_ = owned(device_, stream, driver().cuStreamDestroy);
}

CUstream Stream::current() const {
  device_->make_current();
  return stream_.get();
}

void Stream::launch(const KernelCall& call) const {
  void* params = const_cast<void*>(call.params);
  const CUresult result = driver().cuLaunchKernel(device_->function(call.kernel, call.shared_bytes),
                                                  call.grid[0], call.grid[1], call.grid[2], call.threads, 1,
                                                  1, call.shared_bytes, current(), &params, nullptr);
  if (result != CUDA_SUCCESS) check(result, ("launching the kernel " + call.kernel.name).c_str());
}

void Stream::upload(Address to, std::span<const std::byte> from) const {
  if (!from.empty())
    check(driver().cuMemcpyHtoDAsync(to, from.data(), from.size(), current()), "copying to the GPU");
}

void Stream::download(std::span<std::byte> to, Address from) const {
  start_download(to, from);
  wait();
}

void Stream::start_download(std::span<std::byte> pinned, Address from) const {
  if (!pinned.empty())
    check(driver().cuMemcpyDtoHAsync(pinned.data(), from, pinned.size(), current()), "copying from the GPU");
}

void Stream::copy(Address to, Address from, size_t bytes) const {
  if (bytes > 0 && to != from)
    check(driver().cuMemcpyDtoDAsync(to, from, bytes, current()), "copying on the GPU");
}

void Stream::copy_from(const Device& source, Address to, Address from, size_t bytes) const {
  check(driver().cuMemcpyPeerAsync(to, device_->context(), from, source.context(), bytes, current()),
        "copying between GPUs");
}

void Stream::zero(Address to, size_t bytes) const {
  if (bytes > 0) check(driver().cuMemsetD8Async(to, 0, bytes, current()), "clearing the GPU's memory");
}

void Stream::wait() const { check(driver().cuStreamSynchronize(current()), "running kernels"); }

void Stream::follow(const Stream& other) const {
  other.mark();
  check(driver().cuStreamWaitEvent(current(), other.mark_.handle(), 0), "waiting for an event");
}

GraphPtr Stream::capture(const std::function<void()>& submit) const {
  check(driver().cuStreamBeginCapture(current(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "capturing a graph");
  std::exception_ptr failure;
  try {
    submit();
  } catch (...) {
    failure = std::current_exception();
  }
  CUgraph recorded = nullptr;
  CUresult result = driver().cuStreamEndCapture(stream_.get(), &recorded);
  CUgraphExec graph = nullptr;
  if (result == CUDA_SUCCESS) {
    if (!failure) result = driver().cuGraphInstantiateWithFlags(&graph, recorded, 0);
    driver().cuGraphDestroy(recorded);
  }
  if (failure) std::rethrow_exception(failure);
  check(result, "capturing a graph");
  return owned(device_, graph, driver().cuGraphExecDestroy);
}

void Stream::replay(const GraphPtr& graph) const {
  check(driver().cuGraphLaunch(graph.get(), current()), "launching a graph");
}

void Staging::reserve(const Stream& stream, size_t bytes) {
  wait();
  if (copied_ && bytes <= device_.size()) return;
  constexpr size_t kLeastBytes = size_t{256} << 10;
  const size_t size = std::max(kLeastBytes, bytes + bytes / 2);
  // A kernel may still read the device's side.
  stream.wait();
  *this = {};
  host_ = PinnedBuffer(stream.device(), size);
  device_ = DeviceBuffer(stream.device(), size);
  copied_.emplace(stream.device());
}

void Staging::upload(const Stream& stream, size_t bytes) {
  stream.upload(address(), host().first(bytes));
  copied_->record(stream);
}

void Staging::download(const Stream& stream, size_t offset, size_t bytes) {
  stream.start_download(host().subspan(offset, bytes), address() + offset);
  copied_->record(stream);
}

void Staging::wait() const {
  if (copied_) copied_->wait();
}

}  // namespace sluice::cuda
