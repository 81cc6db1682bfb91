#include "backends/cuda/nccl.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "backends/cuda/collective_gate.h"

namespace sluice::cuda {
namespace {

constexpr int kUint8 = 1;  // ncclUint8

// As in nccl.h, whose enums are ints. It comes with 200 MB of library, which a build should not need.
struct Nccl {
  const char* (*error_string)(int result) = nullptr;
  const char* (*last_error)(ncclComm*) = nullptr;
  int (*unique_id)(Communicator::Id*) = nullptr;
  int (*init_rank)(ncclComm**, int ranks, Communicator::Id, int rank) = nullptr;
  int (*abort)(ncclComm*) = nullptr;
  int (*all_gather)(const void* from, void* to, size_t count, int type, ncclComm*, CUstream_st*) = nullptr;
  int (*all_to_all)(const void* from, void* to, size_t count, int type, ncclComm*, CUstream_st*) = nullptr;
  int (*gather)(const void* from, void* to, size_t count, int type, int root, ncclComm*,
                CUstream_st*) = nullptr;
  std::optional<std::string> problem;
};

Nccl open_nccl() {
  const char* setting = std::getenv("SLUICE_NCCL");
  const std::string file = setting != nullptr && *setting != 0 ? setting : "libnccl.so.2";
  if (file == "off") return {.problem = "SLUICE_NCCL is off"};
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return {.problem = "NCCL cannot be loaded (" + std::string(dlerror()) + ")"};
  Nccl api;
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) api.problem = file + " is not NCCL 2.28 or later";
  };
  find(api.error_string, "ncclGetErrorString");
  find(api.last_error, "ncclGetLastError");
  find(api.unique_id, "ncclGetUniqueId");
  find(api.init_rank, "ncclCommInitRank");
  find(api.abort, "ncclCommAbort");
  find(api.all_gather, "ncclAllGather");
  find(api.all_to_all, "ncclAlltoAll");
  find(api.gather, "ncclGather");
  return api;
}

const Nccl& nccl() {
  static const Nccl api = open_nccl();
  return api;
}

void check_nccl(int result, const char* doing, const char* remedy = "") {
  if (result == 0) return;
  const std::string detail = nccl().last_error(nullptr);
  throw std::runtime_error(std::string("NCCL failed while ") + doing + ": " + nccl().error_string(result) +
                           (detail.empty() ? "" : " (" + detail + ")") + remedy);
}

constexpr const char* kWithoutNccl = "; --pipeline-parallel-size needs no NCCL";

}  // namespace

std::optional<std::string> nccl_problem() { return nccl().problem; }

Communicator::Id Communicator::new_id() {
  Id id;
  check_nccl(nccl().unique_id(&id), "starting", kWithoutNccl);
  return id;
}

// ncclCommDestroy may wait for the other ranks, which stop only after rank 0 has. No work is left to abort.
Communicator::Communicator(DevicePtr device, const Id& id, int rank, int ranks) : device_(std::move(device)) {
  device_->make_current();
  ncclComm* handle = nullptr;
  check_nccl(nccl().init_rank(&handle, ranks, id, rank), "connecting the GPUs", kWithoutNccl);
  handle_ = {handle, [](ncclComm* ended) {
               const auto paused = pause_collectives();
               nccl().abort(ended);
             }};
}

void Communicator::all_gather(const Stream& stream, void* to, const void* from, size_t bytes) const {
  check_nccl(nccl().all_gather(from, to, bytes, kUint8, handle_.get(), stream.current()), "gathering");
}

void Communicator::gather(const Stream& stream, void* to, const void* from, size_t bytes) const {
  check_nccl(nccl().gather(from, to, bytes, kUint8, 0, handle_.get(), stream.current()), "gathering");
}

void Communicator::all_to_all(const Stream& stream, void* to, const void* from, size_t bytes) const {
  check_nccl(nccl().all_to_all(from, to, bytes, kUint8, handle_.get(), stream.current()), "scattering");
}

}  // namespace sluice::cuda
