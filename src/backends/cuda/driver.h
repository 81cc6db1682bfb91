// NVIDIA's driver API. The library is opened at run time, so the program starts without it.
#pragma once

#include <cuda.h>

#include <string>

namespace sluice::cuda {

// cuda.h defines many of these names as macros for versioned ones, which are then what is looked up.
// clang-format off
#define SLUICE_DRIVER_CALLS(X) \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorName) X(cuGetErrorString) \
  X(cuDeviceGetCount) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute) X(cuDeviceTotalMem) \
  X(cuDevicePrimaryCtxRetain) X(cuDevicePrimaryCtxRelease) X(cuCtxSetCurrent) \
  X(cuMemGetInfo) X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemFreeHost) X(cuMemsetD8Async) \
  X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuMemcpyDtoDAsync) X(cuMemcpyPeerAsync) \
  X(cuStreamCreate) X(cuStreamDestroy) X(cuStreamSynchronize) X(cuStreamWaitEvent) \
  X(cuEventCreate) X(cuEventRecord) X(cuEventSynchronize) X(cuEventDestroy) \
  X(cuModuleLoadData) X(cuModuleUnload) X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuLaunchKernel) \
  X(cuStreamBeginCapture) X(cuStreamEndCapture) X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) \
  X(cuGraphExecDestroy) X(cuGraphDestroy)
// clang-format on

struct Driver {
#define SLUICE_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  SLUICE_DRIVER_CALLS(SLUICE_DECLARE)
#undef SLUICE_DECLARE

  std::string identity;  // changes when the driver is replaced
};

// Throws Missing.
const Driver& driver();

// Throws std::runtime_error with the driver's message, unless `result` is success.
void check(CUresult result, const char* doing);

}  // namespace sluice::cuda
