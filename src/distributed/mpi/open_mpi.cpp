// A communicator over Open MPI. It uses no collective call, since those cannot say which rank they wait for.
#include <dlfcn.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <sstream>
#include <stdexcept>
#include <thread>
#include <vector>

#include "distributed/mpi/communicator.h"

namespace sluice::mpi {
namespace {

using Seconds = std::chrono::duration<double>;

// MPI counts in ints.
constexpr size_t kLargestMessage = size_t{1} << 30;
// Open MPI moves data only while it is polled. A long wait, as on an idle server, sleeps between polls.
constexpr Seconds kBusyWait{0.005};
constexpr Seconds kLongestSleep{0.002};
constexpr int kWaitsPerSleep = 32;

// Versions 3 to 5 have this name. The modules that it opens need its symbols.
void* find(const char* name) {
  static void* const library = dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL);
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr)
    throw std::runtime_error("Open MPI's libmpi.so.40 cannot be loaded; add its folder to LD_LIBRARY_PATH");
  return symbol;
}

#define SLUICE_MPI(name) \
  reinterpret_cast<decltype(&::name)>(find(#name))  // NOLINT(bugprone-macro-parentheses)

class OpenMpiCommunicator final : public Communicator {
 public:
  explicit OpenMpiCommunicator(LossHandler on_loss) : on_loss_(std::move(on_loss)) {
    int granted = 0;
    SLUICE_MPI(MPI_Init_thread)(nullptr, nullptr, MPI_THREAD_SERIALIZED, &granted);
    if (granted < MPI_THREAD_SERIALIZED)
      throw std::runtime_error("this Open MPI cannot be called from several threads in turn");
    SLUICE_MPI(MPI_Comm_set_errhandler)(world_, static_cast<MPI_Errhandler>(find("ompi_mpi_errors_return")));
    SLUICE_MPI(MPI_Comm_rank)(world_, &rank_);
    SLUICE_MPI(MPI_Comm_size)(world_, &ranks_);
  }

  int rank() const override { return rank_; }
  int ranks() const override { return ranks_; }
  void set_timeout(double seconds) override { timeout_ = Seconds(seconds); }
  void close() override { SLUICE_MPI(MPI_Finalize)(); }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    pending_.clear();
    for (const Receive& receive : receives) start(receive, start_receive_);
    for (const Send& send : sends) start(send, start_send_);
    const auto began = std::chrono::steady_clock::now();
    for (Pending& transfer : pending_) {
      while (!is_done(transfer)) pause(transfer.peer, std::chrono::steady_clock::now() - began);
    }
  }

 private:
  struct Pending {
    int peer = 0;
    MPI_Request request = nullptr;
  };

  template <typename Byte, typename Start>
  void start(const Transfer<Byte>& transfer, Start start_one) {
    for (size_t at = 0; at < transfer.bytes.size(); at += kLargestMessage) {
      const auto count = static_cast<int>(std::min(kLargestMessage, transfer.bytes.size() - at));
      Pending& pending = pending_.emplace_back(Pending{transfer.peer});
      check(start_one(&transfer.bytes[at], count, byte_, transfer.peer, 0, world_, &pending.request),
            transfer.peer);
    }
  }

  bool is_done(Pending& transfer) const {
    int done = 0;
    check(test_(&transfer.request, &done, MPI_STATUS_IGNORE), transfer.peer);
    return done != 0;
  }

  void pause(int peer, Seconds waited) const {
    if (waited > timeout_) {
      std::ostringstream reason;
      reason << "rank " << peer << " has not answered for " << timeout_.count() << " s";
      on_loss_(reason.str());
    }
    if (waited < kBusyWait) return std::this_thread::yield();
    std::this_thread::sleep_for(std::min(kLongestSleep, waited / kWaitsPerSleep));
  }

  void check(int status, int peer) const {
    if (status == MPI_SUCCESS) return;
    std::string text(MPI_MAX_ERROR_STRING, '\0');
    int length = 0;
    SLUICE_MPI(MPI_Error_string)(status, text.data(), &length);
    on_loss_("rank " + std::to_string(peer) + " cannot be reached (" + text.substr(0, length) + ")");
  }

  MPI_Comm world_ = static_cast<MPI_Comm>(find("ompi_mpi_comm_world"));
  MPI_Datatype byte_ = static_cast<MPI_Datatype>(find("ompi_mpi_byte"));
  decltype(&MPI_Isend) start_send_ = SLUICE_MPI(MPI_Isend);
  decltype(&MPI_Irecv) start_receive_ = SLUICE_MPI(MPI_Irecv);
  decltype(&MPI_Test) test_ = SLUICE_MPI(MPI_Test);

  LossHandler on_loss_;
  int rank_ = 0;
  int ranks_ = 1;
  Seconds timeout_{INFINITY};
  std::vector<Pending> pending_;
};

}  // namespace

std::unique_ptr<Communicator> open_mpi_communicator(const LossHandler& on_loss) {
  return std::make_unique<OpenMpiCommunicator>(on_loss);
}

}  // namespace sluice::mpi
