#include "cli/ranks.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <csignal>
#include <cstdlib>

#include "base/log.h"
#include "cli/devices.h"
#include "cli/options.h"
#include "cli/values.h"
#include "distributed/mpi/tensor_parallel.h"

namespace sluice::cli {
namespace {

using Graphs = std::vector<const Graph*>;

mpi::TensorParallelConfig rank_config(const Settings& settings, const Graphs& graphs) {
  if (parallel_size(settings) != rank_count()) {
    throw UsageError(
        fmt::format("mpirun started {0} ranks, but the parallel sizes ask for {1}; "
                    "give --tensor-parallel-size {0}",
                    rank_count(), parallel_size(settings)));
  }
  if (const std::string device = lower_case(settings.text("--device")); device != "auto" && device != "cpu") {
    throw UsageError(fmt::format("--device is {}, but ranks run on CPUs; one process can use several GPUs",
                                 api::excerpt(settings.text("--device"))));
  }
  return {graphs, backend_options(settings), compute_threads(settings), SLUICE_VERSION,
          settings.number("--distributed-timeout-seconds")};
}

}  // namespace

int own_rank() { return mpi::world_rank(); }
int rank_count() { return mpi::world_size(); }

std::unique_ptr<Target> lead_ranks(const Settings& settings, const Graphs& graphs) {
  if (own_rank() != 0) throw UsageError("only `sluice serve` runs under mpirun");
  return make_target(std::make_unique<mpi::TensorParallelGroup>(rank_config(settings, graphs)), graphs, {});
}

void follow_rank_zero(const Settings& settings, const Graphs& graphs) {
  mpi::run_worker(rank_config(settings, graphs));
}

}  // namespace sluice::cli
