// Runs models on the CPUs of several processes. Rank 0 has the engine, and the others follow its orders.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/cpu/backend.h"
#include "distributed/mpi/link.h"

namespace sluice::mpi {

// Each rank gives its own.
struct Setup {
  std::vector<const Graph*> graphs;  // whole, and in the same order on all ranks
  cpu::Options options;
  std::string version;         // of the program
  size_t available_bytes = 0;  // of memory, for this rank
  double timeout_seconds = 0;  // after which a silent rank is lost; loading may take any time
};

struct RankReport {
  struct Share {
    size_t weight_bytes = 0;
    double layer_fraction = 0;  // of the whole graph's layers' weights
    CacheLayout layout;
  };
  int threads = 0;
  size_t available_bytes = 0;
  std::vector<Share> shares;  // for each graph
};

class Channel;

// Rank 0's end. The others are told to stop once it and its programs are gone.
class TensorParallelGroup {
 public:
  // Waits for the other ranks. Throws std::runtime_error if one has another model, version or arithmetic.
  TensorParallelGroup(std::unique_ptr<Communicator> link, const Setup& setup);

  const std::vector<RankReport>& reports() const { return reports_; }
  // A page or a state is the ranks' parts of it, one after another.
  CacheLayout cache_layout(size_t graph) const;
  // All ranks pack their weights at once.
  std::unique_ptr<ModelRunner> compile(size_t graph, const Limits& limits) const;

 private:
  std::shared_ptr<Channel> channel_;
  Setup setup_;
  std::vector<Graph> shards_;
  std::vector<RankReport> reports_;
};

// For every other rank. Returns when rank 0 says to stop.
void follow(Communicator& link, const Setup& setup);

}  // namespace sluice::mpi
