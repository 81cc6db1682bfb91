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
#include "distributed/mpi/team.h"

namespace sluice::cli {
namespace {

using Graphs = std::vector<const Graph*>;

int launcher_number(const char* variable, int otherwise) {
  const char* value = std::getenv(variable);
  const std::string_view text = value != nullptr ? value : "";
  std::from_chars(text.begin(), text.end(), otherwise);
  return otherwise;
}

std::unique_ptr<mpi::Communicator> join(const Settings& settings) {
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
  return mpi::open_mpi_link([](const std::string& reason) {
    log::error(fmt::format("{}, so rank {} stops, and the server with it", reason, own_rank()));
    std::_Exit(EXIT_FAILURE);
  });
}

mpi::Setup rank_setup(const Settings& settings, const Graphs& graphs) {
  const int on_this_host = std::max(1, launcher_number("OMPI_COMM_WORLD_LOCAL_SIZE", 1));
  return {graphs, backend_options(settings), SLUICE_VERSION, available_memory() / on_this_host,
          settings.number("--distributed-timeout-seconds")};
}

double fraction(size_t part, size_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<size_t>(whole, 1));
}

// The most that a rank holds of the weights, or of any pool.
double largest_fraction(const mpi::RankReport& report, const MemoryRequest& whole) {
  size_t weight_bytes = 0;
  double most = 0;
  for (size_t graph = 0; graph < report.shares.size(); ++graph) {
    const CacheLayout& part = report.shares[graph].layout;
    const CacheLayout& all = whole.layouts[graph];
    weight_bytes += report.shares[graph].weight_bytes;
    most = std::max(most, fraction(part.state_bytes, all.state_bytes));
    for (size_t group = 0; group < all.groups.size(); ++group)
      most = std::max(most, fraction(part.groups[group].block_bytes, all.groups[group].block_bytes));
  }
  return std::max(most, fraction(weight_bytes, whole.weight_bytes));
}

class RanksTarget final : public Target {
 public:
  RanksTarget(std::unique_ptr<mpi::Communicator> link, const mpi::Setup& setup)
      : instruction_set_(cpu::Backend(setup.options).options().instruction_set),
        team_(std::move(link), setup) {
    for (int rank = 0; const mpi::RankReport& report : team_.reports()) {
      const mpi::RankReport::Share& share = report.shares.front();
      log::info(fmt::format("rank {}: {} threads, {} of weights, {:.1f}% of the layers' weights", rank++,
                            report.threads, bytes_text(share.weight_bytes), 100 * share.layer_fraction));
    }
  }

  std::string kernels() const override {
    return fmt::format("{} kernels on {} ranks", instruction_set_, team_.reports().size());
  }
  std::string summary() const override { return kernels(); }

  // As one machine, with as much memory as the rank that fills first allows.
  MemoryRequest memory() const override {
    MemoryRequest whole{.available = SIZE_MAX};
    for (size_t graph = 0; graph < team_.reports().front().shares.size(); ++graph) {
      whole.layouts.push_back(team_.cache_layout(graph));
      for (const mpi::RankReport& report : team_.reports())
        whole.weight_bytes += report.shares[graph].weight_bytes;
    }
    for (const mpi::RankReport& report : team_.reports()) {
      whole.available = std::min(
          whole.available, static_cast<size_t>(report.available_bytes / largest_fraction(report, whole)));
    }
    return whole;
  }

  std::unique_ptr<ModelRunner> compile(size_t graph, const Limits& limits) const override {
    return team_.compile(graph, limits);
  }

 private:
  std::string instruction_set_;
  mpi::TensorParallelGroup team_;
};

}  // namespace

int own_rank() { return launcher_number("OMPI_COMM_WORLD_RANK", 0); }
int rank_count() { return launcher_number("OMPI_COMM_WORLD_SIZE", 1); }

std::unique_ptr<Target> lead_ranks(const Settings& settings, const Graphs& graphs) {
  if (own_rank() != 0) throw UsageError("only `sluice serve` runs under mpirun");
  return std::make_unique<RanksTarget>(join(settings), rank_setup(settings, graphs));
}

void follow_rank_zero(const Settings& settings, const Graphs& graphs) {
  const std::unique_ptr<mpi::Communicator> link = join(settings);
  // mpirun passes these to every rank, and rank 0 needs the others to finish its open requests.
  for (const int number : {SIGINT, SIGTERM}) std::signal(number, SIG_IGN);
  mpi::follow(*link, rank_setup(settings, graphs));
}

}  // namespace sluice::cli
