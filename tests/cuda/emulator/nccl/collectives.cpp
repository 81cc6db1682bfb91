// A stand-in for the functions of NCCL that move bytes. Every call waits for the other ranks, as NCCL's may.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <random>
#include <set>

#include "emulator/driver/driver.h"
#include "emulator/nccl/peers.h"

namespace sluice::emulator {
namespace {

// ncclResult_t
enum Result { kSuccess = 0, kUnhandledCudaError = 1, kInvalidArgument = 4, kInvalidUsage = 5 };

using UniqueId = std::array<char, 128>;

constexpr std::string_view kIdPrefix = "sluice-emulated-nccl ";

struct Communicator {
  int device;
  Peers peers;
  uint64_t calls = 0;  // captured or not
};

struct Collective {
  enum Kind { kAllGather, kAlltoAll, kGather };
  Kind kind;
  const char* name;
  uint64_t source;
  uint64_t target;
  size_t bytes;  // from one rank to another
  int root = 0;
  bool is_captured = false;
  uint64_t call = 0;

  size_t source_bytes(int ranks) const { return kind == kAlltoAll ? ranks * bytes : bytes; }
  bool reaches(int rank) const { return kind != kGather || rank == root; }
  // What all ranks must agree on. Graphs from different captures differ in the call's number.
  std::string text() const {
    return fmt::format("call {}, {} of {} bytes with root {}, {}\n", call, name, bytes, root,
                       is_captured ? "captured" : "not captured");
  }
};

Handles<Communicator>& communicators() {
  static auto* const all = new Handles<Communicator>("communicator");
  return *all;
}

template <typename Body>
Result nccl_call(const char* function, const Body& body) noexcept {
  try {
    std::unique_lock lock(the_driver().mutex);
    body(the_driver(), lock);
    return kSuccess;
  } catch (const Error& error) {
    report_failure(function);
    const bool is_argument =
        error.code == CUDA_ERROR_INVALID_VALUE || error.code == CUDA_ERROR_INVALID_HANDLE;
    return is_argument ? kInvalidArgument : kUnhandledCudaError;
  } catch (...) {
    report_failure(function);
    return kInvalidUsage;
  }
}

void append_counters(const Collective& collective, int device, size_t sent_bytes) {
  const char* path = std::getenv("SLUICE_EMULATOR_COUNTERS");
  if (path == nullptr) return;
  std::ofstream(path, std::ios::app)
      << fmt::format(R"({{"collective": "{}", "device": {}, "sent_bytes": {}, "captured": {}}})",
                     collective.name, device, sent_bytes, collective.is_captured)
      << '\n';
}

// The driver's mutex is held on entry and on return, and the other ranks need it in between.
std::vector<std::string> exchange(Driver& driver, const Peers& peers,
                                  const std::vector<std::string>& messages) {
  std::vector<std::string> received;
  std::string failure;
  ++driver.waiting_ranks;
  driver.mutex.unlock();
  try {
    received = peers.exchange(messages);
  } catch (const std::exception& error) {
    failure = error.what();
  }
  driver.mutex.lock();
  --driver.waiting_ranks;
  require(failure.empty(), CUDA_ERROR_LAUNCH_TIMEOUT, "{}", failure);
  return received;
}

void run(Driver& driver, const Communicator& communicator, const Collective& collective) {
  const Peers& peers = communicator.peers;
  const auto bytes_at = [&](uint64_t address) {
    return reinterpret_cast<char*>(
        driver.memory.holding(address, collective.bytes, CUDA_ERROR_ILLEGAL_ADDRESS)
            .range(address, collective.bytes));
  };
  const std::string text = collective.text();
  std::vector<std::string> messages(peers.ranks(), text);
  size_t sent_bytes = 0;
  for (int peer = 0; peer < peers.ranks(); ++peer) {
    if (!collective.reaches(peer)) continue;
    const size_t offset = collective.kind == Collective::kAlltoAll ? peer * collective.bytes : 0;
    messages[peer].append(bytes_at(collective.source + offset), collective.bytes);
    if (peer != peers.rank()) sent_bytes += collective.bytes;
  }
  for (int peer = 0; const std::string& message : exchange(driver, peers, messages)) {
    require(message.starts_with(text), CUDA_ERROR_LAUNCH_FAILED, "rank {} is at {}, but rank {} is at {}",
            peers.rank(), text.substr(0, text.size() - 1), peer, message.substr(0, message.find('\n')));
    if (collective.reaches(peers.rank()))
      std::memcpy(bytes_at(collective.target + peer * collective.bytes), &message[text.size()],
                  collective.bytes);
    ++peer;
  }
  append_counters(collective, communicator.device, sent_bytes);
}

void check_buffers(Driver& driver, const Communicator& communicator, const Collective& collective) {
  const int ranks = communicator.peers.ranks();
  const auto check = [&](uint64_t address, size_t bytes) {
    require(driver.memory.holding(address, bytes, CUDA_ERROR_INVALID_VALUE).device() == communicator.device,
            CUDA_ERROR_INVALID_VALUE, "address {:#x} is not of the communicator's device", address);
  };
  check(collective.source, collective.source_bytes(ranks));
  if (!collective.reaches(communicator.peers.rank())) return;
  check(collective.target, ranks * collective.bytes);
  const bool is_apart = collective.source + collective.source_bytes(ranks) <= collective.target ||
                        collective.target + ranks * collective.bytes <= collective.source;
  const bool is_in_place =
      collective.kind != Collective::kAlltoAll &&
      collective.source == collective.target + communicator.peers.rank() * collective.bytes;
  require(is_apart || is_in_place, CUDA_ERROR_INVALID_VALUE,
          "the buffers overlap, and not as an in-place call's do");
}

Result submit(Collective collective, int type, const void* handle, CUstream stream_handle) {
  return nccl_call(collective.name, [&](Driver& driver, auto&) {
    constexpr int kUint8 = 1;
    const std::shared_ptr<Communicator> communicator = communicators().at(handle);
    Stream& stream = driver.stream(stream_handle);
    require(type == kUint8, CUDA_ERROR_INVALID_VALUE, "only ncclUint8 is emulated");
    require(collective.root >= 0 && collective.root < communicator->peers.ranks(), CUDA_ERROR_INVALID_VALUE,
            "there is no rank {}", collective.root);
    require(stream.device == communicator->device, CUDA_ERROR_INVALID_VALUE,
            "the stream is of device {}, and the communicator of device {}", stream.device,
            communicator->device);
    check_buffers(driver, *communicator, collective);
    collective.is_captured = stream.capture != nullptr;
    collective.call = communicator->calls++;
    driver.submit(stream, [=, &driver] { run(driver, *communicator, collective); });
    if (collective.is_captured) {
      stream.capture->has_collective = true;
    } else {
      driver.run(stream.tail);
    }
  });
}

uint64_t address_of(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

Result init_rank(void** handle, int ranks, UniqueId id, int rank) {
  return nccl_call("ncclCommInitRank", [&](Driver& driver, std::unique_lock<std::mutex>& lock) {
    const int device = driver.current().ordinal;
    id.back() = 0;
    require(std::string_view(id.data()).starts_with(kIdPrefix), CUDA_ERROR_INVALID_VALUE,
            "the id is not from ncclGetUniqueId");
    require(rank >= 0 && rank < ranks, CUDA_ERROR_INVALID_VALUE, "there is no rank {} of {}", rank, ranks);
    lock.unlock();
    Peers peers(id.data(), rank, ranks);
    const std::vector<std::string> gpus =
        peers.exchange(std::vector(ranks, fmt::format("{} {}", getpid(), device)));
    if (std::set(gpus.begin(), gpus.end()).size() < gpus.size())
      throw std::runtime_error("two ranks have the same GPU");
    lock.lock();
    output(handle) =
        communicators().add<void*>(std::make_shared<Communicator>(Communicator{device, std::move(peers)}));
  });
}

}  // namespace
}  // namespace sluice::emulator

using namespace sluice::emulator;

#pragma GCC visibility push(default)
extern "C" {

struct ncclUniqueId {
  std::array<char, 128> internal;
};

const char* ncclGetErrorString(int result) {
  return result == kSuccess ? "no error" : "the emulator gives the reason on stderr";
}
const char* ncclGetLastError(void* /*handle*/) { return ""; }

int ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&](Driver&, auto&) {
    output(id) = {};
    fmt::format("{}{} {}", kIdPrefix, getpid(), std::random_device()())
        .copy(id->internal.data(), sizeof(*id) - 1);
  });
}

int ncclCommInitRank(void** handle, int ranks, ncclUniqueId id, int rank) {
  return init_rank(handle, ranks, id.internal, rank);
}

int ncclCommAbort(void* handle) {
  return nccl_call(__func__, [&](Driver&, auto&) {
    if (communicators().at(handle).use_count() > 1)
      throw std::runtime_error(
          "a graph still has the communicator's collectives, and NCCL would wait for its end");
    communicators().remove(handle);
  });
}

int ncclAllGather(const void* source, void* target, size_t count, int type, void* handle, CUstream stream) {
  return submit({Collective::kAllGather, __func__, address_of(source), address_of(target), count}, type,
                handle, stream);
}

int ncclAlltoAll(const void* source, void* target, size_t count, int type, void* handle, CUstream stream) {
  return submit({Collective::kAlltoAll, __func__, address_of(source), address_of(target), count}, type,
                handle, stream);
}

int ncclGather(const void* source, void* target, size_t count, int type, int root, void* handle,
               CUstream stream) {
  return submit({Collective::kGather, __func__, address_of(source), address_of(target), count, root}, type,
                handle, stream);
}
}
#pragma GCC visibility pop
